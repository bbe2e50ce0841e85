"""Running a rule, and telling its author what cannot be fused."""

import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torchgd.language import recording
from torchgd.language.domains import ELEMENT
from torchgd.language.group import Group
from torchgd.language.state import HOW_TO_START, State
from torchgd.language.values import Value, lift

RuleFunction = Callable[[Value, Value, State, Group], Value]


class RuleError(TypeError):
    """A rule does something that cannot be fused. The message names the line."""


@dataclass(frozen=True)
class Rule:
    """All that the engine knows of an optimizer."""

    name: str
    function: RuleFunction
    defaults: Mapping[str, Any]
    counts_steps: bool
    flushes_state: bool
    refusal: Callable[[Mapping[str, Any], bool], str | None]  # of a sparse or a dense gradient

    def __call__(self, p: Value, g: Value, state: State, group: Group) -> Value:
        notes = recording.current()
        notes.caller, notes.arguments = sys._getframe(), (p, g)
        try:
            result = self.function(p, g, state, group)
        except (TypeError, AttributeError, IndexError, RuntimeError) as error:
            raise RuleError(self._locate(error)) from None
        else:
            if fault := _fault(result, state, notes):
                code = self.function.__code__
                place = f"{code.co_filename}, line {code.co_firstlineno}"
                raise RuleError(f"{self.name}'s rule at {place}, {fault}")
        finally:
            notes.caller = None
        return result

    def _locate(self, error: Exception) -> str:
        source = self.function.__code__.co_filename
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((f for f in reversed(frames) if f.filename == source), frames[-1])
        return (
            f"{self.name}'s rule fails at {frame.filename}, line {frame.lineno}:\n"
            f"    {frame.line}\n{error}\n"
            "A rule may use arithmetic, comparisons, abs and the functions of torchgd.ops."
        )


def _fault(result: Any, state: State, notes: recording.Recording) -> str | None:
    """What shows only once the rule has returned."""
    if not isinstance(result, Value) or result.axes != ELEMENT:
        return "must return the new parameter"
    for value in (result, *state._values.values()):
        if overwrite := notes.overwrites.get(value.identity):
            return f"loses a change: {overwrite.complaint('the old value is kept')}"
    lift(result)
    for overwrite in notes.overwrites.values():
        if overwrite.old.axes and not notes.is_used(overwrite.new):
            return f"loses a change: {overwrite.complaint('the new value is dropped')}"
    for name, value in state._first_reads.items():
        if name in state._read_twice and not notes.is_used(value):
            return f"tests whether state.{name} exists, but {HOW_TO_START.format(name)}"
        if name not in state._changed:
            return (
                f"reads state.{name} but never assigns it; "
                f'declare state that is only read with state.buffer("{name}", start=...)'
            )
    return None

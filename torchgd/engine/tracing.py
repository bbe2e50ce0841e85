"""What a rule sees as `group` and `state`, and what is learnt from running it on them."""

import operator
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgd.engine.graph import Level, Number, Operand, Value, cast, lift

RuleFunction = Callable[[Value, Value, "State", "Group"], Value]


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
    takes_sparse: bool
    sparse_advice: str

    def trace(self, p: Value, g: Value, state: "State", group: "Group") -> Value:
        try:
            result = self.function(p, g, state, group)
        except (TypeError, AttributeError, RuntimeError) as error:
            source = self.function.__code__.co_filename
            frames = traceback.extract_tb(error.__traceback__)
            frame = next((f for f in reversed(frames) if f.filename == source), frames[-1])
            raise RuleError(
                f"{self.name}'s rule fails at {frame.filename}, line {frame.lineno}:\n"
                f"    {frame.line}\n{error}\n"
                "A rule may use arithmetic, comparisons, abs and the functions of torchgd.ops."
            ) from None
        code = self.function.__code__
        place = f"{self.name}'s rule at {code.co_filename}, line {code.co_firstlineno},"
        if not isinstance(result, Value) or result.level != Level.ELEMENT:
            raise RuleError(f"{place} must return the new parameter")
        if unassigned := state._entries.keys() - state._assigned:
            raise RuleError(f"{place} reads state.{min(unassigned)} but never assigns it")
        return result


def is_number(option: Any) -> bool:
    if isinstance(option, np.ndarray):
        return option.ndim == 0
    return isinstance(option, (Real, Tensor)) and not isinstance(option, bool)


def is_sequence(option: Any) -> bool:
    """Tuples, and the lists, arrays and tensors that configuration files turn them into."""
    if hasattr(option, "ndim"):
        return option.ndim == 1 and len(option) > 1
    return isinstance(option, Sequence) and not isinstance(option, str)


class Reads:
    """The options that a trace used, and so which other groups it is valid for."""

    def __init__(self) -> None:
        self.flags: dict[str, Any] = {}
        self.numbers: list[tuple[str, int | None]] = []
        self.lengths: dict[str, int] = {}
        self.branches: dict[tuple[int, str, float], bool] = {}

    def numbers_of(self, group: Mapping[str, Any]) -> list[Any] | None:
        """Return the group's numeric options, or None if the group needs another trace."""
        try:
            for name, length in self.lengths.items():
                if len(group[name]) != length:
                    return None
            numbers = [group[name] if i is None else group[name][i] for name, i in self.numbers]
        except (KeyError, IndexError, TypeError):
            return None
        for number in numbers:
            if type(number) not in (float, int) and not _is_single_number(number):
                return None
        for (position, comparison, bound), outcome in self.branches.items():
            if getattr(operator, comparison)(numbers[position], bound) != outcome:
                return None
        return numbers if list(map(group.get, self.flags)) == list(self.flags.values()) else None


def _is_single_number(option: Any) -> bool:
    return option.numel() == 1 if isinstance(option, Tensor) else is_number(option)


class Group:
    """The options of a parameter group, as attributes.

    Numbers, and tuples of them, are run-time arguments. Anything else is a flag: each setting
    gets a kernel of its own, as does each way through an `if` on a number.
    """

    def __init__(self, options: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self._options, self._defaults, self._reads = options, defaults, Reads()

    def __getattr__(self, name: str) -> Any:
        if name not in self._options:
            raise AttributeError(f"the parameter group has no option {name!r}")
        if is_number(self._defaults.get(name)) and not isinstance(self._options[name], bool):
            return self._number(name, None, self._options[name])
        return self.get(name)

    def get(self, name: str, otherwise: Any = None) -> Any:
        """The option, or `otherwise` if it is missing or None."""
        option: Any = self._options.get(name)
        default: Any = self._defaults.get(name)
        if is_sequence(default) and not (is_sequence(option) and len(option) == len(default)):
            raise ValueError(f"{name} must hold {len(default)} numbers, not {option!r}")
        if is_sequence(option):
            self._reads.lengths[name] = len(option)
            return tuple(self._number(name, i, part) for i, part in enumerate(option))
        if is_number(option):
            return self._number(name, None, option)
        return otherwise if self._flag(name) is None else option

    def _flag(self, name: str) -> Any:
        return self._reads.flags.setdefault(name, self._options.get(name))

    def _number(self, name: str, index: int | None, option: Any) -> Number:
        if not _is_single_number(option):
            raise ValueError(f"{name} must be a number or a 1-element tensor, not {option!r}")
        if (name, index) not in self._reads.numbers:
            self._reads.numbers.append((name, index))
        position = self._reads.numbers.index((name, index))
        return Number(position, partial(self._decide, position, option))

    def _decide(self, position: int, option: Any, comparison: str, bound: float) -> bool:
        outcome = bool(getattr(operator, comparison)(option, bound))
        return self._reads.branches.setdefault((position, comparison, bound), outcome)


class Entry(NamedTuple):
    """One tensor in a parameter's state."""

    name: str
    dtype: torch.dtype
    start: Operand | str = 0.0
    per_element: bool = True
    wide: bool = False
    follows_gradient: bool = False


class State:
    """A parameter's state, as attributes, under the names that `state_dict()` shows.

    An attribute has the parameter's shape and starts at zero, unless `buffer` or `scalar` has
    declared it otherwise. Three attributes are given and read-only:

    - `step`: this parameter's step count, from 1;
    - `is_new`: whether this step created the state;
    - `grad_norm`: the 2-norm of all the optimizer's gradients together.
    """

    _entries: dict[str, Entry]
    _assigned: set[str]
    _values: dict[str, Value]
    _given: dict[str, Value]
    _read: Callable[[Entry], Value]
    _dtypes: tuple[torch.dtype, torch.dtype, torch.dtype]

    def __init__(
        self,
        read: Callable[[Entry], Value],
        given: dict[str, Value],
        dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],  # state, arithmetic, step counter
    ) -> None:
        vars(self).update(_read=read, _given=given, _dtypes=dtypes)
        vars(self).update(_entries={}, _assigned=set(), _values={})

    def buffer(
        self,
        name: str,
        start: Operand | str = 0.0,
        *,
        wide: bool = False,
        follows_gradient: bool = False,
    ) -> None:
        """Declare state of the parameter's shape, starting at a literal or at an option.

        A string as `start` names one of the optimizer's `defaults`. `wide` keeps the state in at
        least float32, subnormals too. `follows_gradient` keeps it sparse while the gradient is.
        """
        stored, arithmetic, _ = self._dtypes
        dtype = torch.promote_types(stored, arithmetic) if wide else stored
        self._declare(Entry(name, dtype, start, wide=wide, follows_gradient=follows_gradient))

    def scalar(self, name: str, start: Operand = 0.0, *, like_step: bool = False) -> None:
        """Declare one number of state a parameter, in the precision of its arithmetic.

        `like_step` gives it the step counter's dtype instead, as torch.optim does.
        """
        _, arithmetic, counter = self._dtypes
        self._declare(Entry(name, counter if like_step else arithmetic, start, per_element=False))

    def rounded(self, name: str, value: Operand) -> Value:
        """The value as this scalar would hold it."""
        return cast(cast(value, self._entries[name].dtype), torch.float64)

    def __getattr__(self, name: str) -> Value:
        if name in self._given:
            return self._given[name]
        if name not in self._entries:
            self.buffer(name)
        return self._values[name]

    def __setattr__(self, name: str, operand: Operand) -> None:
        if name not in self._entries:
            self.buffer(name)
        entry, value, old = self._entries[name], lift(operand), self._values[name]
        if entry.per_element:
            value = cast(value if value.level == Level.ELEMENT else _spread(value, old), old.dtype)
        elif value.level == Level.ELEMENT:
            raise TypeError(f"state.{name} is a scalar and cannot hold a value for each element")
        else:
            value = self.rounded(name, value)  # what a resume would read
        self._values[name] = value
        self._assigned.add(name)

    def _declare(self, entry: Entry) -> None:
        if entry.name in self._given:
            raise TypeError(f"state.{entry.name} is read-only")
        if entry.name in self._entries:
            raise TypeError(f"state.{entry.name} must be declared once, before its first use")
        if not isinstance(entry.start, str) and lift(entry.start).op not in ("constant", "number"):
            raise TypeError(
                f"state.{entry.name} must start at a literal or at an option; "
                f"to start it at x, read it as where(state.is_new, x, state.{entry.name})"
            )
        self._entries[entry.name] = entry
        self._values[entry.name] = self._read(entry)


def _spread(value: Value, like: Value) -> Value:
    return Value("where", like.dtype, cast(True, torch.bool), cast(value, like.dtype), like)

"""What is noted while a rule runs, beside the graph of its result."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

from torchgd.language.shapes import ShapeReads

if TYPE_CHECKING:
    from torchgd.language.values import Value


class Overwrite(NamedTuple):
    """An augmented assignment, which changes a tensor in place but only renames a value."""

    old: Value
    new: Value
    symbol: str
    line: int

    def complaint(self, fault: str) -> str:
        return (
            f"`{self.symbol}=` on line {self.line} changes nothing in place, and {fault}; write "
            f"`state.z = state.z {self.symbol} x` or `z = z {self.symbol} x`, and return what a "
            "helper computes"
        )


class Recording:
    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = ShapeReads(shape)
        self.totals: dict[str, Value | None] = {}  # by name, what this parameter adds to each
        self.overwrites: dict[object, Overwrite] = {}  # by the old value's identity
        self.caller: FrameType | None = None  # of the rule, while it runs
        self.arguments: tuple[Value, ...] = ()  # the p and g that the rule was given
        self._used: dict[int, Value] = {}
        self._calls = Counter[str]()

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @property
    def has_named_calls(self) -> bool:
        return bool(self._calls)

    def is_used(self, value: Value) -> bool:
        return id(value) in self._used

    def name_of_call(self) -> str:
        """A name for the call being made, the same whichever flags led the rule to it."""
        frame: FrameType | None = sys._getframe(1)
        path = ""
        while frame is not None and frame is not self.caller:
            # By its place in the source: the interpreter's offset moves as it specialises a call.
            place = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
            path += f"{frame.f_code.co_qualname}{place} "
            frame = frame.f_back
        self._calls[path] += 1
        return f"{path}#{self._calls[path]}"


_current = ContextVar[Recording | None]("recording", default=None)


def current() -> Recording:
    if (recording := _current.get()) is None:
        raise TypeError("torchgd.ops and a value's shape can be used only inside a rule")
    return recording


def use(value: Value) -> None:
    if (recording := _current.get()) is not None and recording.caller is not None:
        recording._used[id(value)] = value
        # Without axes it may stand for a Python number, which `+=` does not change either.
        if value.axes and (overwrite := recording.overwrites.get(value.identity)):
            raise TypeError(overwrite.complaint("the old value is used afterwards"))


def overwrite(old: Value, new: Value, symbol: str) -> None:
    if (recording := _current.get()) is not None and recording.caller is not None:
        recording.overwrites[old.identity] = Overwrite(old, new, symbol, sys._getframe(2).f_lineno)

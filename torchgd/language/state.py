"""What a rule sees as `state`."""

import dis
import sys
from collections.abc import Callable
from copy import copy
from itertools import pairwise
from types import FrameType
from typing import NamedTuple, NoReturn

import torch

from torchgd.language import recording
from torchgd.language.domains import AXIS_OF_DIM, ELEMENT, OPTIONS, STEP, TENSOR
from torchgd.language.values import Operand, Value, apply, broadcast, cast, lift

HOW_TO_START = (
    'state exists from the start, at zero; to start it at p, write z = state.buffer("{}", start=p)'
)


class Entry(NamedTuple):
    """One tensor of state."""

    name: str
    dtype: torch.dtype
    domain: int = ELEMENT
    start: Operand | str = 0.0
    wide: bool = False
    follows_gradient: bool = False

    @property
    def axes(self) -> int:
        return self.domain & ELEMENT


class Dtypes(NamedTuple):
    state: torch.dtype
    arithmetic: torch.dtype
    counter: torch.dtype


class State:
    """A parameter's state, as attributes, under the names that `state_dict()` shows.

    An attribute has the parameter's shape and starts at zero, unless `buffer`, `scalar` or
    `shared` has declared it otherwise. Three attributes are given and read-only:

    - `step`: this parameter's step count, from 1;
    - `is_new`: whether this step created the state;
    - `grad_norm`: the 2-norm of all the optimizer's gradients together.
    """

    _entries: dict[str, Entry]
    _values: dict[str, Value]
    _changed: set[str]
    _starts: dict[str, Value]  # of entries that start at a value which only the step knows
    _first_reads: dict[str, Value]  # of entries that nothing declared
    _probed: set[str]  # first read by a call, such as hasattr
    _read_twice: set[str]  # of those, before any assignment
    _given: dict[str, Value]
    _read: Callable[[Entry], Value]
    _share: Callable[[Value], Value]  # puts the first group's options in place of this one's
    _dtypes: Dtypes

    def __init__(
        self,
        read: Callable[[Entry], Value],
        share: Callable[[Value], Value],
        step: Value,
        dtypes: Dtypes,
    ) -> None:
        vars(self).update(_read=read, _share=share, _dtypes=dtypes)
        vars(self).update(_given={"step": step, "is_new": is_new()})
        vars(self).update(_entries={}, _values={}, _changed=set(), _starts={})
        vars(self).update(_first_reads={}, _probed=set(), _read_twice=set())

    def buffer(
        self,
        name: str,
        start: Operand | str = 0.0,
        *,
        dim: int | None = None,
        wide: bool = False,
        follows_gradient: bool = False,
    ) -> Value:
        """Declare state of the parameter's shape, and return its value.

        `start` is any value, or the name of one of the optimizer's `defaults`. `dim=-1` keeps a
        number for each row and `dim=-2` one for each column. `wide` keeps the state in at least
        float32, subnormals too. `follows_gradient` keeps it sparse while the gradient is.
        """
        stored, arithmetic, _ = self._dtypes
        domain = ELEMENT if dim is None else ELEMENT & ~axes_of(dim)
        wide = wide or dim is not None
        dtype = torch.promote_types(stored, arithmetic) if wide else stored
        return self._declare(Entry(name, dtype, domain, start, wide, follows_gradient))

    def scalar(
        self,
        name: str,
        start: Operand | str = 0.0,
        *,
        like_step: bool = False,
        double: bool = False,
    ) -> Value:
        """Declare one number a parameter, in the precision of its arithmetic, and return it.

        `like_step` gives it the step counter's dtype instead, as torch.optim does. `double` gives
        it float64, which a sum over millions of steps needs.
        """
        _, arithmetic, counter = self._dtypes
        dtype = torch.float64 if double else counter if like_step else arithmetic
        return self._declare(Entry(name, dtype, TENSOR, start))

    def shared(self, name: str, start: Operand | str = 0.0) -> Value:
        """Declare one float64 number for the whole optimizer, and return it.

        It is kept in the first parameter group, and computed with that group's options.
        """
        if not _is_fill(start):
            raise TypeError(f"state.{name} must start at a literal or at an option")
        return self._declare(Entry(name, torch.float64, STEP, start))

    def rounded(self, name: str, value: Operand) -> Value:
        """The value as this scalar would hold it."""
        return cast(cast(value, self._entries[name].dtype), torch.float64)

    def __getattr__(self, name: str) -> Value:
        if name in self._given:
            return self._given[name]
        if name not in self._entries:
            reading, *following = _instructions_from(sys._getframe(1))
            if _is_tested_for_none(following):
                raise TypeError(HOW_TO_START.format(name))
            if reading.opname != "LOAD_ATTR":
                self._probed.add(name)
            # A copy, to see whether this very read is thrown away, as `hasattr` does.
            self._first_reads[name] = copy(self.buffer(name))
            return self._first_reads[name]
        if name in self._probed and name not in self._changed:
            self._read_twice.add(name)
        return self._values[name]

    def __setattr__(self, name: str, operand: Operand) -> None:
        if name not in self._entries:
            self.buffer(name)
        entry, value = self._entries[name], lift(operand)
        _check_fits(entry, value)
        if entry.domain == STEP:
            value = self._share(value)
        if entry.axes == ELEMENT:
            self._values[name] = broadcast(value, self._values[name])
        else:  # what a resume would read
            self._values[name] = held = copy(
                broadcast(self.rounded(name, value), self._values[name])
            )
            held.identity = object()
        self._changed.add(name)

    def _refuse_test(self, *_: object) -> NoReturn:
        raise TypeError(HOW_TO_START.format("z"))

    __bool__ = __len__ = __contains__ = _refuse_test

    def _declare(self, entry: Entry) -> Value:
        name, start = entry.name, entry.start
        if name in self._given:
            raise TypeError(f"state.{name} is read-only")
        if name in self._entries:
            raise TypeError(f"state.{name} must be declared once, before its first use")
        self._entries[name] = entry if _is_fill(start) else entry._replace(start=0.0)
        self._values[name] = held = self._read(self._entries[name])
        if not isinstance(start, str) and not _is_fill(start):
            setattr(self, name, apply("where", is_new(name), start, held))
            self._starts[name] = self._values[name]
        return self._values[name]


def axes_of(dim: int | None) -> int:
    """The axes that a reduction along `dim` removes."""
    if dim not in AXIS_OF_DIM:
        raise TypeError(f"dim must be -1, -2 or None, not {dim!r}")
    is_unit = dim is not None and recording.current().shape.has_unit_matrices()
    return 0 if is_unit else AXIS_OF_DIM[dim]


def is_new(*names: str) -> Value:
    """Whether this step creates all of these entries or, given none, all of the rule's."""
    return Value("is_new", torch.bool, detail=names, domain=TENSOR)


def _is_fill(start: Operand | str) -> bool:
    """Whether the start is known before the step, so that new state can be filled with it."""
    return isinstance(start, str) or lift(start).op in ("constant", "number")


def _check_fits(entry: Entry, value: Value) -> None:
    if entry.domain == STEP and value.domain & ~(STEP | OPTIONS):
        raise TypeError(
            f"state.{entry.name} is shared, and can hold only what comes from ops.total, "
            "options and other shared state"
        )
    if value.axes & ~entry.axes:
        kind = "has one number a row or column" if entry.axes else "is a scalar"
        raise TypeError(f"state.{entry.name} {kind} and cannot hold a value for each element")


def _instructions_from(frame: FrameType) -> list[dis.Instruction]:
    """The one that the frame is at, and those after it."""
    code = list(dis.get_instructions(frame.f_code))
    return code[sum(instruction.offset <= frame.f_lasti for instruction in code) - 1 :]


def _is_tested_for_none(code: list[dis.Instruction]) -> bool:
    """Whether the caller goes on with `is None`, on what it is reading or on its next name."""
    if code and code[0].opname.startswith("STORE_FAST"):
        name = code[0].argval
        pairs = pairwise(code[1:])
        code = [next((b for a, b in pairs if "FAST" in a.opname and a.argval == name), code[0])]
    return bool(code) and code[0].opname.endswith("_NONE")

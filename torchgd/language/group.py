"""What a rule sees as `group`, and which other groups its trace fits."""

import operator
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from numbers import Real
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgd.language.domains import OPTIONS
from torchgd.language.values import Number

MISSING = object()
IMMUTABLE = {bool, str, type(None), object, float, int, torch.dtype}


def is_number(option: Any) -> bool:
    if isinstance(option, np.ndarray):
        return option.ndim == 0
    return isinstance(option, (Real, Tensor)) and not isinstance(option, bool)


def is_sequence(option: Any) -> bool:
    """Tuples, and the lists, arrays and tensors that configuration files turn them into."""
    if hasattr(option, "ndim"):
        return option.ndim == 1 and len(option) > 1
    return isinstance(option, Sequence) and not isinstance(option, str)


@dataclass
class Reads:
    """The options that a trace used."""

    flags: dict[str, Any] = field(default_factory=dict)  # a snapshot of each
    numbers: list[tuple[str, int | None]] = field(default_factory=list)
    lengths: dict[str, int] = field(default_factory=dict)
    blanks: set[tuple[str, int]] = field(default_factory=set)  # where a tuple holds None
    branches: dict[tuple[int, str, float], bool] = field(default_factory=dict)

    def numbers_of(self, group: Mapping[str, Any]) -> list[Any] | None:
        """Return the group's numeric options, or None if the group needs another trace."""
        for name, seen in self.flags.items():
            if (flag := group.get(name, MISSING)) is not seen and snapshot(flag) != seen:
                return None
        try:
            for name, length in self.lengths.items():
                if len(group[name]) != length:
                    return None
            if any(group[name][i] is not None for name, i in self.blanks):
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
        return numbers

    @property
    def names(self) -> set[str]:
        return {*self.flags, *(name for name, _ in self.numbers), *self.lengths}


def can_change_in_place(options: Iterable[Any]) -> bool:
    for option in options:
        if type(option) in IMMUTABLE:
            continue
        if can_change_in_place(option) if type(option) is tuple else not isinstance(option, Real):
            return True
    return False


def snapshot(flag: Any, depth: int = 6) -> Any:
    """What a flag holds now, in a form that later changes leave alone."""
    if type(flag) in IMMUTABLE or isinstance(flag, Enum | ModuleType) or callable(flag):
        return flag
    if depth == 0:  # it may contain itself
        return id(flag)
    if isinstance(flag, Tensor | np.ndarray):
        return type(flag), flag.tolist()
    if isinstance(flag, Mapping):
        return {key: snapshot(part, depth - 1) for key, part in flag.items()}
    if isinstance(flag, Sequence | Set):
        return [snapshot(part, depth - 1) for part in flag]
    return (type(flag), snapshot(vars(flag), depth - 1)) if hasattr(flag, "__dict__") else flag


def _is_single_number(option: Any) -> bool:
    return option.numel() == 1 if isinstance(option, Tensor) else is_number(option)


class Group:
    """The options of a parameter group, as attributes.

    Numbers, and tuples of them, are run-time arguments. Anything else is a flag: each setting
    gets a kernel of its own, as does a None in a tuple, and each way through an `if` on a number.
    """

    def __init__(self, options: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self._options, self._defaults, self._reads = options, defaults, Reads()

    def __getattr__(self, name: str) -> Any:
        if name not in self._options:
            self._flag(name)  # the rule may go on without it, and another group may have it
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
            return tuple(self._part(name, i, part) for i, part in enumerate(option))
        if is_number(option):
            return self._number(name, None, option)
        return otherwise if self._flag(name) is None else option

    def _flag(self, name: str) -> Any:
        self._reads.flags[name] = snapshot(self._options.get(name, MISSING))
        return self._options.get(name)

    def _part(self, name: str, index: int, part: Any) -> Number | None:
        if part is None:
            self._reads.blanks.add((name, index))
            return None
        return self._number(name, index, part)

    def _number(self, name: str, index: int | None, option: Any) -> Number:
        if not _is_single_number(option):
            raise ValueError(f"{name} must be a number or a 1-element tensor, not {option!r}")
        if (name, index) not in self._reads.numbers:
            self._reads.numbers.append((name, index))
        position = self._reads.numbers.index((name, index))
        number = Number("number", torch.float64, detail=position, domain=OPTIONS)
        # Not a method: a program would keep the group, and so its parameters, alive.
        number.decide = partial(_decide, self._reads, position, option)
        return number


def _decide(reads: Reads, position: int, option: Any, comparison: str, bound: float) -> bool:
    outcome = bool(getattr(operator, comparison)(option, bound))
    return reads.branches.setdefault((position, comparison, bound), outcome)

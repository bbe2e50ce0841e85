"""The groups' numeric options, in one list that is read again whenever an option is assigned."""

from collections.abc import Mapping
from itertools import repeat
from operator import is_
from typing import Any

from torch import Tensor

from torchgd.language.group import MISSING, Reads, can_change_in_place


class Numbers:
    """`values` has the options as they are; `floats` has 0 for those that `tensors` has."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.floats: list[Any] = []
        self.tensors: dict[int, Tensor] = {}
        self.version = 0
        self._distinct: dict[int, Reads] = {}
        self._offsets: dict[tuple[int, int], int] = {}
        self._readers: list[tuple[Reads, Any]] = []
        self._size = 0
        # Flat lists, so that watching runs no Python for each group.
        self._groups: list[Any] = []
        self._names: list[str] = []
        self._last: list[Any] | None = None  # None if a change could go unnoticed

    def place(self, reads: Reads, group: Mapping[str, Any]) -> int:
        """Where the group's numbers start for such a program. `refresh` fills them in."""
        if id(reads) not in self._distinct:  # programs for other dtypes mostly read the same
            self._distinct[id(reads)] = next(
                (r for r in self._distinct.values() if r == reads), reads
            )
        reads = self._distinct[id(reads)]
        if (key := (id(reads), id(group))) not in self._offsets:
            self._offsets[key], self._last = self._size, None
            self._size += len(reads.numbers)
            self._readers.append((reads, group))
            self._names += (names := reads.names)
            self._groups += [group] * len(names)
        return self._offsets[key]

    def refresh(self) -> bool:
        """False if a group's options now call for another program."""
        options = map(dict.get, self._groups, self._names, repeat(MISSING))
        # By identity: comparing a tensor's value would wait for its device.
        if self._last is not None and all(map(is_, options, self._last)):
            return True
        values = []
        for reads, group in self._readers:
            if (numbers := reads.numbers_of(group)) is None:
                return False
            values += numbers
        self.values = self.floats = values
        self.tensors, self.version = {}, self.version + 1
        if not {float, int}.issuperset(map(type, values)):
            self.tensors = {i: value for i, value in enumerate(values) if isinstance(value, Tensor)}
            self.floats = [0 if i in self.tensors else value for i, value in enumerate(values)]
        last = list(map(dict.get, self._groups, self._names, repeat(MISSING)))
        self._last = None if can_change_in_place(last) else last
        return True

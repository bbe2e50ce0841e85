"""What a rule has asked about its parameter's shape, and so which other shapes its trace fits."""

import operator
from collections.abc import Callable, Sequence
from math import prod

from torchgd.language.domains import shape_over

# ("dim", 0) is the first dimension's size; ("axes", ELEMENT) is the number of elements.
Which = tuple[str, int]


def size(which: Which, shape: Sequence[int]) -> int:
    kind, detail = which
    return shape[detail] if kind == "dim" else prod(shape_over(detail, shape))


class ShapeReads:
    def __init__(self, shape: Sequence[int]) -> None:
        self._shape = shape
        self.is_read = self.reads_ndim = False
        self.branches: dict[tuple[Which, str, float], bool] = {}

    def ndim(self) -> int:
        self.is_read = self.reads_ndim = True
        return len(self._shape)

    def decider(self, which: Which) -> Callable[[str, float], bool]:
        def decide(comparison: str, bound: float) -> bool:
            branch = which, comparison, bound
            return self.branches.setdefault(branch, _outcome(self._shape, *branch))

        self.is_read = True
        return decide

    def fits(self, shape: Sequence[int]) -> bool:
        if self.reads_ndim and len(shape) != len(self._shape):
            return False
        return all(_outcome(shape, *branch) == taken for branch, taken in self.branches.items())


def _outcome(shape: Sequence[int], which: Which, comparison: str, bound: float) -> bool:
    return getattr(operator, comparison)(size(which, shape), bound)

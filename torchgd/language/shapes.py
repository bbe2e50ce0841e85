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
        self._tells_unit_matrices = False
        self.branches: dict[tuple[Which, str, float], bool] = {}

    def ndim(self) -> int:
        self.is_read = self.reads_ndim = True
        return len(self._shape)

    def has_unit_matrices(self) -> bool:
        """As 1×1 filters have: their rows and columns are swept as the elements that they are."""
        self._tells_unit_matrices = True
        self.is_read |= _has_unit_matrices(self._shape)
        return _has_unit_matrices(self._shape)

    def decider(self, which: Which) -> Callable[[str, float], bool]:
        def decide(comparison: str, bound: float) -> bool:
            branch = which, comparison, bound
            return self.branches.setdefault(branch, _outcome(self._shape, *branch))

        self.is_read = True
        return decide

    def fits(self, shape: Sequence[int]) -> bool:
        if self.reads_ndim and len(shape) != len(self._shape):
            return False
        if self._tells_unit_matrices and _has_unit_matrices(shape) != _has_unit_matrices(
            self._shape
        ):
            return False
        return all(_outcome(shape, *branch) == taken for branch, taken in self.branches.items())


def _has_unit_matrices(shape: Sequence[int]) -> bool:
    return len(shape) > 2 and shape[-2] == shape[-1] == 1


def _outcome(shape: Sequence[int], which: Which, comparison: str, bound: float) -> bool:
    return getattr(operator, comparison)(size(which, shape), bound)

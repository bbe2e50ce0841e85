"""How a sweep is cut into tiles, each the work of one GPU block or one turn of a CPU thread.

A domain's array is seen as [outer, LENGTH, INNER], with the reduced axis in the middle. That gives
outer × INNER OUTPUTS. A tile covers a SPAN of the middle for WIDTH outputs, and leaves one partial
result for each, at `segment * OUTPUTS + output`. A sweep along no axis has one output. The cut
depends on shapes alone, so no result depends on the number of threads.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from torchgd.compiler.stages import Sweep
from torchgd.language.domains import COLUMNS, ELEMENT, ROWS

if TYPE_CHECKING:
    from torchgd.runtime.slot import Slot

FIRST_TILE, LENGTH, INNER, OUTPUTS, SEGMENTS, SPAN, WIDTH = range(7)
# For each axis, two columns: the elements in one run through it, and between its neighbours.
# Element i then lies at i // period * stride + i % stride in an array that lacks the axis.
PERIOD_AND_STRIDE = {ROWS: 7, COLUMNS: 9}
FIELDS = 11


class TileSizes(NamedTuple):
    elements: int  # of a contiguous tile
    span: int  # of a tile that reduces across contiguous runs
    width: int


class Tiling:
    """A row of fields for each parameter."""

    def __init__(self, fields: np.ndarray, is_wanted: np.ndarray | bool = True) -> None:
        """`fields` lacks only FIRST_TILE and SEGMENTS."""
        self.fields = fields
        # An empty tensor keeps one segment, which writes the reduction's neutral value.
        fields[:, SEGMENTS] = np.maximum(-(-fields[:, LENGTH] // fields[:, SPAN]), 1)
        self.counts = is_wanted * fields[:, SEGMENTS] * -(-fields[:, OUTPUTS] // fields[:, WIDTH])
        self.ends = self.counts.cumsum()
        fields[:, FIRST_TILE] = self.ends - self.counts
        self.tiles = int(self.ends[-1])
        self.elements = int(fields[:, LENGTH] @ (is_wanted * fields[:, OUTPUTS]))

    @classmethod
    def of(cls, sweep: Sweep, slots: list["Slot"], sizes: TileSizes) -> "Tiling":
        fields = np.ones((len(slots), FIELDS), np.int64)
        if sweep.axes == ELEMENT and not slots[0].program.has_axes:
            fields[:, LENGTH], fields[:, SPAN] = [slot.count for slot in slots], sizes.elements
            return cls(fields)
        for row, slot in zip(fields, slots, strict=True):
            shape, strides = layout = slot.layout.over(sweep.axes)
            row[LENGTH] = layout.numel
            for axis, dim in ((ROWS, -2), (COLUMNS, -1)):
                size, stride = (shape[dim], strides[dim]) if len(shape) >= -dim else (1, 1)
                stride = stride if size > 1 else 1
                row[PERIOD_AND_STRIDE[axis] :][:2] = max(size, 1) * stride, stride
                if axis == sweep.along:
                    outputs = slot.layout.over(sweep.axes & ~axis).numel
                    row[[LENGTH, INNER, OUTPUTS]] = size, stride, outputs
        return cls(_with_tile_shapes(fields, sizes))

    def folded(self, sizes: TileSizes) -> "Tiling":
        """The tiling that reduces this one's partial results, where it has several an output."""
        fields = np.ones_like(self.fields)
        fields[:, LENGTH] = self.fields[:, SEGMENTS]
        fields[:, INNER] = np.maximum(self.fields[:, OUTPUTS], 1)
        fields[:, OUTPUTS] = self.fields[:, OUTPUTS]
        _with_tile_shapes(fields, sizes)[:, SPAN] = fields[:, LENGTH]
        return Tiling(fields, self.fields[:, SEGMENTS] > 1)


def _with_tile_shapes(fields: np.ndarray, sizes: TileSizes) -> np.ndarray:
    is_contiguous = fields[:, INNER] == 1
    runs = np.maximum(sizes.elements // np.maximum(fields[:, LENGTH], 1), 1)
    fields[:, SPAN] = np.where(is_contiguous, sizes.elements, sizes.span)
    fields[:, WIDTH] = np.where(is_contiguous, runs, sizes.width)
    return fields

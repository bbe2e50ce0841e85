"""What a value varies over."""

from collections.abc import Sequence

# A domain is a union of these bits. The last three are a parameter's axes: its last dimension,
# the one before that, and all the others together.
CONSTANT, STEP, OPTIONS, TENSOR, LEADING, ROWS, COLUMNS = 0, 1, 2, 4, 8, 16, 32
ELEMENT = LEADING | ROWS | COLUMNS
# Beside ELEMENT: one value for each run of BLOCK_SIZE elements in memory. Only codecs use it.
BLOCK, BLOCK_SIZE = 64, 256

AXIS_OF_DIM = {None: ELEMENT, -1: COLUMNS, -2: ROWS}


def blocks_in(elements: int) -> int:
    return -(-elements // BLOCK_SIZE)


def axis_of(dim: int, ndim: int) -> int:
    return AXIS_OF_DIM.get(dim - ndim, LEADING)


def shape_over(axes: int, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of a value that varies over these axes of a parameter, as `keepdim` leaves it."""
    return tuple(size if axes & axis_of(dim, len(shape)) else 1 for dim, size in enumerate(shape))

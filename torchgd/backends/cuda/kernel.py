"""The GPU kernels: one prepares every tensor, and the others sweep every tile."""

import triton
import triton.language as tl

from torchgd.backends import tiling
from torchgd.compiler import columns
from torchgd.language import domains

GROUP, GRAD = tl.constexpr(columns.GROUP), tl.constexpr(columns.GRAD)
NAMED, NAMED_COUNT = tl.constexpr(columns.NAMED), tl.constexpr(columns.NAMED_COUNT)
ROW_SIZE = tl.constexpr(columns.ROW_SIZE)
FIELDS, FIRST_TILE = tl.constexpr(tiling.FIELDS), tl.constexpr(tiling.FIRST_TILE)
LENGTH, INNER = tl.constexpr(tiling.LENGTH), tl.constexpr(tiling.INNER)
OUTPUTS, SEGMENTS = tl.constexpr(tiling.OUTPUTS), tl.constexpr(tiling.SEGMENTS)
SPAN, WIDTH = tl.constexpr(tiling.SPAN), tl.constexpr(tiling.WIDTH)
BLOCK_SIZE = tl.constexpr(domains.BLOCK_SIZE)


@triton.jit(do_not_specialize=["row_count"])
def prepare(
    rows: tl.tensor,
    figures: tl.tensor,
    kept: tl.tensor,
    row_count: tl.tensor,
    CODE: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
    KEPT_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One thread a tensor: step counters advance here, so that nothing races in the sweep."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, mask = rows + index * ROW_WIDTH, index < row_count
    numbers = (rows + row_count.to(tl.int64) * ROW_WIDTH).to(tl.pointer_type(tl.float64))
    numbers += tl.load(row + GROUP, mask=mask, other=0)
    CODE(row, numbers, figures, kept + index * KEPT_WIDTH, 0, index, mask)


@triton.jit
def sweep(
    rows: tl.tensor,
    tilings: tl.tensor,
    owners: tl.tensor,
    kept: tl.tensor,
    WHOLE: tl.constexpr,
    MASKED: tl.constexpr,
    COLUMNS: tl.constexpr,  # for each column, whether the code touches its elements
    ROW_WIDTH: tl.constexpr,
    KEPT_WIDTH: tl.constexpr,
    SKIPS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """Contiguous tiles, for code that writes or that reduces whole tensors."""
    segment, row, fields, kept = locate(rows, tilings, owners, kept, ROW_WIDTH, KEPT_WIDTH)
    start = segment * BLOCK
    left = tl.load(fields + LENGTH) - start
    addresses = tl.zeros((), tl.int64)
    for column in tl.static_range(GRAD, ROW_WIDTH):
        if COLUMNS[column]:
            addresses |= tl.load(row + column)
    if SKIPS:
        left = tl.where(is_skipped(kept), 0, left)
    # 128-bit accesses need a whole block and aligned addresses; DDP's views have neither.
    if (left >= BLOCK) & ((addresses & 15) == 0):
        WHOLE(row, fields, segment, kept, start, tl.arange(0, BLOCK), 0)
    else:
        # In rows, neighbouring threads get neighbouring elements without a shuffle.
        lanes = tl.arange(0, PIECE // 128)[:, None] * 128 + tl.arange(0, 128)[None, :]
        if PIECE == BLOCK:
            MASKED(row, fields, segment, kept, start, lanes, lanes < left)
        else:  # a piece at a time, or this rare path would set the number of registers
            for first in range(0, BLOCK, PIECE):
                MASKED(row, fields, segment, kept, start + first, lanes, lanes < left - first)


@triton.jit
def sweep_named_rows(
    rows: tl.tensor,
    tilings: tl.tensor,
    owners: tl.tensor,
    kept: tl.tensor,
    CODE: tl.constexpr,
    PARTIALS: tl.constexpr,  # the columns of its sums
    ROW_WIDTH: tl.constexpr,
    KEPT_WIDTH: tl.constexpr,
    SKIPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A parameter's tiles take turns at the blocks of the rows that a sparse gradient names."""
    tile, row, fields, kept = locate(rows, tilings, owners, kept, ROW_WIDTH, KEPT_WIDTH)
    for i in tl.static_range(len(PARTIALS)):
        tl.store(tl.load(row + PARTIALS[i]).to(tl.pointer_type(tl.float64)) + tile, 0.0)
    tl.debug_barrier()
    pairs, size = tl.load(row + NAMED).to(tl.pointer_type(tl.int64)), tl.load(row + ROW_SIZE)
    first, count = tile * BLOCK, tl.load(row + NAMED_COUNT) * size
    if SKIPS:
        count = tl.where(is_skipped(kept), 0, count)
    while first < count:
        places = first + tl.arange(0, BLOCK)
        mask = places < count
        lanes = tl.load(pairs + places // size * 2, mask=mask, other=0) * size + places % size
        CODE(row, places, tile, kept, tl.zeros_like(first), lanes, mask)
        first += tl.load(fields + LENGTH) * BLOCK


@triton.jit
def sweep_along_axis(
    rows: tl.tensor,
    tilings: tl.tensor,
    owners: tl.tensor,
    kept: tl.tensor,
    TERMS: tl.constexpr,
    PARTIALS: tl.constexpr,
    IS_AMAX: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
    KEPT_WIDTH: tl.constexpr,
) -> None:
    """Tiles of one reduction along an axis. Neighbouring threads read neighbouring elements."""
    place, row, fields, kept = locate(rows, tilings, owners, kept, ROW_WIDTH, KEPT_WIDTH)
    partials = tl.load(row + PARTIALS).to(tl.pointer_type(tl.float64))
    if (tl.load(fields + INNER) == 1) & (tl.load(fields + LENGTH) >= 32):
        reduce_tile(row, fields, kept, partials, place, TERMS, IS_AMAX, 1, 512)
    else:
        reduce_tile(row, fields, kept, partials, place, TERMS, IS_AMAX, 128, 4)


@triton.jit
def locate(
    rows: tl.tensor,
    tilings: tl.tensor,
    owners: tl.tensor,
    kept: tl.tensor,
    ROW_WIDTH: tl.constexpr,
    KEPT_WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This block's tile among its parameter's, and the parameter's row, tiling and coefficients."""
    index = tl.load(owners + tl.program_id(0)).to(tl.int64)
    fields = tilings + index * FIELDS
    tile = tl.program_id(0) - tl.load(fields + FIRST_TILE)
    return tile, rows + index * ROW_WIDTH, fields, kept + index * KEPT_WIDTH


@triton.jit
def is_skipped(kept: tl.tensor) -> tl.tensor:
    return tl.load(kept.to(tl.pointer_type(tl.int32))) != 0


@triton.jit
def reduce_tile(
    row: tl.tensor,
    fields: tl.tensor,
    kept: tl.tensor,
    partials: tl.tensor,
    place: tl.tensor,
    TERMS: tl.constexpr,
    IS_AMAX: tl.constexpr,
    OUTPUT_LANES: tl.constexpr,
    TERM_LANES: tl.constexpr,
) -> None:
    length, inner, outputs = (
        tl.load(fields + LENGTH),
        tl.load(fields + INNER),
        tl.load(fields + OUTPUTS),
    )
    segments, span, width = (
        tl.load(fields + SEGMENTS),
        tl.load(fields + SPAN),
        tl.load(fields + WIDTH),
    )
    segment, first = place % segments, place // segments * width
    high, last = tl.minimum((segment + 1) * span, length), tl.minimum(first + width, outputs)
    neutral: tl.constexpr = float("-inf") if IS_AMAX else 0.0
    while first < last:
        output = first + tl.arange(0, OUTPUT_LANES)
        start = output // inner * length * inner + output % inner
        total = tl.full((TERM_LANES, OUTPUT_LANES), neutral, tl.float64)
        low = segment * span
        while low < high:
            k = low + tl.arange(0, TERM_LANES)
            mask = (k < high)[:, None] & (output < last)[None, :]
            lanes = start[None, :] + k[:, None] * inner
            terms = tl.where(
                mask, TERMS(row, fields, 0, kept, tl.zeros_like(low), lanes, mask), neutral
            )
            total = (
                tl.where((total > terms) | (total != total), total, terms)
                if IS_AMAX
                else total + terms
            )
            low += TERM_LANES
        result = largest(total, 0) if IS_AMAX else tl.sum(total, 0)
        tl.store(partials + segment * outputs + output, result, mask=output < last)
        first += OUTPUT_LANES


@triton.jit
def largest(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Triton's own maximum ignores NaN."""
    return tl.max(tl.where(x != x, 0, x), axis) + tl.sum(tl.where(x != x, x, 0), axis)


@triton.jit
def block_max(x: tl.tensor) -> tl.tensor:
    """For each lane, the largest value in its block of 8-bit state."""
    rows = tl.reshape(x, (x.numel // BLOCK_SIZE, BLOCK_SIZE))
    return tl.reshape(tl.broadcast_to(tl.max(rows, 1)[:, None], rows.shape), x.shape)


@triton.jit
def block_store(cells: tl.tensor, x: tl.tensor) -> None:
    """Write each block's value. Lanes beyond the tensor's end hold a negative one."""
    values = tl.max(tl.reshape(x, (x.numel // BLOCK_SIZE, BLOCK_SIZE)), 1)
    tl.debug_barrier()  # other warps read the cells too
    tl.store(cells + tl.arange(0, values.numel), values, mask=values >= 0)


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """`pow` from functions that Triton's interpreter has too."""
    magnitude = tl.exp(exponent * tl.log(tl.abs(base)))
    is_odd = tl.floor(exponent * 0.5) * 2 != exponent
    if_negative = tl.where(is_odd, -magnitude, magnitude)
    if_negative = tl.where(tl.floor(exponent) == exponent, if_negative, float("nan"))
    result = tl.where(base < 0, if_negative, magnitude)
    return tl.where((exponent == 0) | (base == 1), 1.0, result)


@triton.jit
def trial(rows: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Takes roots through an address, as the other kernels do all their work."""
    values = tl.load(rows).to(tl.pointer_type(tl.float32)) + tl.arange(0, BLOCK)
    tl.store(values, tl.sqrt_rn(tl.load(values)))

"""The GPU kernels: one prepares every tensor, the other sweeps every chunk."""

import triton
import triton.language as tl

from torchgd.engine import table

NUMEL = tl.constexpr(table.NUMEL)
FIRST_CHUNK = tl.constexpr(table.FIRST_CHUNK)
GROUP = tl.constexpr(table.GROUP)
GRAD = tl.constexpr(table.GRAD)
ABSENT = tl.constexpr(table.ABSENT)


@triton.jit(do_not_specialize=["row_count"])
def prepare(
    rows: tl.tensor,
    signals: tl.tensor,
    scratch: tl.tensor,
    row_count: tl.tensor,
    CODE: tl.constexpr,
    WIDTH: tl.constexpr,
    SCRATCH_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One thread a tensor: step counters advance here, so that nothing races in the sweep."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = rows + index * WIDTH
    mask = tl.load(row + GRAD, mask=index < row_count, other=ABSENT) != ABSENT
    numbers = (rows + row_count.to(tl.int64) * WIDTH).to(tl.pointer_type(tl.float64))
    numbers += tl.load(row + GROUP, mask=mask, other=0)
    CODE(row, numbers, signals, scratch + index * SCRATCH_WIDTH, 0, index, mask)


@triton.jit
def sweep(
    rows: tl.tensor,
    owners: tl.tensor,
    scratch: tl.tensor,
    WHOLE: tl.constexpr,
    MASKED: tl.constexpr,
    COLUMNS: tl.constexpr,  # a bit for each column whose elements the code touches
    WIDTH: tl.constexpr,
    SCRATCH_WIDTH: tl.constexpr,
    SCRATCH_PER_CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    chunk = tl.program_id(0).to(tl.int64)
    index = tl.load(owners + chunk)
    row = rows + index * WIDTH
    active = tl.load(row + GRAD) != ABSENT
    if SCRATCH_PER_CHUNK:
        scratch += chunk * SCRATCH_WIDTH
    else:
        scratch += index * SCRATCH_WIDTH
        active &= tl.load(scratch) == 0
    start = (chunk - tl.load(row + FIRST_CHUNK)) * BLOCK
    left = tl.load(row + NUMEL) - start
    addresses = tl.load(row + GRAD)
    for column in tl.static_range(GRAD + 1, WIDTH):
        if (COLUMNS >> column) & 1:
            addresses |= tl.load(row + column)
    if active:
        # 128-bit accesses need a whole block and aligned addresses; DDP's views have neither.
        if (left >= BLOCK) & ((addresses & 15) == 0):
            WHOLE(row, 0, 0, scratch, start, tl.arange(0, BLOCK), 0)
        else:
            # As a tile, neighbouring threads get neighbouring elements without a shuffle.
            tile = tl.arange(0, 8)[:, None] * (BLOCK // 8) + tl.arange(0, BLOCK // 8)[None, :]
            MASKED(row, 0, 0, scratch, start, tile, tile < left)

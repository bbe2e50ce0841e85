"""The CPU kernel: one loop over tiles, which calls each sweep's own compiled code."""

from functools import cache, partial
from types import FunctionType
from typing import Any

from torchgd.backends.cpu import native
from torchgd.backends.cpu.emitter import Emitter, lower
from torchgd.backends.cpu.native import call, call_for_int, take_next, words
from torchgd.backends.tiling import (
    FIELDS,
    FIRST_TILE,
    INNER,
    LENGTH,
    OUTPUTS,
    SEGMENTS,
    SPAN,
    WIDTH,
)
from torchgd.compiler.columns import GROUP
from torchgd.compiler.stages import Split

# The words of a job.
ROWS, ROW_COUNT, ROW_BYTES, TILINGS, OWNERS, ORDER, TILES, BITE = range(8)
NUMBERS, FIGURES, KEPT, KEPT_BYTES, SKIPS, HAS_BEGUN, ITSELF, CODE = range(8, 16)
SHARES, TEAM, PARALLEL, THREAD_NUMBER = range(16, 20)
# Words that threads write have cache lines to themselves. Each share of the tiles has a cursor,
# which moves on by a bite of several.
TICKET, CURSORS, CURSOR_GAP = 32, 48, 16

PREPARE, ALONG, ACROSS = range(3)
# Each compiled copy of `run` has these bound to its sweep's code.
prepare: Any = None
run_along: Any = None
run_across: Any = None


def run(
    form: int, row: int, beside: int, extra: int, kept: int, start: int, stop: int, cell: int
) -> None:
    """All that differs between sweeps. It is small, because Numba takes its time over Python."""
    if form == ALONG:
        run_along(row, beside, extra, kept, start, stop, cell)
    elif form == ACROSS:
        run_across(row, beside, extra, kept, start, stop, cell)
    else:
        prepare(row, beside, extra, kept, start, stop, cell)


def kernel(address: int) -> None:
    """The first caller prepares every tensor and starts the team; they then share out the tiles."""
    job = words(address)
    code, shares, first_share = job[CODE], job[SHARES], 0
    if job[TICKET] < 0:
        job[TICKET] = 0
        if job[HAS_BEGUN]:
            words(job[HAS_BEGUN])[0] = 1
        for index in range(job[ROW_COUNT]):
            row = job[ROWS] + index * job[ROW_BYTES]
            numbers = job[NUMBERS] + 8 * words(row)[GROUP]
            kept = job[KEPT] + index * job[KEPT_BYTES]
            call(code, PREPARE, row, numbers, job[FIGURES], kept, 0, 0, 0)
        for share in range(shares):
            job[CURSORS + share * CURSOR_GAP] = job[TILES] * share // shares
        if shares > 1:
            if job[PARALLEL]:  # from here, so that no interrupt can come between the two parts
                call(job[PARALLEL], job[ITSELF], address, job[TEAM], 0)
            return
    else:
        first_share = (
            call_for_int(job[THREAD_NUMBER]) if job[PARALLEL] else take_next(job, TICKET, 1)
        )
        if first_share >= shares:
            return

    # Each thread starts on the same share every step, which its cache may still hold, and then
    # helps with the others: tensors differ in size, and a team can be smaller than asked.
    for turn in range(shares):
        share = (first_share + turn) % shares
        cursor, end = CURSORS + share * CURSOR_GAP, job[TILES] * (share + 1) // shares
        position = taken = 0
        while True:
            if position == taken:
                if job[cursor] >= end:  # a read takes no cache line from another thread
                    break
                position = take_next(job, cursor, job[BITE])
                taken = position + job[BITE]
            if position >= end:
                break
            tile = words(job[ORDER])[position]
            position += 1
            index = words(job[OWNERS])[tile]
            row, kept = job[ROWS] + index * job[ROW_BYTES], job[KEPT] + index * job[KEPT_BYTES]
            if job[SKIPS] and words(kept)[0]:
                continue

            tiling = job[TILINGS] + index * 8 * FIELDS
            field = words(tiling)
            length, inner, outputs = field[LENGTH], field[INNER], field[OUTPUTS]
            block, segment = divmod(tile - field[FIRST_TILE], field[SEGMENTS])
            low, output = segment * field[SPAN], block * field[WIDTH]
            high, last = min(low + field[SPAN], length), min(output + field[WIDTH], outputs)
            while output < last:
                cell = segment * outputs + output
                if inner == 1:
                    start = output * length
                    call(code, ALONG, row, tiling, 0, kept, start + low, start + high, cell)
                    output += 1
                    continue
                outer, within = divmod(output, inner)
                count = min(inner - within, last - output)
                for k in range(low, high):
                    start = (outer * length + k) * inner + within
                    call(code, ACROSS, row, tiling, k - low, kept, start, start + count, cell)
                output += count


def specialise(
    code: Split, is_along_axis: bool, moving: tuple[int, ...] | None = None
) -> FunctionType:
    """For a sparse gradient, `moving` lists the columns that hold only the named rows."""
    along = Emitter.along if moving is None else partial(Emitter.over_rows, moving=moving)
    return native.specialise(
        run,
        (code, is_along_axis, moving),
        prepare=lower(code.prepare, Emitter.once),
        run_along=lower(code.sweep, along),
        run_across=lower(code.sweep if is_along_axis else (), Emitter.across),
    )


@cache
def compile_code(code: Split, is_along_axis: bool, moving: tuple[int, ...] | None) -> Any:
    return native.compile_function(specialise(code, is_along_axis, moving))


@cache
def compiled_kernel() -> Any:
    return native.compile_function(native.specialise(kernel))

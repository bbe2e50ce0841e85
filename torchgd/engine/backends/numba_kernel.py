"""The CPU kernel: one generic loop, compiled by Numba around each program's code."""

import hashlib
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba

from torchgd.engine.backends import llvm
from torchgd.engine.backends.llvm import take_next, words
from torchgd.engine.code import Code
from torchgd.engine.table import ABSENT, FIRST_CHUNK, GRAD, GROUP, NUMEL

CHUNK = 1 << 14  # elements; fixed, so that no result depends on the number of threads

# The words of a job. Each thread's cursor has a cache line to itself, and moves on by a bite
# of several chunks.
TICKET, THREADS, ROWS, ROW_COUNT, ROW_BYTES, OWNERS, CHUNKS, ORDER = range(8)
NUMBERS, SIGNALS, SCRATCH, SCRATCH_BYTES, SCRATCH_PER_CHUNK, BITE = range(8, 14)
CURSORS, CURSOR_GAP = 16, 16

# Each compiled copy of the kernel has these bound to its program's code.
prepare: Any = None
sweep: Any = None


def kernel(address: int) -> None:
    """The caller with ticket -1 prepares every tensor; the others then share out the chunks."""
    job = words(address)
    ticket = take_next(job, TICKET, 1)
    threads = job[THREADS]
    if ticket < 0:
        for index in range(job[ROW_COUNT]):
            row = job[ROWS] + index * job[ROW_BYTES]
            if words(row)[GRAD] != ABSENT:
                numbers = job[NUMBERS] + 8 * words(row)[GROUP]
                scratch = job[SCRATCH] + index * job[SCRATCH_BYTES]
                prepare(row, numbers, job[SIGNALS], scratch, 0, 0)
        for share in range(threads):
            job[CURSORS + share * CURSOR_GAP] = job[CHUNKS] * share // threads
        if threads > 1:
            return
        ticket = 0

    # Each thread starts on the same share every step, which its cache may still hold, and then
    # helps with the others: tensors differ in size, and a team can be smaller than asked.
    for turn in range(threads):
        share = (ticket + turn) % threads
        end = job[CHUNKS] * (share + 1) // threads
        position = taken = 0
        while True:
            if position == taken:
                position = take_next(job, CURSORS + share * CURSOR_GAP, job[BITE])
                taken = position + job[BITE]
            if position >= end:
                break
            chunk = words(job[ORDER])[position]
            position += 1
            index = words(job[OWNERS])[chunk]
            row = job[ROWS] + index * job[ROW_BYTES]
            scratch = (
                job[SCRATCH] + (chunk if job[SCRATCH_PER_CHUNK] else index) * job[SCRATCH_BYTES]
            )
            skip = words(scratch)[0]
            if words(row)[GRAD] != ABSENT and not skip:
                start = (chunk - words(row)[FIRST_CHUNK]) * CHUNK
                stop = start + CHUNK if start + CHUNK < words(row)[NUMEL] else words(row)[NUMEL]
                sweep(row, 0, 0, scratch, start, stop)


def specialise(per_tensor: Code, per_element: Code) -> FunctionType:
    """A copy of the kernel around this code.

    Numba's disk cache knows a function by its name and its file, so the name carries the rest.
    """
    bound = {"prepare": llvm.lower(per_tensor), "sweep": llvm.lower(per_element)}
    clone = FunctionType(kernel.__code__, globals() | bound)
    depends_on = (per_tensor, per_element, ABSENT, FIRST_CHUNK, GRAD, GROUP, NUMEL)
    digest = hashlib.sha256(repr(depends_on).encode() + Path(llvm.__file__).read_bytes())
    clone.__qualname__ = f"kernel_{digest.hexdigest()[:32]}"
    return clone


@cache
def compile_kernel(per_tensor: Code, per_element: Code) -> Any:
    clone = specialise(per_tensor, per_element)
    try:
        return numba.cfunc("void(int64)", error_model="numpy", cache=True)(clone)
    except (RuntimeError, OSError):  # nowhere to write
        return numba.cfunc("void(int64)", error_model="numpy")(clone)

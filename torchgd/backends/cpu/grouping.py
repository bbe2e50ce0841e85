"""Finds a sparse gradient's distinct rows by hashing. Unlike `coalesce`, it sorts nothing, and
copies only the rows that are repeated."""

from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from torchgd import compat
from torchgd.backends import sparse
from torchgd.backends.cpu import native
from torchgd.backends.cpu.native import address_of, array_at, words

# The words of a job. The held rows are those that sparse state already has.
HELD, HELD_COUNT, INDICES, COUNT, VALUES, ROW_SIZE, DIMS, SIZES = range(8)
BUCKETS, BITS, PAIRS, FIRSTS, SUMS, FOUND, JOB_SIZE = range(8, 15)
OUT_OF_RANGE, HELD_TWICE = -1, -2

GOLDEN = 0x9E3779B97F4A7C15 - (1 << 64)
REAL: Any = None  # each compiled copy has a type of its own
ITEMSIZE = 0


def group(address: int) -> None:
    """List each distinct row's key and its gradient's address, the held rows first."""
    job = words(address)
    held, size, bits = job[HELD_COUNT], job[ROW_SIZE], job[BITS]
    buckets, pairs, firsts = words(job[BUCKETS]), words(job[PAIRS]), words(job[FIRSTS])
    for bucket in range(1 << bits):
        buckets[bucket] = -1
    zeros = free = job[SUMS]
    for i in range(size):
        array_at(zeros, REAL)[i] = 0
    found = 0
    for entry in range(held + job[COUNT]):
        is_held = entry < held
        indices = words(job[HELD] if is_held else job[INDICES])
        place, count = (entry, held) if is_held else (entry - held, job[COUNT])
        key = 0
        for dim in range(job[DIMS]):
            index, extent = indices[dim * count + place], words(job[SIZES])[dim]
            if not 0 <= index < extent:
                job[FOUND] = OUT_OF_RANGE
                return
            key = key * extent + index
        bucket = (key * GOLDEN >> (64 - bits)) & ((1 << bits) - 1)
        while buckets[bucket] >= 0 and pairs[2 * buckets[bucket]] != key:
            bucket = (bucket + 1) & ((1 << bits) - 1)
        row, source = buckets[bucket], zeros if is_held else job[VALUES] + place * size * ITEMSIZE
        if row < 0:
            buckets[bucket], firsts[found] = found, place
            pairs[2 * found], pairs[2 * found + 1] = key, source
            found += 1
        elif is_held:
            job[FOUND] = HELD_TWICE
            return
        elif pairs[2 * row + 1] == zeros:
            pairs[2 * row + 1] = source
        else:
            before = array_at(pairs[2 * row + 1], REAL)
            if not zeros < pairs[2 * row + 1] <= free:  # the gradient itself is never written
                pairs[2 * row + 1] = free = free + size * ITEMSIZE
            after, term = array_at(pairs[2 * row + 1], REAL), array_at(source, REAL)
            for i in range(size):
                after[i] = before[i] + term[i]
    job[FOUND] = found


@cache
def _compiled(dtype: torch.dtype) -> Any:
    real = numba.float64 if dtype == torch.float64 else numba.float32
    return native.compile_function(
        native.specialise(group, dtype, REAL=real, ITEMSIZE=dtype.itemsize)
    )


class Grouper:
    """Serves one parameter, and keeps its scratch memory from step to step."""

    def __init__(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self._name, self._group = name, _compiled(dtype).ctypes
        job = np.array([0] * JOB_SIZE + list(shape), np.int64)
        self._job, self._address = job.data, address_of(job)
        self._job[SIZES] = self._address + 8 * JOB_SIZE
        self._itemsize, self._room = dtype.itemsize, (0, 0)

    def __call__(
        self, indices: Tensor, values: Tensor, size: int, moving: Tensor | None = None
    ) -> tuple[int, int]:
        """The address and the number of the pairs. `moving` gains the rows that it lacks."""
        job = self._job
        job[DIMS], count = indices.shape
        job[INDICES], job[COUNT], job[VALUES], job[ROW_SIZE] = (
            indices.data_ptr(),
            count,
            values.data_ptr(),
            size,
        )
        held = 0
        if moving is not None:
            held_indices, held_values = compat.sparse_parts(moving)
            held_indices, held = held_indices.contiguous(), len(held_values)
            job[HELD] = held_indices.data_ptr()
        job[HELD_COUNT], job[BITS] = held, (held + count).bit_length() + 1
        if held + count >= self._room[0] or (count + 1) * size >= self._room[1]:
            self._make_room(2 * (held + count) + 1, 2 * (count + 1) * size + 1)
        self._group(self._address)
        if (found := job[FOUND]) == OUT_OF_RANGE:
            raise sparse.out_of_range(self._name)
        if moving is not None and found == HELD_TWICE:  # as in torch.optim's checkpoints
            sparse.named_rows(self._name, moving, moving.dtype, [moving])
            return self(indices, values, size, moving)
        if moving is not None and (found > held or not held_values.is_contiguous()):
            added = indices[:, torch.from_numpy(self._firsts[held:found])]
            zeros = held_values.new_zeros(found - held, *held_values.shape[1:])
            sparse.refill(
                moving, torch.cat([held_indices, added], 1), torch.cat([held_values, zeros])
            )
        return job[PAIRS], found

    def _make_room(self, rows: int, reals: int) -> None:
        self._room, self._firsts = (rows, reals), np.empty(rows, np.int64)
        self._scratch = {
            BUCKETS: np.empty(4 * rows, np.int64),
            PAIRS: np.empty(2 * rows, np.int64),
            FIRSTS: self._firsts,
            SUMS: np.empty(2 * reals * self._itemsize, np.uint8),  # only what is used gets pages
        }
        for word, array in self._scratch.items():
            self._job[word] = address_of(array)

"""Runs the CPU kernel on a table."""

from concurrent.futures import Future, wait
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgd import compat
from torchgd.backends.batch import States
from torchgd.backends.cpu import kernel as job
from torchgd.backends.cpu import native, threads
from torchgd.backends.cpu.grouping import Grouper
from torchgd.backends.cpu.native import address_of
from torchgd.backends.table import Launch, TableBatch
from torchgd.backends.tiling import FIRST_TILE, LENGTH, OUTPUTS, TileSizes, Tiling
from torchgd.compiler.code import select
from torchgd.compiler.stages import Sweep

TILES = TileSizes(elements=1 << 14, span=64, width=2048, sparse=128)
ELEMENTS_PER_THREAD = 1 << 14  # below this, a thread costs more than it saves
BITES_PER_THREAD = 16  # each bite costs an atomic operation, which stalls the stream of stores
MOST_THREADS = 1024


class NumbaBatch(TableBatch):
    name = "numba"
    cached_elements = 1 << 20

    @classmethod
    def obstacle(cls, dtype: torch.dtype) -> str | None:
        if dtype == torch.float16:
            triple, _, features = native.target()
            if triple.startswith("x86") and "+f16c" not in features:
                return "the processor that Numba compiles for has no float16 conversions"
        return None

    def tile_sizes(self, sweep: Sweep) -> TileSizes:
        return TILES

    def bind(self, sweep: Sweep, tiling: Tiling) -> Launch:
        return Job(self, sweep, tiling).run

    def bind_sum(self, partials: Tensor, position: int) -> Launch:
        # torch's sum would depend on the number of threads, and NumPy's would warn of an overflow.
        terms, cell = partials.numpy(), self.shares.numpy()[position, ...]
        return lambda _: np.einsum("i->", terms, out=cell)

    def name_rows(
        self, row: int, grad: Tensor, size: int, moving: list[Tensor]
    ) -> tuple[int, int, Tensor]:
        if moving and [tensor.sparse_dim() for tensor in moving] != [grad.sparse_dim()]:
            pairs, count, values = super().name_rows(row, grad, size, moving)
        else:
            indices, values = compat.sparse_parts(grad)
            values = values.resolve_conj().resolve_neg().contiguous()
            pairs, count = self._groupers[row](indices.contiguous(), values, size, *moving)
        self.named[0] += count * size
        return pairs, count, values

    @cached_property
    def _groupers(self) -> list[Grouper]:
        return [Grouper(s.name, s.layout.shape, self.program.formats.grad) for s in self.slots]

    @cached_property
    def named(self) -> list[int]:
        """A cell with the number of elements that this step's sparse gradients name."""
        return [0]

    def begin(self, grads: list[Any], states: States) -> None:
        self.named[0] = 0
        super().begin(grads, states)
        for position, option in self.numbers.tensors.items():
            self.floats[position] = option.item()


class Job:
    """A compiled kernel, and the words that point it at a table."""

    def __init__(self, batch: NumbaBatch, sweep: Sweep, tiling: Tiling) -> None:
        moving = batch.moving
        if (key := ("numba", moving)) not in sweep.compiled:
            compiled = job.compile_code(sweep.kernel_code, bool(sweep.along), moving)
            kept = len(select(sweep.kernel_code.prepare, "keep"))
            sweep.compiled[key] = compiled.address, kept
        (code, kept), kernel = sweep.compiled[key], job.compiled_kernel()
        self._kernel = kernel.ctypes
        self._tiling, rows = tiling, batch.rows
        elements = int(tiling.fields[:, LENGTH] @ tiling.fields[:, OUTPUTS])
        self._elements = [elements] if moving is None else batch.named
        most_shares = min(tiling.tiles, MOST_THREADS) or 1
        # One allocation: the job and its cursors, the coefficients, the tiles' owners and order.
        sizes = (
            job.CURSORS + most_shares * job.CURSOR_GAP,
            len(rows) * kept,
            tiling.tiles,
            tiling.tiles,
        )
        ends = list(accumulate(sizes))
        memory = np.zeros(ends[-1], np.int64)
        self._owners, self._order = memory[ends[1] : ends[2]], memory[ends[2] :]
        self._owners[:] = np.arange(len(rows)).repeat(tiling.counts)
        self._words = words = memory.data
        self._address = start = address_of(memory)
        words[job.KEPT], words[job.OWNERS], words[job.ORDER] = (start + 8 * end for end in ends[:3])
        words[job.ROWS] = address_of(rows)
        words[job.NUMBERS] = words[job.ROWS] + rows.nbytes
        words[job.TILINGS] = address_of(tiling.fields)
        words[job.ITSELF], words[job.CODE] = kernel.address, code
        words[job.ROW_COUNT], words[job.ROW_BYTES] = len(rows), rows.shape[1] * 8
        words[job.TILES], words[job.KEPT_BYTES] = tiling.tiles, kept * 8
        words[job.SKIPS] = sweep.skip is not None
        if sweep in batch.pipeline.writes:
            words[job.HAS_BEGUN] = address_of(batch.has_written)
        self._team: tuple[int, int, threads.OpenMP | None] | None = None

    def run(self, figures: Tensor) -> None:
        words = self._words
        useful = self._elements[0] // ELEMENTS_PER_THREAD
        count = torch.get_num_threads() if useful > 1 else 1
        team = min(useful, count, self._tiling.tiles, MOST_THREADS) or 1, count, threads.openmp
        if team != self._team:
            self._share_among(*team)
        words[job.TICKET], words[job.FIGURES] = -1, figures.data_ptr()
        if words[job.PARALLEL] or words[job.SHARES] == 1:
            self._kernel(self._address)
        else:
            self._run_on_pool()

    def _share_among(self, shares: int, count: int, openmp: threads.OpenMP | None) -> None:
        words = self._words
        self._order[:], words[job.SHARES] = self._tile_order(shares), shares
        words[job.BITE] = max(len(self._order) // (shares * BITES_PER_THREAD), 1)
        # The whole team, however few have work: OpenMP would end the others, and start them again.
        words[job.TEAM] = count
        words[job.PARALLEL], words[job.THREAD_NUMBER] = openmp or (0, 0)
        self._team = shares, count, openmp

    def _tile_order(self, shares: int) -> np.ndarray:
        """The tiles of the first share, then those of the second, and so on.

        A large tensor is cut about as torch's own operations cut it, so most of each part is still
        in the cache of the thread that gets it.
        """
        tiles = np.arange(self._tiling.tiles)
        if shares == 1:
            return tiles
        siblings = self._tiling.counts[self._owners]
        in_tensor = (tiles - self._tiling.fields[self._owners, FIRST_TILE] + 0.5) / siblings
        place = np.where(siblings >= shares, in_tensor, tiles / len(tiles))
        return np.argsort((place * shares).astype(np.int16), kind="stable")

    def _run_on_pool(self) -> None:
        helpers: list[Future[None]] = []
        try:
            self._kernel(self._address)
            for _ in range(self._words[job.SHARES] - 1):
                helpers.append(threads.pool.submit(self._kernel, self._address))
        finally:  # what has been prepared is finished, even after an interrupt
            if self._words[job.TICKET] >= 0:
                self._kernel(self._address)
            wait([helper for helper in helpers if not helper.cancel()])

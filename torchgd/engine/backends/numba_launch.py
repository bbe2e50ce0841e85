"""Launches the CPU kernel on a table."""

from math import inf

import numpy as np
import torch
from torch import Tensor

from torchgd.engine import signals
from torchgd.engine.backends import numba_kernel as job
from torchgd.engine.backends.numba_kernel import compile_kernel
from torchgd.engine.backends.threads import run_on_threads
from torchgd.engine.code import Code, count
from torchgd.engine.program import Program
from torchgd.engine.storage import arithmetic_dtype
from torchgd.engine.table import FIRST_CHUNK, NUMEL, Table

ELEMENTS_PER_THREAD = 1 << 14  # below this, waking a thread costs more than it saves
BITES_PER_THREAD = 16  # each bite costs an atomic operation, which stalls the stream of stores


class Launcher:
    chunk = job.CHUNK

    def __init__(self, program: Program, table: Table, device: torch.device) -> None:
        self._program, self._table = program, table
        prepare, update = program.kernel_code
        coefficients = np.zeros((len(table.rows), count(prepare, "keep")))
        self._update = Pass(prepare, update, table, coefficients, per_chunk=False)
        self._squares: dict[torch.dtype, Pass] = {}

    def read_tensor_options(self, options: dict[int, Tensor]) -> None:
        for position, option in options.items():
            self._table.numbers[position] = option.item()

    def update(self, step_signals: Tensor | None) -> None:
        self._update.run(0 if step_signals is None else step_signals.data_ptr())

    def sum_squares(self) -> Tensor:
        # Squaring in float32 is three times as fast, and enough unless it left that range.
        real = arithmetic_dtype(self._program.formats.grad)
        sums = self._sum_squares_in(real)
        if real == torch.float32 and not 1e-20 < sums[signals.NARROW] < inf:
            sums = self._sum_squares_in(torch.float64)
        return torch.from_numpy(sums)

    def _sum_squares_in(self, real: torch.dtype) -> np.ndarray:
        if real not in self._squares:
            sums = np.zeros((len(self._table.owners), signals.SIGNALS))
            code = signals.squares(self._program.formats.grad, real)
            self._squares[real] = Pass((), code, self._table, sums, per_chunk=True)
        squares = self._squares[real]
        squares.scratch.fill(0)
        squares.run(0)
        return np.einsum("ij->j", squares.scratch)  # np.sum would warn of an overflow


class Pass:
    """A compiled kernel and the job that points it at a table."""

    def __init__(
        self,
        per_tensor: Code,
        per_element: Code,
        table: Table,
        scratch: np.ndarray,
        per_chunk: bool,
    ) -> None:
        self.scratch, self._table = scratch, table
        self._kernel = compile_kernel(per_tensor, per_element).ctypes
        useful_threads = int(table.rows[:, NUMEL].sum()) // ELEMENTS_PER_THREAD
        self._most_threads = min(max(useful_threads, 1), 1024)
        words = np.zeros(job.CURSORS + self._most_threads * job.CURSOR_GAP, np.int64)
        words[job.ROWS] = table.rows.ctypes.data
        words[job.ROW_COUNT] = len(table.rows)
        words[job.ROW_BYTES] = table.rows.shape[1] * 8
        words[job.OWNERS] = table.owners.ctypes.data
        words[job.CHUNKS] = len(table.owners)
        words[job.NUMBERS] = table.numbers.ctypes.data
        words[job.SCRATCH] = scratch.ctypes.data
        words[job.SCRATCH_BYTES] = scratch.shape[1] * 8
        words[job.SCRATCH_PER_CHUNK] = per_chunk
        self._job, self._address = words.data, words.ctypes.data

    def run(self, signals_address: int) -> None:
        threads = 1 if self._most_threads == 1 else min(self._most_threads, torch.get_num_threads())
        words = self._job
        if threads != words[job.THREADS]:
            self._order = chunk_order(self._table, threads)
            words[job.THREADS], words[job.ORDER] = threads, self._order.ctypes.data
            words[job.BITE] = max(len(self._order) // (threads * BITES_PER_THREAD), 1)
        words[job.TICKET], words[job.SIGNALS] = -1, signals_address
        self._kernel(self._address)
        if threads > 1:
            run_on_threads(self._kernel, self._address, threads)


def chunk_order(table: Table, threads: int) -> np.ndarray:
    """The chunks of the first thread, then those of the second, and so on.

    A large tensor is cut about as torch's own operations cut it, so most of each part is still
    in the cache of the thread that gets it.
    """
    chunks = np.arange(len(table.owners))
    siblings = np.bincount(table.owners)[table.owners]
    in_tensor = (chunks - table.rows[table.owners, FIRST_CHUNK] + 0.5) / siblings
    place = np.where(siblings >= threads, in_tensor, chunks / max(len(chunks), 1))
    return np.argsort(np.floor(place * threads), kind="stable")

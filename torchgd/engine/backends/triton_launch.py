"""Launches the GPU kernels on a table: two launches a step, and no wait for the device."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from torchgd.engine import signals
from torchgd.engine.backends import triton_kernel
from torchgd.engine.backends.triton_source import lower
from torchgd.engine.code import Code, count
from torchgd.engine.program import Program
from torchgd.engine.table import Table

# Fixed: autotuning would rerun the kernel on live weights.
WARPS = 4
ROWS_PER_BLOCK = 32 * WARPS  # exactly one thread a row
ELEMENTS_PER_THREAD = 8  # one 128-bit access for the narrowest dtype
CHUNK = ELEMENTS_PER_THREAD * 32 * WARPS
OPTIONS = {
    "num_warps": WARPS,
    "enable_fp_fusion": False,  # the arithmetic rounds as the rule is written
    "maxnreg": 255,  # left alone, ptxas spills registers to raise occupancy
}

ARGUMENTS = {
    "rows": torch.int64,
    "owners": torch.int64,
    "signals": torch.float64,
    "scratch": torch.float64,
    "row_count": 0,
}

# A graph replays the copy from these host buffers for as long as it lives, which nobody tells us.
_captured: list[Any] = []


def prepare_constants(program: Program) -> dict[str, Any]:
    code = program.kernel_code[0]
    return {
        "CODE": lower(code, "tensors"),
        "WIDTH": program.width,
        "SCRATCH_WIDTH": count(code, "keep"),
        "BLOCK": ROWS_PER_BLOCK,
    }


def sweep_constants(program: Program, code: Code) -> dict[str, Any]:
    sums = count(code, "sum") > 0
    columns = {i.detail for i in code if i.op in ("load", "store")}
    return {
        "WHOLE": lower(code, "whole"),
        "MASKED": lower(code, "masked"),
        "COLUMNS": sum(1 << column for column in columns),
        "WIDTH": program.width,
        "SCRATCH_WIDTH": signals.SIGNALS if sums else count(program.kernel_code[0], "keep"),
        "SCRATCH_PER_CHUNK": sums,
        "BLOCK": CHUNK,
    }


def bind(kernel: Any, blocks: int, constants: dict[str, Any]) -> Callable[..., None]:
    """Compile and load a kernel now, so that no failure comes between a step's two launches.

    The function returned takes the other arguments, and skips Triton's look-up of the kernel.
    """
    grid = (blocks, 1, 1)
    examples = [ARGUMENTS[name] for name in kernel.arg_names if name not in constants]
    if isinstance(kernel, triton.JITFunction):  # the interpreter has nothing to compile
        launch = kernel.warmup(*examples, grid=grid, **constants, **OPTIONS)[grid]
    else:
        launch = kernel[grid]
    last = [constants[name] for name in kernel.arg_names if name in constants]
    return lambda *arguments: launch(*arguments, *last)


class Launcher:
    """Also serves CPU tensors, under Triton's interpreter."""

    chunk = CHUNK

    def __init__(self, program: Program, table: Table, device: torch.device) -> None:
        self._program, self._table, self._device = program, table, device
        self._on_gpu = device.type == "cuda"
        self._guard = device.index if self._on_gpu else -1
        self._stream: int | None = None
        self._options: dict[int, Tensor] = {}
        blocks, constants = triton.cdiv(len(table.rows), ROWS_PER_BLOCK), prepare_constants(program)
        self._scratch_shape = (len(table.rows), constants["SCRATCH_WIDTH"])
        with torch.cuda.device(self._guard):
            self._prepare = bind(triton_kernel.prepare, blocks, constants)
            self._update = self._sweep(program.kernel_code[1])

    def read_tensor_options(self, options: dict[int, Tensor]) -> None:
        self._options = {}
        for position, option in options.items():
            if option.device.type == self._device.type:
                self._options[position] = option
            else:
                self._table.numbers[position] = option.item()

    def update(self, step_signals: Tensor | None) -> None:
        with torch.cuda.device(self._guard):
            rows, owners, scratch = self._tables()
            if self._options:
                numbers = rows[self._table.rows.size :].view(torch.float64)
                sources = [option.detach().reshape(()) for option in self._options.values()]
                torch._foreach_copy_([numbers[position] for position in self._options], sources)
            step_signals = scratch if step_signals is None else step_signals
            self._prepare(rows, step_signals, scratch, len(self._table.rows))
            self._update(rows, owners, scratch)

    def sum_squares(self) -> Tensor:
        with torch.cuda.device(self._guard):
            rows, owners, _ = self._tables()
            sums = rows.new_zeros((len(owners), signals.SIGNALS), dtype=torch.float64)
            self._squares(rows, owners, sums)
            return sums.sum(0)

    @cached_property
    def _squares(self) -> Callable[..., None]:
        return self._sweep(signals.squares(self._program.formats.grad))

    def _sweep(self, code: Code) -> Callable[..., None]:
        constants = sweep_constants(self._program, code)
        return bind(triton_kernel.sweep, len(self._table.owners), constants)

    def _tables(self) -> tuple[Tensor, Tensor, Tensor]:
        """The rows, the chunks' owners and room for coefficients, ready on the current stream."""
        table = self._table
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            # A graph gets tables of its own, which later steps cannot change.
            self._stream = None
            return self._upload(table.buffer, _captured), *self._fixed_tables(_captured)
        stream = torch._C._cuda_getCurrentRawStream(self._guard) if self._on_gpu else 0
        if stream != self._stream:
            self._stream, self._fixed, table.changed = stream, self._fixed_tables([]), True
        if table.changed:
            self._rows, table.changed = self._upload(table.buffer, []), False
        return self._rows, *self._fixed

    def _fixed_tables(self, keep: list[Any]) -> tuple[Tensor, Tensor]:
        scratch = torch.empty(self._scratch_shape, dtype=torch.float64, device=self._device)
        return self._upload(self._table.owners, keep), scratch

    def _upload(self, array: np.ndarray, keep: list[Any]) -> Tensor:
        # A fresh pinned buffer each time: torch reuses it only once its copy has finished.
        host = torch.empty(len(array), dtype=torch.int64, device="cpu", pin_memory=self._on_gpu)
        host.numpy()[:] = array
        keep.append(host)
        return host.to(self._device, non_blocking=True)

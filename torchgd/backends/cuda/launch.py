"""Which kernel runs a sweep, with which constants, and how it is launched."""

from collections.abc import Callable
from typing import Any

import torch
import triton

from torchgd.backends.cuda import kernel as kernels
from torchgd.backends.cuda.source import lower
from torchgd.backends.tiling import TileSizes
from torchgd.compiler.code import REDUCTIONS, select
from torchgd.compiler.columns import GRAD
from torchgd.compiler.stages import Sweep

# Fixed: autotuning would rerun the kernel on live weights.
THREADS = 128
WRITING = TileSizes(
    elements=8 * THREADS, span=0, width=0, sparse=1024
)  # 128 bits of the narrowest dtype
REDUCING = TileSizes(elements=32 * THREADS, span=128, width=THREADS, sparse=1024)
MASKED_PIECE = 4 * THREADS

ARGUMENTS = {
    "rows": torch.int64,
    "tilings": torch.int64,
    "owners": torch.int32,
    "figures": torch.float64,
    "kept": torch.float64,
    "row_count": 0,
}

Constants = dict[str, Any]


def options(target: Any) -> dict[str, Any]:
    # Without fusion the arithmetic rounds as the rule is written. Left alone, ptxas spills
    # registers to raise occupancy.
    common = {"num_warps": THREADS // target.warp_size, "enable_fp_fusion": False}
    return common | {"maxnreg": 255} if target.backend == "cuda" else common


def tile_sizes(sweep: Sweep) -> TileSizes:
    if sweep.effects[0].op not in REDUCTIONS:
        return WRITING
    # A thread holds all that it loads at once, so a reduction of many arrays takes smaller tiles.
    arrays = len(select(sweep.kernel_code.sweep, "load", "gather"))
    return REDUCING if arrays <= 1 or sweep.along else REDUCING._replace(elements=WRITING.elements)


def kept_width(sweep: Sweep) -> int:
    return len(select(sweep.kernel_code.prepare, "keep"))


def kernels_for(
    sweep: Sweep, row_width: int, moving: tuple[int, ...] | None = None
) -> dict[Any, Constants]:
    """The kernels in the order of their launches. `moving` is None for dense gradients."""
    prepare, code = sweep.kernel_code
    widths = {"ROW_WIDTH": row_width, "KEPT_WIDTH": kept_width(sweep)}
    found = {}
    if prepare:
        found[kernels.prepare] = widths | {"CODE": lower(prepare, "tensors"), "BLOCK": THREADS}
    if moving is not None:
        found[kernels.sweep_named_rows] = widths | {
            "CODE": lower(code, "named", (GRAD, *moving)),
            "PARTIALS": tuple(reduction.detail[1] for reduction in select(code, "sum")),
            "SKIPS": sweep.skip is not None,
            "BLOCK": MASKED_PIECE,
        }
        return found
    if sweep.along:
        [reduction] = select(code, *REDUCTIONS)
        how = {"PARTIALS": reduction.detail[1], "IS_AMAX": reduction.op == "amax"}
        found[kernels.sweep_along_axis] = widths | how | {"TERMS": lower(code, "terms")}
        return found
    touched, block = {i.detail for i in select(code, "load", "store")}, tile_sizes(sweep).elements
    found[kernels.sweep] = widths | {
        "WHOLE": lower(code, "whole"),
        "MASKED": lower(code, "masked"),
        "COLUMNS": tuple(column in touched for column in range(row_width)),
        "SKIPS": sweep.skip is not None,
        "BLOCK": block,
        "PIECE": block if select(code, *REDUCTIONS) else MASKED_PIECE,
    }
    return found


def is_interpreted() -> bool:
    return not isinstance(kernels.sweep, triton.JITFunction)


def place() -> tuple[int, int]:
    """The current device and stream."""
    if is_interpreted():
        return 0, 0
    device = triton.runtime.driver.active.get_current_device()
    return device, triton.runtime.driver.active.get_current_stream(device)


def bind(kernel: Any, constants: Constants) -> Callable[..., None]:
    """Compile a kernel and load it on the current device.

    The function returned takes the number of blocks, a stream and the other arguments. It skips
    Triton's look-up of the kernel.
    """
    last = [constants[name] for name in kernel.arg_names if name in constants]
    if is_interpreted():
        return lambda blocks, _, *arguments: kernel[blocks,](*arguments, *last)
    examples = [ARGUMENTS[name] for name in kernel.arg_names if name not in constants]
    target = triton.runtime.driver.active.get_current_target()
    compiled = kernel.warmup(*examples, grid=(1,), **constants, **options(target))
    compiled[1, 1, 1]  # loads it
    return lambda blocks, stream, *arguments: compiled[blocks, 1, 1](
        *arguments, *last, stream=stream
    )

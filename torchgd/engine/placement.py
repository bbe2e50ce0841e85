"""Which backend serves a parameter, and why."""

import os
import platform
import shutil
import warnings
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from subprocess import CalledProcessError
from typing import Any

import torch
from torch import Tensor

from torchgd.engine.memory import is_plain

KERNELS = {"cpu": "numba", "cuda": "triton"}


def obstacle(group: Mapping[str, Any], tensors: list[Tensor], sparse: bool) -> str | None:
    """Why no kernel can take this parameter (first) and its state, or None."""
    param = tensors[0]
    if group.get("fused") is False:
        return "fused=False"
    if group.get("differentiable"):
        return "differentiable=True"
    if sparse:
        return "sparse gradient"
    if param.device.type not in KERNELS:
        return f"no kernel for {param.device.type} tensors"
    if exotic := [tensor for tensor in tensors if not is_plain(tensor)]:
        return f"not a plain dense tensor ({type(exotic[0]).__name__})"
    if param.is_cuda:
        return triton_obstacle(param.device)
    if param.dtype.to_real() == torch.float16 and not _converts_fp16():
        return "this processor has no float16 conversions"
    return None


@cache
def triton_obstacle(device: torch.device) -> str | None:
    if reason := _why_triton_cannot_run(device):
        warnings.warn(f"torchgd uses plain torch operations on {device}: {reason}", stacklevel=1)
    return reason


def _why_triton_cannot_run(device: torch.device) -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton's launcher needs a C compiler (gcc, clang or $CC)"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (7, 0):
        return "the kernels need an NVIDIA GPU of compute capability 7.0 or higher"
    try:
        import_module("triton").runtime.driver.active.get_current_target()
    except CalledProcessError:
        return "Triton cannot build its launcher; are Python's headers (python3-dev) installed?"
    return None


@cache
def _converts_fp16() -> bool:
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return not is_x86 or torch.backends.cpu.get_cpu_capability().startswith("AVX")

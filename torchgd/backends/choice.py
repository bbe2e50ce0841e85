"""Which backend serves a parameter, and why."""

import warnings
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchgd import backends
from torchgd.backends.memory import is_plain


def choose(group: Mapping[str, Any], tensors: list[Tensor], sparse: bool) -> tuple[str, str | None]:
    """The backend for a parameter (first) and its state and, if it is eager, the reason."""
    obstacle = _obstacle(group, tensors, sparse)
    return ("eager", obstacle) if obstacle else (backends.PREFERRED[tensors[0].device.type], None)


def _obstacle(group: Mapping[str, Any], tensors: list[Tensor], sparse: bool) -> str | None:
    param = tensors[0]
    if group.get("fused") is False:
        return "fused=False"
    if group.get("differentiable"):
        return "differentiable=True"
    if (name := backends.PREFERRED.get(param.device.type)) is None:
        return f"no kernel for {param.device.type} tensors"
    if name == "eager":
        return "use_backend('eager')"
    if exotic := [tensor for tensor in tensors if not is_plain(tensor)]:
        return f"not a plain dense tensor ({type(exotic[0]).__name__})"
    if sparse and not all(tensor.is_contiguous() for tensor in tensors):
        return "sparse gradient of a tensor that is not contiguous"
    return failure_of(name, param.device) or backends.load(name).obstacle(param.dtype.to_real())


@cache
def failure_of(name: str, device: torch.device) -> str | None:
    """Try a backend once on a device. Drivers, compilers and caches can each fail in many ways."""
    try:
        backends.load(name).try_on(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = f"{name} fails with {type(error).__name__}: {' '.join(str(error).split())[:400]}"
        warnings.warn(f"torchgd uses plain torch operations on {device}: {cause}", stacklevel=1)
        return cause
    return None

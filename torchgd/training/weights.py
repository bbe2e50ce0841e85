"""What ``fit`` does to keep a model's parameters and buffers sound."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer


def not_finite(model: nn.Module) -> list[str]:
    """The names of the parameters and buffers that hold NaN or inf."""
    named = chain(model.named_parameters(), model.named_buffers())
    return [name for name, tensor in named if _is_dense(tensor) and not tensor.isfinite().all()]


@contextmanager
def undoing_skipped(model: nn.Module, optimizer: Optimizer) -> Iterator[None]:
    """Put the buffers back if the step is skipped: the optimizer guards only the parameters."""
    saved = [
        (module, name, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if _is_dense(buffer)
    ]
    yield
    skipped = getattr(optimizer, "step_skipped", None) if saved else None
    if not isinstance(skipped, Tensor) or (skipped.is_cpu and not skipped):
        return
    for module, name, before in saved:
        buffer = getattr(module, name)
        if buffer is None or buffer.shape != before.shape:  # a cache that the model has rebuilt
            continue
        # Choosing on the device spares a GPU the wait for the verdict.
        chosen = torch.where(skipped.to(buffer.device), before, buffer).detach()
        if buffer.is_contiguous():
            buffer.detach().copy_(chosen)
        else:  # an expanded tensor cannot be written to
            setattr(module, name, chosen)


def _is_dense(tensor: Tensor) -> bool:
    return not is_lazy(tensor) and tensor.layout == torch.strided and not tensor.is_quantized

"""torch's weight averaging, with the arithmetic on the kernels."""

from functools import cached_property

import torch
from torch import nn
from torch.optim.swa_utils import *  # noqa: F403
from torch.optim.swa_utils import __all__ as __all__

from torchgd import compat
from torchgd.averaging.functions import MultiAverage, SingleAverage


def get_ema_multi_avg_fn(decay: float = 0.999) -> MultiAverage:  # type: ignore[no-redef]
    """`fn(averages, tensors, count)` moves each average by `1 - decay` of the way, in place."""
    return MultiAverage(decay)


def get_swa_multi_avg_fn() -> MultiAverage:  # type: ignore[no-redef]
    """`fn(averages, tensors, count)` adds a model to the mean of `count` others, in place."""
    return MultiAverage(None)


def get_ema_avg_fn(decay: float = 0.999) -> SingleAverage:  # type: ignore[no-redef]
    """`fn(average, tensor, count)` returns the average, moved by `1 - decay` of the way."""
    return SingleAverage(decay)


def get_swa_avg_fn() -> SingleAverage:  # type: ignore[no-redef]
    """`fn(average, tensor, count)` returns the mean of `count` models and one more."""
    return SingleAverage(None)


class AveragedModel(torch.optim.swa_utils.AveragedModel):  # type: ignore[no-redef]
    """torch's class. By default, and with this module's functions, an update is one pass."""

    def update_parameters(self, model: nn.Module) -> None:
        """Add the model to the average. The first update copies it."""
        function = self.multi_avg_fn or self.avg_fn or self._equal_weights
        move = function.multi if isinstance(function, SingleAverage) else function
        counter = self.n_averaged
        if not isinstance(move, MultiAverage) or not (count := counter.item()):
            super().update_parameters(model)
            return
        averages, own_buffers = compat.tensors_of(self.module)
        sources, buffers = compat.tensors_of(model)
        if self.use_buffers:
            averages, sources = averages + own_buffers, sources + buffers
        # As in torch, what only one of the models has at its end is left out.
        pairs = zip(averages, sources, strict=False)
        sources = [s if s.device == a.device else s.detach().to(a.device) for a, s in pairs]
        move(averages[: len(sources)], sources, count)
        if not self.use_buffers and (own_buffers or buffers):
            with torch.no_grad():
                for own, buffer in zip(own_buffers, buffers, strict=True):
                    own.copy_(buffer)
        counter.fill_(count + 1)

    @cached_property
    def _equal_weights(self) -> MultiAverage:
        return MultiAverage(None)

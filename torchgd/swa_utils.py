"""torch's weight averaging, with the arithmetic on the kernels."""

from functools import cached_property

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import *  # noqa: F403
from torch.optim.swa_utils import __all__ as __all__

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
        if not isinstance(move, MultiAverage) or not (count := int(self.n_averaged)):
            super().update_parameters(model)
            return
        averages, sources = self._averaged_in(self.module), self._averaged_in(model)
        # As in torch, what only one of the models has at its end is left out.
        pairs = list(zip(averages, sources, strict=False))
        sources = [s if s.device == a.device else s.detach().to(a.device) for a, s in pairs]
        move(averages[: len(pairs)], sources, count)
        if not self.use_buffers:
            for own, buffer in zip(self.module.buffers(), model.buffers(), strict=True):
                own.detach().copy_(buffer.detach())
        self.n_averaged += 1

    @cached_property
    def _equal_weights(self) -> MultiAverage:
        return MultiAverage(None)

    def _averaged_in(self, model: nn.Module) -> list[Tensor]:
        return [*model.parameters(), *(model.buffers() if self.use_buffers else ())]

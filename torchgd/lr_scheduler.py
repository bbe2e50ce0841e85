"""The 1/√t decay, beside every scheduler of ``torch.optim.lr_scheduler``."""

import math
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import (
    ChainedScheduler,
    ConstantLR,
    CosineAnnealingLR,
    CosineAnnealingWarmRestarts,
    CyclicLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    LRScheduler,
    MultiplicativeLR,
    MultiStepLR,
    OneCycleLR,
    PolynomialLR,
    ReduceLROnPlateau,
    SequentialLR,
    StepLR,
)

from torchgd import compat

_LRScheduler = compat.OLD_SCHEDULER_BASE  # still widely subclassed

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "InverseSqrtLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]


class InverseSqrtLR(LRScheduler):
    """Decay each group's learning rate to η₀ / √(k + 1) after k steps.

    Like torch's ``ExponentialLR``, each step scales the current rate, so it composes with other
    schedulers through ``ChainedScheduler`` and ``SequentialLR``.

    Args:
        optimizer: the optimizer whose learning rates decay.
        last_epoch: the index of the last step taken, when resuming.
    """

    _groups: list[dict[str, Any]] | None = None

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        super().__init__(optimizer, last_epoch)
        self._groups = optimizer.param_groups  # Loading the optimizer replaces this list.

    def state_dict(self) -> dict[str, Any]:
        """The step and the rates."""
        return {key: value for key, value in super().state_dict().items() if key != "_groups"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume, and set the saved rates unless the optimizer has got its own from elsewhere."""
        groups, has_stepped = self.optimizer.param_groups, self.last_epoch > 0
        own_rates = self.get_last_lr() if has_stepped else self.base_lrs
        super().load_state_dict(state_dict)
        if groups is not self._groups or self.last_epoch < (0 if has_stepped else 1):
            return
        for group, own, saved in zip(groups, own_rates, self.get_last_lr(), strict=False):
            if group["lr"] != own:
                continue
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(saved)
            else:
                group["lr"] = float(saved)

    def get_lr(self) -> list[float | Tensor]:
        """Return each group's rate for the step that the scheduler has just reached."""
        k = self.last_epoch
        factor = math.sqrt(k / (k + 1)) if k > 0 and not compat.is_being_constructed(self) else 1.0
        return [group["lr"] * factor for group in self.optimizer.param_groups]

    def _get_closed_form_lr(self) -> list[float | Tensor]:
        return [lr / math.sqrt(self.last_epoch + 1) for lr in self.base_lrs]

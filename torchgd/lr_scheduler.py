"""The 1/√t decay, beside every scheduler of ``torch.optim.lr_scheduler``."""

import math

from torch import Tensor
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

    def get_lr(self) -> list[float | Tensor]:
        """Return each group's rate for the step that the scheduler has just reached."""
        k = self.last_epoch
        factor = math.sqrt(k / (k + 1)) if k > 0 and not compat.is_being_constructed(self) else 1.0
        return [group["lr"] * factor for group in self.optimizer.param_groups]

    def _get_closed_form_lr(self) -> list[float | Tensor]:
        return [lr / math.sqrt(self.last_epoch + 1) for lr in self.base_lrs]

from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.language import Group, State, Value
from torchgd.ops import where
from torchgd.optimizer import FusedOptimizer
from torchgd.options import Options, check_non_negative


class NormalizedGD(FusedOptimizer):
    """Gradient descent whose every step has length η, with one norm over all parameters.

        θ ← θ − η g / ‖g‖₂

    A zero gradient is a zero step.
    """

    counts_steps = False

    @staticmethod
    def rule(p: Value, g: Value, state: State, group: Group) -> Value:
        return where(state.grad_norm == 0, p, p - group.lr * (g / state.grad_norm))

    def __init__(self, params: ParamsT, lr: float | Tensor, **options: Unpack[Options]) -> None:
        check_non_negative(lr=lr)
        super().__init__(params, {"lr": lr}, **options)

from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.language import Group, State, Value
from torchgd.optimizer import FusedOptimizer
from torchgd.optimizers.terms import decay_weights
from torchgd.options import Options, check_non_negative


class Momentum(FusedOptimizer):
    """The textbook's heavy ball, which keeps η inside the velocity (Polyak, 1964).

        v ← γ v + η g
        θ ← θ − v

    It equals `SGD(momentum=γ)` while η is constant.
    """

    counts_steps = False
    flushes_state = True

    @staticmethod
    def rule(p: Value, g: Value, state: State, group: Group) -> Value:
        p, g = decay_weights(p, g, group)
        v = state.velocity = group.momentum * state.velocity + group.lr * g
        return p - v

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        momentum: float = 0.9,
        weight_decay: float = 0,
        **options: Unpack[Options],
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        check_non_negative(**defaults)
        super().__init__(params, defaults, **options)

from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.language import Group, State, Value
from torchgd.ops import norm, where
from torchgd.optimizer import FusedOptimizer
from torchgd.optimizers.terms import adapts_to_layer, decay_weights
from torchgd.options import Options, check_non_negative


class LARS(FusedOptimizer):
    """Momentum, with a rate in proportion to each tensor's norm (You, Gitman and Ginsburg, 2017).

        τ = trust_coefficient ‖θ‖ / (‖g‖ + λ ‖θ‖)
        b ← γ b + τ (g + λ θ)
        θ ← θ − η b

    τ is 1 where either norm is 0 and, with `always_adapt=False`, in groups without decay.
    """

    counts_steps = False
    flushes_state = True

    @staticmethod
    def rule(p: Value, g: Value, state: State, group: Group) -> Value:
        p, update = decay_weights(p, g, group)
        if adapts_to_layer(group):
            size, slope = norm(p), norm(g)
            trust = group.trust_coefficient * size / (slope + group.weight_decay * size)
            update = where((size > 0) & (slope > 0), trust, 1) * update
        if group.momentum != 0:
            update = state.momentum_buffer = group.momentum * state.momentum_buffer + update
        return p - group.lr * update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 0,
        trust_coefficient: float = 1e-3,
        *,
        always_adapt: bool = True,
        **options: Unpack[Options],
    ) -> None:
        numbers = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        numbers["trust_coefficient"] = trust_coefficient
        check_non_negative(**numbers)
        super().__init__(params, numbers | {"always_adapt": always_adapt}, **options)

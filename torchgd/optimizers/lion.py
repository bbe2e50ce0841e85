from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.language import Group, State, Value
from torchgd.ops import lerp, sign
from torchgd.optimizer import FusedOptimizer
from torchgd.options import Options, check_betas, check_non_negative


class Lion(FusedOptimizer):
    """Steps by the sign of a momentum, so every element moves as far (Chen et al., 2023).

    θ ← θ − η (sign(β₁ m + (1 − β₁) g) + λ θ)
    m ← β₂ m + (1 − β₂) g
    """

    @staticmethod
    def rule(p: Value, g: Value, state: State, group: Group) -> Value:
        beta1, beta2 = group.betas
        direction = sign(lerp(state.exp_avg, g, 1 - beta1))
        state.exp_avg = lerp(state.exp_avg, g, 1 - beta2)
        return (1 - group.lr * group.weight_decay) * p - group.lr * direction

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        **options: Unpack[Options],
    ) -> None:
        check_non_negative(lr=lr, weight_decay=weight_decay)
        check_betas(betas)
        super().__init__(
            params, {"lr": lr, "betas": betas, "weight_decay": weight_decay}, **options
        )

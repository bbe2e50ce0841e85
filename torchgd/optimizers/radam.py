from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.language import Group, State, Value
from torchgd.ops import lerp, sqrt, where
from torchgd.optimizer import FusedOptimizer
from torchgd.optimizers.terms import decay_or_shrink_weights, mean_square
from torchgd.options import Extras, defaults_like


class RAdam(FusedOptimizer, torch.optim.RAdam):
    """Adam that trusts v only once its variance is bounded (Liu et al., 2020).

        ρ∞ = 2 / (1 − β₂) − 1        ρ = ρ∞ − 2 t β₂ᵗ / (1 − β₂ᵗ)
        r = √((ρ − 4)(ρ − 2) ρ∞ / ((ρ∞ − 4)(ρ∞ − 2) ρ))
        θ ← θ − η m̂ r √(1 − β₂ᵗ) / (√v + ε) if ρ > 5, else θ − η m̂        m̂ and v as in Adam

    The arguments are those of `torch.optim.RAdam`.
    """

    flushes_state = True

    @staticmethod
    def rule(p: Value, g: Value, state: State, group: Group) -> Value:
        (beta1, beta2), t = group.betas, state.step
        p, g = decay_or_shrink_weights(p, g, group)
        m = state.exp_avg = lerp(state.exp_avg, g, 1 - beta1)
        v = state.exp_avg_sq = mean_square(state.exp_avg_sq, g, beta2)
        rho_inf = 2 / (1 - beta2) - 1
        rho = rho_inf - 2 * t * beta2**t / (1 - beta2**t)
        r = sqrt((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho))
        adapted = r * sqrt(1 - beta2**t) * m / (sqrt(v) + group.eps)
        return p - group.lr / (1 - beta1**t) * where(rho > 5, adapted, m)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(params, defaults_like(torch.optim.RAdam, locals()), **extras)

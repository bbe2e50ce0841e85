from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.language import Group, State, Value
from torchgd.ops import lerp, maximum
from torchgd.optimizer import FusedOptimizer
from torchgd.optimizers.terms import decay_or_shrink_weights, mean_square, root_plus_eps
from torchgd.options import Extras, defaults_like


class Adam(FusedOptimizer, torch.optim.Adam):
    """Momentum, scaled by the recent root mean square gradient (Kingma and Ba, 2015).

        m ← β₁ m + (1 − β₁) g        m̂ = m / (1 − β₁ᵗ)
        v ← β₂ v + (1 − β₂) g²       v̂ = v / (1 − β₂ᵗ)
        θ ← θ − η m̂ / (√v̂ + ε)

    `amsgrad` uses the largest v so far. The arguments are those of `torch.optim.Adam`.
    `eps_inside_sqrt` gives √(v̂ + ε).
    """

    _sparse_advice = ", please consider SparseAdam instead"
    flushes_state = True

    @staticmethod
    def rule(p: Value, g: Value, state: State, group: Group) -> Value:
        (beta1, beta2), t = group.betas, state.step
        p, g = decay_or_shrink_weights(p, g, group)
        m = state.exp_avg = lerp(state.exp_avg, g, 1 - beta1)
        v = state.exp_avg_sq = mean_square(state.exp_avg_sq, g, beta2)
        if group.amsgrad:
            v = state.max_exp_avg_sq = maximum(state.max_exp_avg_sq, v)
        return p - group.lr / (1 - beta1**t) * m / root_plus_eps(v, group, correction=1 - beta2**t)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        eps_inside_sqrt: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(params, defaults_like(torch.optim.Adam, locals()), **extras)


class AdamW(Adam, torch.optim.AdamW):
    """Adam that decays the weights directly, θ ← (1 − η λ) θ (Loshchilov and Hutter, 2019).

    The arguments are those of `torch.optim.AdamW`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        eps_inside_sqrt: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        FusedOptimizer.__init__(self, params, defaults_like(torch.optim.AdamW, locals()), **extras)

from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.language import Group, State, Value
from torchgd.ops import lerp, sqrt
from torchgd.optimizer import FusedOptimizer
from torchgd.optimizers.terms import decay_or_shrink_weights, mean_square
from torchgd.options import Extras, defaults_like


class NAdam(FusedOptimizer, torch.optim.NAdam):
    """Adam with Nesterov's look-ahead and a warming momentum (Dozat, 2016).

        μₜ = β₁ (1 − ½ · 0.96^(t ψ))                    ψ is `momentum_decay`
        m̂ = μₜ₊₁ m / (1 − μ₁⋯μₜ₊₁) + (1 − μₜ) g / (1 − μ₁⋯μₜ)
        θ ← θ − η m̂ / (√v̂ + ε)                          m and v̂ as in Adam

    The arguments are those of `torch.optim.NAdam`.
    """

    flushes_state = True

    @staticmethod
    def rule(p: Value, g: Value, state: State, group: Group) -> Value:
        state.scalar("mu_product", start=1, like_step=True)
        (beta1, beta2), t = group.betas, state.step
        mu, mu_next = (beta1 * (1 - 0.5 * 0.96 ** (s * group.momentum_decay)) for s in (t, t + 1))
        state.mu_product = state.mu_product * state.rounded("mu_product", mu)
        product = state.mu_product
        p, g = decay_or_shrink_weights(p, g, group)
        m = state.exp_avg = lerp(state.exp_avg, g, 1 - beta1)
        v = state.exp_avg_sq = mean_square(state.exp_avg_sq, g, beta2)
        m_hat = mu_next / (1 - product * mu_next) * m + (1 - mu) / (1 - product) * g
        return p - group.lr * m_hat / (sqrt(v / (1 - beta2**t)) + group.eps)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(params, defaults_like(torch.optim.NAdam, locals()), **extras)

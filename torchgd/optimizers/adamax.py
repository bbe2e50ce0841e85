from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.language import Group, State, Value
from torchgd.ops import lerp, maximum
from torchgd.optimizer import FusedOptimizer
from torchgd.optimizers.terms import decay_weights
from torchgd.options import Extras, defaults_like


class Adamax(FusedOptimizer, torch.optim.Adamax):
    """Adam with a decaying maximum in place of the root mean square (Kingma and Ba, 2015).

        m ← β₁ m + (1 − β₁) g        m̂ = m / (1 − β₁ᵗ)
        u ← max(β₂ u, |g| + ε)
        θ ← θ − η m̂ / u

    The arguments are those of `torch.optim.Adamax`.
    """

    flushes_state = True

    @staticmethod
    def rule(p: Value, g: Value, state: State, group: Group) -> Value:
        (beta1, beta2), t = group.betas, state.step
        p, g = decay_weights(p, g, group)
        m = state.exp_avg = lerp(state.exp_avg, g, 1 - beta1)
        u = state.exp_inf = maximum(beta2 * state.exp_inf, abs(g) + group.eps)
        return p - group.lr / (1 - beta1**t) * m / u

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(params, defaults_like(torch.optim.Adamax, locals()), **extras)

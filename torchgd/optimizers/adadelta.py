from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.language import Group, State, Value
from torchgd.ops import sqrt
from torchgd.optimizer import FusedOptimizer
from torchgd.optimizers.terms import decay_weights, mean_square
from torchgd.options import Extras, defaults_like


class Adadelta(FusedOptimizer, torch.optim.Adadelta):
    """Scales each step by the ratio of recent steps to recent gradients (Zeiler, 2012).

        E ← ρ E + (1 − ρ) g²
        Δ = √(D + ε) / √(E + ε) · g
        D ← ρ D + (1 − ρ) Δ²
        θ ← θ − η Δ                  the paper has no η: leave it at 1

    The arguments are those of `torch.optim.Adadelta`.
    """

    flushes_state = True

    @staticmethod
    def rule(p: Value, g: Value, state: State, group: Group) -> Value:
        p, g = decay_weights(p, g, group)
        state.square_avg = mean_square(state.square_avg, g, group.rho)
        delta = sqrt(state.acc_delta + group.eps) / sqrt(state.square_avg + group.eps) * g
        state.acc_delta = mean_square(state.acc_delta, delta, group.rho)
        return p - group.lr * delta

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(params, defaults_like(torch.optim.Adadelta, locals()), **extras)

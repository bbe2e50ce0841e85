from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.language import Group, State, Value
from torchgd.ops import lerp
from torchgd.optimizer import FusedOptimizer
from torchgd.optimizers.terms import decay_weights, mean_square, root_plus_eps
from torchgd.options import Extras, defaults_like


class RMSprop(FusedOptimizer, torch.optim.RMSprop):
    """Scales each element's step by its recent root mean square gradient (Hinton, 2012).

        E ← α E + (1 − α) g²
        θ ← θ − η g / (√E + ε)

    `centered` subtracts the squared running mean of g from E, and `momentum` accumulates the
    scaled gradient. The arguments are those of `torch.optim.RMSprop`. `eps_inside_sqrt` gives
    √(E + ε).
    """

    flushes_state = True

    @staticmethod
    def rule(p: Value, g: Value, state: State, group: Group) -> Value:
        # The difference of two 16-bit averages could come out below zero.
        state.buffer("square_avg", wide=bool(group.centered))
        p, g = decay_weights(p, g, group)
        variance = state.square_avg = mean_square(state.square_avg, g, group.alpha)
        if group.centered:
            state.buffer("grad_avg", wide=True)
            mean = state.grad_avg = lerp(state.grad_avg, g, 1 - group.alpha)
            variance = variance - mean * mean
        if group.momentum > 0:
            b = group.momentum * state.momentum_buffer + g / root_plus_eps(variance, group)
            state.momentum_buffer = b
            return p - group.lr * b
        return p - group.lr * g / root_plus_eps(variance, group)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        fused: bool | None = None,
        eps_inside_sqrt: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(params, defaults_like(torch.optim.RMSprop, locals()), **extras)

from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.language import Group, State, Value
from torchgd.ops import where
from torchgd.optimizer import FusedOptimizer
from torchgd.optimizers.terms import decay_weights
from torchgd.options import Extras, defaults_like


class SGD(FusedOptimizer, torch.optim.SGD):
    """Gradient descent, with torch's form of momentum, which keeps η outside the velocity.

        b ← μ b + (1 − τ) g          b starts at g; τ is the dampening
        θ ← θ − η b                  or, with `nesterov`, θ − η (g + μ b)

    Without momentum, θ ← θ − η g. The arguments are those of `torch.optim.SGD`.
    """

    counts_steps = False
    takes_sparse = True
    flushes_state = True

    @staticmethod
    def rule(p: Value, g: Value, state: State, group: Group) -> Value:
        p, g = decay_weights(p, g, group)
        if group.momentum != 0:
            state.buffer("momentum_buffer", follows_gradient=True)
            share = where(state.is_new, 1, 1 - group.dampening)
            b = state.momentum_buffer = group.momentum * state.momentum_buffer + share * g
            g = g + group.momentum * b if group.nesterov else b
        return p - group.lr * g

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(params, defaults_like(torch.optim.SGD, locals()), **extras)

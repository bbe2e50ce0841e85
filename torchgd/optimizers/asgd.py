from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.language import Group, State, Value
from torchgd.ops import maximum, where
from torchgd.optimizer import FusedOptimizer
from torchgd.optimizers.terms import decay_weights
from torchgd.options import Extras, defaults_like


class ASGD(FusedOptimizer, torch.optim.ASGD):
    """Gradient descent that also keeps the average `ax` of its path (Polyak and Juditsky, 1992).

        θ ← (1 − λ η) θ − η g
        a ← a + μ (θ − a)
        η ← lr / (1 + λ · lr · t)^α        μ ← 1 / max(1, t − t₀)

    The arguments are those of `torch.optim.ASGD`.
    """

    @staticmethod
    def rule(p: Value, g: Value, state: State, group: Group) -> Value:
        state.scalar("eta", start=group.lr, like_step=True)
        state.scalar("mu", start=1, like_step=True)
        p, g = decay_weights(p, g, group)
        p = (1 - group.lambd * state.eta) * p - state.eta * g
        state.ax = where(state.mu == 1, p, state.ax + state.mu * (p - state.ax))
        state.eta = group.lr / (1 + group.lambd * group.lr * state.step) ** group.alpha
        state.mu = 1 / maximum(1, state.step - group.t0)
        return p

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        *,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(params, defaults_like(torch.optim.ASGD, locals()), **extras)

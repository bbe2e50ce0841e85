from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.language import Group, State, Value
from torchgd.optimizer import FusedOptimizer
from torchgd.optimizers.terms import decay_weights, root_plus_eps
from torchgd.options import Extras, defaults_like


class Adagrad(FusedOptimizer, torch.optim.Adagrad):
    """Scales each element's step by the root of all its squared gradients (Duchi et al., 2011).

        G ← G + g²
        θ ← θ − η g / (√G + ε)       η is lr / (1 + (t − 1) · lr_decay)

    The arguments are those of `torch.optim.Adagrad`. `eps_inside_sqrt` gives √(G + ε).
    """

    takes_sparse = True

    @staticmethod
    def rule(p: Value, g: Value, state: State, group: Group) -> Value:
        state.buffer("sum", start="initial_accumulator_value")
        p, g = decay_weights(p, g, group)
        state.sum = state.sum + g * g
        lr = group.lr / (1 + (state.step - 1) * group.lr_decay)
        return p - lr * g / root_plus_eps(state.sum, group)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        eps_inside_sqrt: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(params, defaults_like(torch.optim.Adagrad, locals()), **extras)
        # torch's Adagrad has its state from the start, so that `share_memory` can share it.
        self._create_state()

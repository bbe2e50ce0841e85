from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.language import Group, State, Value
from torchgd.ops import clamp, sign, where
from torchgd.optimizer import FusedOptimizer
from torchgd.options import Extras, defaults_like


class Rprop(FusedOptimizer, torch.optim.Rprop):
    """Steps by the gradient's sign, with a size for each element (Riedmiller and Braun, 1993).

        Δ ← η₊ Δ if g has kept its sign, η₋ Δ if it has turned, within `step_sizes`
        θ ← θ − Δ sign(g)            where g has turned, it counts as 0

    The arguments are those of `torch.optim.Rprop`.
    """

    @staticmethod
    def rule(p: Value, g: Value, state: State, group: Group) -> Value:
        state.buffer("step_size", start=group.lr)
        (shrink, grow), trend = group.etas, g * state.prev
        factor = where(trend > 0, grow, where(trend < 0, shrink, 1))
        state.step_size = clamp(factor * state.step_size, *group.step_sizes)
        g = state.prev = where(trend < 0, 0, g)
        return p - state.step_size * sign(g)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(params, defaults_like(torch.optim.Rprop, locals()), **extras)

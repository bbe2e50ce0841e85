from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.language import Group, Operand, State, Value
from torchgd.language.values import lift
from torchgd.ops import lerp, maximum, mean, minimum, norm, sqrt, where
from torchgd.optimizer import FusedOptimizer
from torchgd.options import Extras, defaults_like


class Adafactor(FusedOptimizer, torch.optim.Adafactor):
    """Keeps a matrix's mean square gradient as a row and a column (Shazeer and Stern, 2018).

        β = 1 − t^beta2_decay
        R ← β R + (1 − β) (the mean of g² in each row), and C likewise for each column
        U = g / max(√(R C / max(mean R, ε₁)), ε₁)
        θ ← (1 − η λ) θ − min(η, 1 / √t) max(RMS θ, ε₂) U / max(RMS U / d, 1)

    A vector keeps its whole mean square. The arguments are those of `torch.optim.Adafactor`.
    """

    @staticmethod
    def rule(p: Value, g: Value, state: State, group: Group) -> Value:
        (eps1, eps2), t = group.eps, state.step
        eps1 = torch.finfo(p.dtype).eps if eps1 is None else eps1
        weight = t**group.beta2_decay
        if p.ndim < 2:
            v = state.variance = lerp(state.variance, g * g, weight)
            update = g / maximum(sqrt(v), eps1)
        else:
            r = state.row_var = lerp(state.buffer("row_var", dim=-1), mean(g * g, dim=-1), weight)
            c = state.col_var = lerp(state.buffer("col_var", dim=-2), mean(g * g, dim=-2), weight)
            # Factored, so that an element needs neither a root nor a division.
            by_row, by_column = sqrt(maximum(mean(r, dim=-2), eps1) / r), 1 / sqrt(c)
            update = g * minimum(by_row * by_column, 1 / lift(eps1))
        rate = minimum(group.lr, 1 / sqrt(t)) * _at_least(eps2, _rms(p))
        excess = _at_least(1, _rms(update) / group.d)
        return (1 - group.lr * group.weight_decay) * p - rate / excess * update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(params, defaults_like(torch.optim.Adafactor, locals()), **extras)

    def _fused_step(self) -> None:
        try:
            super()._fused_step()
        except TypeError as error:  # the engine's, which names the parameter; this is torch's
            params = (p for group in self.param_groups for p in group["params"])
            if any(p.is_complex() and p.grad is not None for p in params):
                raise RuntimeError(
                    f"Adafactor does not support complex parameters: {error}"
                ) from None
            raise


def _rms(x: Value) -> Value:
    return norm(x) / sqrt(x.numel())


def _at_least(floor: Operand, x: Value) -> Value:
    """The floor for NaN too, as in torch, so that one NaN does not spread to a whole tensor."""
    return where(x > floor, x, floor)

from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.language import Group, State, Value
from torchgd.ops import lerp, sqrt
from torchgd.optimizer import FusedOptimizer
from torchgd.optimizers.terms import mean_square
from torchgd.options import Extras, defaults_like


class SparseAdam(FusedOptimizer, torch.optim.SparseAdam):
    """Adam on only the rows that a sparse gradient names. The others' averages do not decay.

        m ← β₁ m + (1 − β₁) g        v ← β₂ v + (1 − β₂) g²
        θ ← θ − η √(1 − β₂ᵗ) / (1 − β₁ᵗ) · m / (√v + ε)

    The arguments are those of `torch.optim.SparseAdam`.
    """

    flushes_state = True

    @staticmethod
    def rule(p: Value, g: Value, state: State, group: Group) -> Value:
        (beta1, beta2), t = group.betas, state.step
        m = state.exp_avg = lerp(state.exp_avg, g, 1 - beta1)
        v = state.exp_avg_sq = mean_square(state.exp_avg_sq, g, beta2)
        return p - group.lr * sqrt(1 - beta2**t) / (1 - beta1**t) * m / (sqrt(v) + group.eps)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        fused: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(params, defaults_like(torch.optim.SparseAdam, locals()), **extras)
        # For torch's refusal of sparse and complex parameters.
        torch.optim.SparseAdam([{"params": group["params"]} for group in self.param_groups])

    def state_dict(self) -> dict[str, Any]:
        """The state and options. As in torch's class, `step` is an int."""
        saved = super().state_dict()
        for key, state in saved["state"].items():
            if "step" in state:
                saved["state"][key] = state | {"step": int(state["step"])}
        return saved

    @classmethod
    def _refusal(cls, group: Mapping[str, Any], is_sparse: bool) -> str | None:
        dense = "SparseAdam does not support dense gradients, please consider Adam instead"
        return None if is_sparse else dense

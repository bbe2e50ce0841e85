from collections.abc import Callable, Sequence
from math import prod
from numbers import Integral
from typing import Any, Literal, Unpack, cast, get_args

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from torchgd import compat
from torchgd.language import Group, State, Value
from torchgd.ops import lerp, matrix, maximum, sqrt
from torchgd.optimizer import FusedOptimizer
from torchgd.optimizers.newton_schulz import Coefficients, orthogonalise
from torchgd.options import Options, defaults_like
from torchgd.runtime.slot import parameters

Kind = Literal["matrix", "filter", "experts"]
Scale = Callable[[Value, Value], Value]

SCALES: dict[str, Scale] = {
    "original": lambda rows, columns: sqrt(maximum(rows / columns, 1)),
    "match_rms_adamw": lambda rows, columns: 0.2 * sqrt(maximum(rows, columns)),
    "spectral_unclamped": lambda rows, columns: sqrt(rows / columns),
}
MOST_STEPS = 99


class Muon(FusedOptimizer, torch.optim.Muon):
    """Momentum with its singular values brought near to 1 (Jordan et al., 2024).

        m ← μ m + (1 − μ) g
        u = μ m + (1 − μ) g  with `nesterov`, or else m
        θ ← (1 − η λ) θ − η s NewtonSchulz(u)

    `adjust_lr_fn` chooses s from the matrix's sides. The arguments are those of `torch.optim.Muon`.
    `kind` says what a group's parameters are: each a "matrix", a "filter" (outputs by everything
    else) or "experts" (a stack of matrices, which are the last two dimensions).
    """

    counts_steps = False
    flushes_state = True

    @staticmethod
    def rule(p: Value, g: Value, state: State, group: Group) -> Value:
        kind, scale = _choices(group)
        m = state.momentum_buffer = lerp(state.momentum_buffer, g, 1 - group.momentum)
        u = lerp(g, m, group.momentum) if group.nesterov else m
        iteration = group.ns_coefficients, group.ns_steps, group.eps
        direction = matrix(_directions, u, kind, *iteration, dtype=torch.bfloat16)
        rate = group.lr * scale(*_sides(p.shape, kind))
        return (1 - group.lr * group.weight_decay) * p - rate * direction

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        kind: Kind = "matrix",
        **extras: Unpack[Options],
    ) -> None:
        defaults = defaults_like(torch.optim.Muon, locals())
        if kind == "matrix":
            del defaults["kind"]
        super().__init__(params, defaults, **extras)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            _check_last(self.param_groups)
        except ValueError:
            self.param_groups.pop()
            raise

    def torch_state_dict(self) -> dict[str, Any]:
        state_dict = super().torch_state_dict()
        for group in state_dict["param_groups"]:
            group.pop("kind", None)
        return state_dict


def _directions(stack: Tensor, kind: Kind, *iteration: Any) -> Tensor:
    if misfit := _misfit(stack.shape[1:], kind):  # the group has been changed by hand
        raise ValueError(f"a parameter {misfit}")
    if not stack.numel():
        return stack
    matrices = stack.reshape(-1, *_sides(stack.shape[1:], kind))
    return orthogonalise(matrices, *iteration).reshape(stack.shape)


def _sides(shape: Sequence[Any], kind: Kind) -> tuple[Any, Any]:
    """The rows and columns of each matrix that such a parameter holds."""
    return (shape[-2], shape[-1]) if kind == "experts" else (shape[0], prod(shape[1:]))


def _check_last(groups: list[dict[str, Any]]) -> None:
    params, steps = groups[-1]["params"], groups[-1]["ns_steps"]
    kind, _ = _choices(groups[-1])
    if not (isinstance(steps, Integral) and 0 <= int(steps) <= MOST_STEPS):
        raise ValueError(f"ns_steps must be a whole number from 0 to {MOST_STEPS}, not {steps!r}")
    if len(coefficients := groups[-1]["ns_coefficients"]) != 3:
        raise ValueError(f"ns_coefficients must hold 3 numbers, not {coefficients!r}")
    for param in (param for param in params if not is_lazy(param)):
        # The engine says what to do about FSDP1's flat parameters.
        if (misfit := _misfit(param.shape, kind)) and not compat.is_flattened_by_fsdp1(params):
            name = next(name for name, _, other in parameters(groups) if other is param)
            raise ValueError(f"{name} {misfit}")


def _choices(group: Group | dict[str, Any]) -> tuple[Kind, Scale]:
    kind, scale = group.get("kind") or "matrix", group.get("adjust_lr_fn") or "original"
    for name, choice, known in [("kind", kind, get_args(Kind)), ("adjust_lr_fn", scale, [*SCALES])]:
        if choice not in known:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, known))}, not {choice!r}")
    return cast(Kind, kind), SCALES[scale]


def _misfit(shape: Sequence[int], kind: str) -> str | None:
    if len(shape) < 2:
        advice = "give it to another optimizer, such as AdamW"
    elif len(shape) > 2 and kind == "matrix":
        advice = 'put it in a group with kind="filter" or kind="experts"'
    else:
        return None
    return f"has shape {tuple(shape)}, but Muon only supports 2D parameters; {advice}"

"""Which backend serves each parameter."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch

from torchgd.optimizer import FusedOptimizer
from torchgd.runtime import survey
from torchgd.runtime.slot import parameters


class Row(NamedTuple):
    name: str
    backend: str
    """One of numba, triton and eager."""
    reason: str


class Explanation(tuple[Row, ...]):
    """A row for each parameter. It prints with the rows that agree folded into one."""

    def __repr__(self) -> str:
        names = defaultdict[tuple[str, str], list[str]](list)
        for row in self:
            names[row.backend, row.reason].append(row.name)
        lines = [("parameters", "backend", "reason")]
        for verdict, (first, *rest) in names.items():
            lines.append((f"{first} and {len(rest)} more" if rest else first, *verdict))
        width = max(len(label) for label, _, _ in lines)
        return "\n".join(f"{label:{width}}  {backend:7}  {why}" for label, backend, why in lines)


def explain(optimizer: torch.optim.Optimizer) -> Explanation:
    """Say which backend last stepped each parameter, or else which will, and why."""
    inner: Any = optimizer
    for wrapped in ("optimizer", "optim"):  # as Lightning, accelerate and ZeRO call it
        while hasattr(inner, wrapped):
            inner = getattr(inner, wrapped)
    if not isinstance(inner, torch.optim.Optimizer):
        raise TypeError(f"explain takes an optimizer, not {type(inner).__name__}")
    found, reason = {}, f"{type(inner).__name__} is not a fused optimizer"
    if isinstance(inner, FusedOptimizer):
        found = survey.backends(inner._stepper, inner.param_groups, inner.state)
        reason = "cannot be stepped as it is"
    return Explanation(
        Row(name, *found.get(i, ("eager", reason)))
        for i, (name, _, _) in enumerate(parameters(inner.param_groups))
    )

"""Which backend serves each parameter."""

import re
from collections import defaultdict
from typing import NamedTuple

import torch

from torchgd.combining.combined import Combined
from torchgd.compiler.tracers import MEMBER
from torchgd.engine_optimizer import EngineOptimizer
from torchgd.frameworks import unwrap
from torchgd.runtime import survey
from torchgd.runtime.slot import parameters


class Row(NamedTuple):
    name: str
    backend: str
    """One of numba, triton and eager."""
    reason: str


class MemberRow(NamedTuple):
    """A row of a `Combined`."""

    name: str
    backend: str
    reason: str
    member: str
    """The class of the member that has the parameter, and its position if two are of one class."""


class Explanation(tuple[Row | MemberRow, ...]):
    """A row for each parameter. It prints with the rows that agree folded into one."""

    def __repr__(self) -> str:
        names = defaultdict[tuple[str, ...], list[str]](list)
        heading: tuple[str, ...] = ("parameters", "backend", "reason")
        for row in self:
            if isinstance(row, MemberRow):  # to show the split, only like layers are folded
                heading = ("parameters", "member", "backend", "reason")
                layer = re.sub(r"(?<=[. ])\d+\b", "", row.name)
                names[layer, row.member, row.backend, row.reason].append(row.name)
            else:
                names["", row.backend, row.reason].append(row.name)
        lines = [heading]
        for (_, *verdict), (first, *rest) in names.items():
            lines.append((f"{first} and {len(rest)} more" if rest else first, *verdict))
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def explain(optimizer: torch.optim.Optimizer) -> Explanation:
    """Say which backend last stepped each parameter, or else which will, and why.

    For a `Combined`, also say which member has the parameter.
    """
    inner = unwrap(optimizer)
    if not isinstance(inner, torch.optim.Optimizer):
        raise TypeError(f"explain takes an optimizer, not {type(inner).__name__}")
    found, reason = {}, f"{type(inner).__name__} is not a fused optimizer"
    if isinstance(inner, Combined):
        inner._hand_out()
    if isinstance(inner, EngineOptimizer):
        found = survey.backends(inner._stepper, inner.param_groups, inner.state)
        reason = "cannot be stepped as it is"
    places = list(parameters(inner.param_groups))
    rows = [Row(name, *found.get(i, ("eager", reason))) for i, (name, _, _) in enumerate(places)]
    if not isinstance(inner, Combined):
        return Explanation(rows)
    classes = [type(member).__name__ for member in inner.members]
    labels = [name if classes.count(name) == 1 else f"{name} {i}" for i, name in enumerate(classes)]
    members = (labels[group[MEMBER]] for _, group, _ in places)
    return Explanation(MemberRow(*row, member) for row, member in zip(rows, members, strict=True))

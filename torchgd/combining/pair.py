"""The usual pair: Muon for a model's hidden matrices, and AdamW for the rest."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, Unpack

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchgd.combining import roles
from torchgd.combining.combined import Combined
from torchgd.optimizer import FusedOptimizer
from torchgd.optimizers.adam import AdamW
from torchgd.optimizers.muon import Muon
from torchgd.options import Options

Choice = str | Tensor | nn.Module
Choices = Choice | Iterable[Choice]


def muon_and_adamw(
    model: nn.Module,
    *,
    muon: Mapping[str, Any] | None = None,
    adamw: Mapping[str, Any] | None = None,
    to_adamw: Choices = (),
    to_muon: Choices = (),
    **options: Unpack[Options],
) -> Combined:
    """Muon for hidden matrices and filters, and AdamW for embeddings, the head, norms and biases.

    `explain` shows the split. A member that would have no parameter is left out.

    Args:
        model: its parameters keep their names. Frozen ones are included, and rest until they thaw.
        muon: the arguments of `Muon`.
        adamw: the arguments of `AdamW`.
        to_adamw: parameters, modules, or the names of either with `*` for any text, for AdamW.
        to_muon: the same, for Muon.
        options: those of `Combined`.

    Example:
        >>> optimizer = muon_and_adamw(model, muon={"lr": 0.02}, max_grad_norm=1.0)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"muon_and_adamw takes the model itself, not {type(model).__name__}")
    for name, arguments in {"muon": muon, "adamw": adamw}.items():
        if not isinstance(arguments, Mapping | None):
            raise TypeError(f"{name} must be a dict of arguments, not {type(arguments).__name__}")
    named = _split(model, to_adamw, to_muon)
    rest = named.pop(None, [])
    members: list[FusedOptimizer] = []
    if named:
        groups = [{"params": named[kind], "kind": kind} for kind in sorted(named, key=_is_special)]
        members.append(Muon(groups, **(muon or {})))
    if rest:
        members.append(AdamW(rest, **(adamw or {})))
    return Combined(*members, **options)


def _is_special(kind: str | None) -> bool:
    return kind != "matrix"


def _split(
    model: nn.Module, to_adamw: Choices, to_muon: Choices
) -> dict[str | None, list[tuple[str, Tensor]]]:
    """The named parameters by Muon's `kind`, and AdamW's under None."""
    uses = list(roles.uses(model))
    if not uses:
        raise ValueError("the model has no parameters")
    by_param = defaultdict[Tensor, list[roles.Use]](list)
    for use in uses:
        if is_lazy(use.param):
            raise ValueError(f"{use.name} has no shape yet; run the model once first")
        by_param[use.param].append(use)
    for_adamw, for_muon = _chosen(to_adamw, uses, "to_adamw"), _chosen(to_muon, uses, "to_muon")
    in_head = {param for head in roles.heads(model) for param in head.parameters()}

    named = defaultdict[str | None, list[tuple[str, Tensor]]](list)
    for param, (first, *others) in by_param.items():
        if param in for_adamw and param in for_muon:
            raise ValueError(f"{first.name} is named by both to_adamw and to_muon")
        is_hidden = param not in in_head and all(map(roles.is_hidden, (first, *others)))
        # A module's biases and norms stay behind.
        is_chosen = param in for_muon and param.ndim >= 2
        is_muons = is_chosen or (is_hidden and param not in for_adamw)
        named[roles.kind_by_shape(first) if is_muons else None].append((first.name, param))
    return named


def _chosen(choices: Choices, uses: list[roles.Use], argument: str) -> set[Tensor]:
    chosen, everything = set(), {use.param for use in uses}
    for choice in [choices] if isinstance(choices, Choice) else choices:
        if isinstance(choice, str):
            found = {use.param for use in uses if _is_named(use.name, choice)}
        elif isinstance(choice, Tensor | nn.Module):
            found = everything & (
                {choice} if isinstance(choice, Tensor) else {*choice.parameters()}
            )
        else:
            raise TypeError(
                f"{argument} takes names, parameters and modules, not {type(choice).__name__}"
            )
        label = repr(choice) if isinstance(choice, str) else f"a {type(choice).__name__}"
        if not found:
            raise ValueError(f"{label} in {argument} matches no parameter of the model")
        if argument == "to_muon" and all(param.ndim < 2 for param in found):
            raise ValueError(f"{label} in to_muon matches no parameter with 2 or more dimensions")
        chosen |= found
    return chosen


def _is_named(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")

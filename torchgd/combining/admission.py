"""Which optimizers can be combined, and what the combination's options mean for each."""

from collections.abc import Mapping, Sequence
from typing import Any

from torchgd.backward.engine import BackwardEngine
from torchgd.combining.membership import MemberEngine
from torchgd.compiler.tracers import MEMBER
from torchgd.engine_optimizer import EngineOptimizer
from torchgd.optimizer import FusedOptimizer
from torchgd.options import check_options, turned_on
from torchgd.runtime.slot import parameters


def check_members(members: Sequence[Any], options: Mapping[str, Any]) -> None:
    if not members:
        raise ValueError("Combined needs at least one optimizer")
    for member in members:
        _check_member(member)
    check_owners(members)
    flags = {bool(member.defaults.get("differentiable")) for member in members}
    if len(flags) > 1 and not options.get("differentiable"):
        raise ValueError("either all members are differentiable or none is")


def check_owners(members: Sequence[FusedOptimizer]) -> None:
    owners: dict[int, int] = {}
    for position, member in enumerate(members):
        for name, _, param in parameters(member.param_groups):
            if (first := owners.setdefault(id(param), position)) != position:
                raise ValueError(
                    f"{name} of member {position} ({type(member).__name__}) is also in member "
                    f"{first} ({type(members[first]).__name__}); a parameter can be in only one"
                )


def common_norm_group(members: Sequence[FusedOptimizer], given: Any) -> Any:
    named = {given, *(member._stepper.norm_group for member in members)} - {None}
    if len(named) > 1:
        raise ValueError("there is one norm, so there can be only one norm_group")
    return next(iter(named), None)


def inherited(
    own: Mapping[str, Any], defaults: Mapping[str, Any], options: Mapping[str, Any]
) -> dict[str, Any]:
    """Those of the combination's options on which a member, or a group of it, is silent."""
    chosen = turned_on(defaults)
    added = {
        name: value
        for name, value in options.items()
        if name not in chosen and own.get(name) is defaults.get(name)
    }
    if "max_grad_norm" in options:
        added["max_grad_norm"] = options["max_grad_norm"]
    check_options({**own, **added})
    return added


def _check_member(member: Any) -> None:
    name = type(member).__name__
    if not isinstance(member, FusedOptimizer):
        kind = f"{type(member).__module__}.{name}".removeprefix("builtins.")
        raise TypeError(
            f"Combined takes torchgd's fused optimizers, each as an argument, not {kind}"
        )
    if type(member).step is not EngineOptimizer.step:
        raise TypeError(f"{name} has a step() of its own, which Combined would not call")
    if isinstance(member._stepper, MemberEngine):
        raise ValueError(f"this {name} is already a member of a Combined; make a new {name}")
    if isinstance(member._stepper, BackwardEngine):
        raise ValueError(f"{name} has step_in_backward=True of its own; give it to Combined")
    for options in (member.defaults, *member.param_groups):
        if options.get("max_grad_norm") is not None:
            raise ValueError(
                f"{name} has a max_grad_norm of its own; give it to Combined, which clips all "
                "members by one norm"
            )
        if not isinstance(options.get(MEMBER, 0), int):
            raise ValueError(f"{name} has an option {MEMBER!r}, a key that Combined needs")

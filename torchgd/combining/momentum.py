"""OneCycleLR and CyclicLR write one key to all groups: `betas` if the defaults have it, or else
`momentum`. Members may differ in which they read."""

from collections.abc import Sequence
from typing import Any

from torchgd.optimizer import FusedOptimizer


def cycled_default(members: Sequence[FusedOptimizer]) -> dict[str, Any]:
    """The default that makes those schedulers write a key that every group can take."""
    defaults = [member.defaults for member in members]
    if all("betas" in own for own in defaults):
        return {"betas": defaults[0]["betas"]}
    for own in defaults:
        if "betas" in own or "momentum" in own:
            return {"momentum": own["betas"][0] if "betas" in own else own["momentum"]}
    return {}


def follow_cycle(member: FusedOptimizer) -> None:
    """Give β₁ what a scheduler has written as `momentum`."""
    if "betas" not in member.defaults or "momentum" in member.defaults:
        return
    for group in member.param_groups:
        # Only the schedulers leave base_momentum. A loop that warms up Muon's momentum does not.
        is_cycled = "base_momentum" in group and "momentum" in group
        if is_cycled and group["betas"][0] is not group["momentum"]:
            group["betas"] = (group["momentum"], *group["betas"][1:])

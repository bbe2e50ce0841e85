"""One checkpoint in torch.optim's layout out of the members', and theirs out of it."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from torch import Tensor

from torchgd.checkpoint import StateDict, check_keys
from torchgd.compiler.tracers import MEMBER
from torchgd.runtime.slot import Groups

EXTRAS = "members"  # by position, what a member's own state_dict() or hook adds to the layout
LAYOUT = ("state", "param_groups")


def interleave(parts: Sequence[Groups], like: Groups) -> Groups:
    """The members' groups in the order of `like`, where an added group comes last."""
    remaining = list(map(iter, parts))
    return [next(remaining[group[MEMBER]]) for group in like]


def join(parts: Sequence[StateDict], groups: Groups, states: Mapping[Any, Any]) -> StateDict:
    saved_groups, saved_states, numbers = [], {}, count()
    renumbered: dict[tuple[int, Any], int] = {}
    ordered = interleave([part["param_groups"] for part in parts], groups)
    for group, saved in zip(groups, ordered, strict=True):
        position, held = group[MEMBER], parts[group[MEMBER]]["state"]
        keys = [renumbered.setdefault((position, key), next(numbers)) for key in saved["params"]]
        pairs = zip(keys, saved["params"], strict=True)
        saved_states.update({new: held[old] for new, old in pairs if old in held})
        saved_groups.append(saved | {"params": keys})
    saved_states.update({key: s for key, s in states.items() if not isinstance(key, Tensor)})
    extras = {
        str(position): extra
        for position, part in enumerate(parts)
        if (extra := {key: value for key, value in part.items() if key not in LAYOUT})
    }
    joined = {"state": saved_states, "param_groups": saved_groups}
    return joined | {EXTRAS: extras} if extras else joined


def split(state_dict: StateDict, groups: Groups, size: int) -> tuple[list[StateDict], StateDict]:
    """A checkpoint for each member, and the state that belongs to no parameter."""
    check_keys(state_dict)
    saved_groups, saved_states = state_dict["param_groups"], state_dict["state"]
    if not all(isinstance(group.get(MEMBER), int) for group in saved_groups):
        raise ValueError(
            f"this is not a checkpoint of Combined: its groups lack the key {MEMBER!r}. "
            "Load a single optimizer's checkpoint into it before combining it"
        )
    theirs, ours = (sorted(group[MEMBER] for group in some) for some in (saved_groups, groups))
    if theirs != ours:
        raise ValueError(f"the checkpoint's groups belong to the members {theirs}, not {ours}")
    parts, loose = [], dict(saved_states)
    for position in range(size):
        own = [group for group in saved_groups if group[MEMBER] == position]
        keys = (key for group in own for key in group["params"])
        states = {key: loose.pop(key) for key in keys if key in loose}
        extra = state_dict.get(EXTRAS, {}).get(str(position), {})
        parts.append({**extra, "state": states, "param_groups": own})
    return parts, loose

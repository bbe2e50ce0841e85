"""What `ema_decay` needs beside its wrapper: averages that a step's pass misses, and the swap."""

from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from itertools import repeat
from operator import contains
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from torchgd import checkpoint
from torchgd.averaging.follower import Follower, follow
from torchgd.backends import memory
from torchgd.compiler.codecs import LOW_BITS
from torchgd.compiler.wrappers import AVERAGE, PENDING
from torchgd.language import Group, State, Value
from torchgd.language.state import Entry
from torchgd.ops import where
from torchgd.optimizers.points import TrainingPoint, swapped
from torchgd.runtime.engine import States
from torchgd.runtime.slot import Groups
from torchgd.runtime.state import check_entry


class Lagging(NamedTuple):
    """A parameter with no gradient or a sparse one, whose average the step's own pass misses."""

    group: dict[str, Any]
    param: Tensor
    draft: dict[str, Tensor]  # its state, if the average starts with this step


class Averages:
    """An optimizer has one, and shares it with its members. The averages are in its state."""

    def __init__(self) -> None:
        self.points: dict[Tensor, TrainingPoint] = {}  # of those that hold their average
        self._depth = 0  # of averaged()
        self._follower: Follower | None = None
        self._groups: Groups = []  # the follower's

    def before_step(self, groups: Groups, states: States, stepped: Container[int]) -> list[Lagging]:
        """Check that a step may be taken, and find what it will miss. This changes nothing."""
        self.check_outside("step()")
        if not any(map(contains, groups, repeat("ema_decay"))):
            return []
        return [
            Lagging(group, param, _draft(param, states.get(param, {})))
            for group in _averaging(groups)
            for param in dict.fromkeys(filter(_is_missed, group["params"]))
            if id(param) not in stepped  # in backward, which has freed its gradient
            if not is_lazy(param) and (_is_trained(param) or AVERAGE in states.get(param, ()))
        ]

    def catch_up(self, lagging: list[Lagging], states: States, skipped: Tensor | None) -> None:
        """Move these averages too, after the step."""
        # As in the engine, only a step that would create state waits for the verdict.
        if any(draft for _, _, draft in lagging) and skipped:
            return
        groups: dict[int, dict[str, Any]] = {}
        sources, own_states = [], {}
        for group, param, draft in lagging:
            (state := states.setdefault(param, {})).update(draft)
            if id(group) not in groups:
                groups[id(group)] = self._group_like(group, len(groups))
            groups[id(group)]["params"].append(state[AVERAGE])
            sources.append(checkpoint.master_weight(param, state) if LOW_BITS in state else param)
            own_states[state[AVERAGE]] = state
        self._follower = self._follower or Follower(_start_or_follow)
        inputs = {"grad_scale": 1, "found_inf": 0 if skipped is None else skipped}
        self._follower.move(list(groups.values()), sources, own_states, inputs)

    @contextmanager
    def shown(self, groups: Groups, states: States) -> Iterator[None]:
        if not (groups := _averaging(groups)):
            raise RuntimeError("averaged() needs an average: give the optimizer an ema_decay")

        def point_of(param: Tensor) -> TrainingPoint:
            average = _checked_average(param, states[param]).detach()
            return TrainingPoint(param.detach().clone(), {}, lambda point: point.copy_(average))

        params = (p for group in groups for p in group["params"] if _has_begun(states.get(p, {})))
        self._depth += 1
        try:
            with swapped(params, point_of, self.points):
                yield
        finally:
            self._depth -= 1

    def check_outside(self, action: str) -> None:
        if self._depth:
            raise RuntimeError(
                f"{action} is not allowed inside averaged(), where the parameters hold the "
                "average and leaving puts the old weights back"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Averages, ()  # for subclasses that pickle their whole __dict__

    def _group_like(self, group: dict[str, Any], position: int) -> dict[str, Any]:
        """The follower keeps its plan only for the same dicts."""
        if position == len(self._groups):
            self._groups.append({})
        own = self._groups[position]
        own.update(params=[], share=1 - group["ema_decay"])
        own.update(fused=group.get("fused"), capturable=group.get("capturable"))
        return own


@contextmanager
def without_lone_averages(states: States) -> Iterator[None]:
    """torch's `__setstate__` expects a `step` in any state that is not empty."""
    lone = {
        key: state
        for key, state in states.items()
        if isinstance(state, dict) and state and not checkpoint.is_stepped(state)
    }
    states.update({key: {} for key in lone})
    try:
        yield
    finally:
        states.update(lone)


def _start_or_follow(average: Value, source: Value, state: State, group: Group) -> Value:
    starts = state.scalar(PENDING) != 0
    setattr(state, PENDING, 0)
    return follow(where(starts, source, average), source, state, group)


def _averaging(groups: Groups) -> Groups:
    return [group for group in groups if group.get("ema_decay") is not None]


def _is_missed(param: Tensor) -> bool:
    return (grad := param.grad) is None or grad.layout is not torch.strided or param.is_sparse


def _is_trained(param: Tensor) -> bool:
    return param.requires_grad or param.grad is not None


def _has_begun(state: Mapping[str, Any]) -> bool:
    return AVERAGE in state and not state.get(PENDING, 1)


def _checked_average(param: Tensor, state: Mapping[str, Any]) -> Tensor:
    check_entry("a parameter", param, Entry(AVERAGE, param.dtype), state[AVERAGE])
    return state[AVERAGE]


def _draft(param: Tensor, state: Mapping[str, Any]) -> dict[str, Tensor]:
    if param.layout != torch.strided:
        raise TypeError(f"ema_decay cannot average a parameter whose layout is {param.layout}")
    # Without a gradient the weights stay, so the follower can start from them by itself.
    if AVERAGE in state and PENDING in state and (param.grad is None or _has_begun(state)):
        _checked_average(param, state)
        return {}
    with torch.inference_mode(False):
        average = checkpoint.master_weight(param, state)
        pending = torch.zeros((), dtype=average.dtype.to_real(), device=memory.home(param.device))
    return {AVERAGE: average, PENDING: pending}

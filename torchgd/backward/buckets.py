"""Parameters that are stepped together, once in every iteration."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from torchgd import compat
from torchgd.compiler.wrappers import Setting
from torchgd.runtime.engine import Engine, States
from torchgd.runtime.overlaps import sharing_elements
from torchgd.runtime.plan import Plan, Rows
from torchgd.runtime.slot import Groups

FEWEST_BUCKETS = 16
MOST_ELEMENTS = 1 << 25


class Bucket(Engine):
    """An engine for some of an optimizer's rows. Its plan lasts from iteration to iteration."""

    def __init__(self, whole: Engine, rows: Rows) -> None:
        super().__init__(whole.tracers, whole.norm_group, whole.partitioner)
        self.rows = dict(sorted(rows.items()))
        self.params = [param for _, _, param in self.rows.values()]

    def step_and_free(self, states: States) -> None:
        # The whole engine looks at the groups' members, once for all buckets.
        self.step([], states, {})
        for param in self.params:
            param.grad = None

    def split(self, chosen: set[int]) -> tuple["Bucket", "Bucket"]:
        """The parameters with these ids, and the others."""
        inside = {i: place for i, place in self.rows.items() if id(place[2]) in chosen}
        outside = {i: place for i, place in self.rows.items() if i not in inside}
        return Bucket(self, inside), Bucket(self, outside)

    def _make_plan(self, groups: Groups, setting: Setting, rows: Rows | None = None) -> Plan:
        own = list({id(group): group for _, group, _ in self.rows.values()}.values())
        return super()._make_plan(own, Setting.of(own), self.rows)


def size_of(param: Tensor) -> int:
    """Of the whole parameter, so that processes with unequal shards make the same buckets."""
    return 0 if is_lazy(param) else param.numel()


def capacity(params: Sequence[Tensor]) -> int:
    return min(sum(map(size_of, params)) // FEWEST_BUCKETS, MOST_ELEMENTS)


def runs(rows: Rows, elements: int) -> Iterator[Rows]:
    """Neighbours on one device that have at most so many elements, or else a single row."""
    run: Rows = {}
    size, device = 0, None
    for position, place in rows.items():
        param = place[2]
        if run and (size + size_of(param) > elements or param.device != device):
            yield run
            run, size = {}, 0
        run[position], size, device = place, size + size_of(param), param.device
    if run:
        yield run


def sharing_memory(params: Sequence[Tensor]) -> set[int]:
    """The ids of those that are listed twice, or have an element in common with another."""
    shaped = [param for param in params if not is_lazy(param)]
    shared = {id(shaped[position]) for position in sharing_elements(shaped)}
    return shared | {key for key, count in Counter(map(id, params)).items() if count > 1}


def sharing_versions(params: Sequence[Tensor]) -> set[int]:
    """The ids of views of one tensor, which autograd takes as all changed once one is.

    It bumps the versions, so these parameters should be about to change.
    """
    before = list(map(compat.version, params))
    torch.autograd.graph.increment_version(params)
    return {id(p) for p, old in zip(params, before, strict=True) if compat.version(p) > old + 1}

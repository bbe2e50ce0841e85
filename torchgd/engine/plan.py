"""Which parameters go together, made once and checked on every step."""

from collections import defaultdict
from collections.abc import Iterable, MutableMapping
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor

from torchgd.engine import memory, sharding
from torchgd.engine.batch import Batch, Moved, Stale, States, Work, grad_of
from torchgd.engine.eager_batch import EagerBatch
from torchgd.engine.kernel_batch import KernelBatch
from torchgd.engine.slot import Context, Groups, Slot, find_program, parameters

PLAN_FLAGS = {"fused", "capturable", "state_dtype", "skip_nonfinite"}


def survey(
    groups: Groups, states: States, context: Context, *, everything: bool = False
) -> list[Slot]:
    """Slots for the parameters that have a gradient or have had one, or for all of them."""
    slots = []
    for index, (name, group, param) in enumerate(parameters(groups)):
        has_grad = param.grad is not None
        if has_grad or param.requires_grad or everything:
            try:
                slot = Slot(name, index, param, group, states.get(param, {}), context)
            except (TypeError, ValueError, RuntimeError):
                if has_grad:
                    raise
                continue  # as in torch.optim, a parameter without a gradient is nobody's concern
            if has_grad or everything or not (slot.lacks_state or slot.has_sparse_state):
                slots.append(slot)
    written = [(slot, t) for slot in slots for t in slot.written(states.get(slot.param, {}))]
    tensors = [tensor for _, tensor in written]
    regions = memory.Regions(map(Tensor.data_ptr, tensors), map(memory.extent, tensors))
    for position in regions.overlapping():
        written[position][0].mark_overlapping()
    return slots


class Plan:
    """Making and checking a plan changes nothing. `commit` adds the state that it needs."""

    def __init__(self, groups: Groups, states: States, context: Context) -> None:
        self.guards = context.guards
        # Traced whether or not there are gradients: every process must reach the same verdict.
        typical = [find_program(context, group, torch.float32, {}) for group in groups]
        self.needs_norm = any(program.needs_norm for program in typical)
        # Likewise, every process joins the same sums, whichever gradients it has.
        trained = (p for _, _, p in parameters(groups) if self.needs_norm and p.requires_grad)
        self.shard_groups = {(), *map(sharding.shard_groups, trained)}
        slots = survey(groups, states, context)

        self._changes: dict[Tensor, dict[str, Tensor]] = {}
        self._draft = {slot.param: dict(states.get(slot.param, {})) for slot in slots}
        with torch.no_grad():
            for slot in slots:
                if changes := slot.complete(self._draft[slot.param]):
                    self._changes.setdefault(slot.param, {}).update(changes)
                    self._draft[slot.param].update(changes)
        self.batches = _batches(slots, self._draft)
        self._settle()
        self._has_overlaps = any(slot.overlaps for slot in slots)
        self.creates_state = any(slot.lacks_state for slot in slots)
        self.is_single_use = any(slot.is_new and slot.program.reads_is_new for slot in slots)
        self.on_cuda = any(batch.device.type == "cuda" for batch in self.batches)

        self._members = _members(groups)
        placed = {id(slot.param) for slot in slots}
        self._idle = [p for _, _, p in parameters(groups) if id(p) not in placed]
        reads = [program.reads for program in {*typical, *(b.program for b in self.batches)}]
        self._flags = OptionWatch(groups, PLAN_FLAGS.union(*(r.flags for r in reads)))
        self._numbers = OptionWatch(groups, {name for r in reads for name, _ in r.numbers})
        self._read_options()

    def gather(self, groups: Groups, states: States) -> list[Work]:
        """Check everything that the step will touch. Raises Stale if a new plan is needed."""
        members = _members(groups)
        if len(members) != len(self._members) or not all(map(is_, members, self._members)):
            raise Stale
        if self._flags.changed():
            raise Stale
        if self._idle and any(grad is not None for grad in map(grad_of, self._idle)):
            raise Stale
        if self._numbers.changed() or self._volatile:
            self._read_options()
        states = self._draft or states
        try:
            return [batch.gather(states) for batch in self.batches]
        except Moved:
            for batch in self.batches:
                batch.read_addresses(states)
            if self._has_overlaps or self._settle().overlapping():
                raise Stale from None
            return [batch.gather(states) for batch in self.batches]

    def commit(self, states: MutableMapping[Tensor, Any]) -> None:
        for param, changes in self._changes.items():
            states.setdefault(param, {}).update(changes)
        self._changes, self._draft, self.creates_state = {}, {}, False

    @property
    def is_committed(self) -> bool:
        return not self._changes

    def _settle(self) -> memory.Regions:
        written = memory.Regions(
            chain.from_iterable(batch.addresses for batch in self.batches),
            chain.from_iterable(batch.extents for batch in self.batches),
        )
        for batch in self.batches:
            batch.settle(written)
        return written

    def _read_options(self) -> None:
        self._volatile = False
        for batch in self.batches:
            self._volatile |= batch.read_options()


class OptionWatch:
    """Notices when some options of any group are assigned, without running Python per group."""

    def __init__(self, groups: Groups, names: Iterable[str]) -> None:
        pairs = [(group, name) for name in names for group in groups]
        self._groups, self._names = [g for g, _ in pairs], [name for _, name in pairs]
        self._last = self._options()

    def changed(self) -> bool:
        # By identity: comparing a tensor's value would wait for its device.
        if all(map(is_, map(dict.get, self._groups, self._names), self._last)):
            return False
        self._last = self._options()
        return True

    def _options(self) -> list[Any]:
        return list(map(dict.get, self._groups, self._names))


def _members(groups: Groups) -> list[Any]:
    """Each group followed by its parameters."""
    members: list[Any] = []
    for group in groups:
        members.append(group)
        members += group["params"]
    return members


def _batches(slots: list[Slot], states: States) -> list[Batch]:
    together = defaultdict[Any, list[Slot]](list)
    for slot in slots:
        # Overlapping parameters step one after another, as in torch.optim.
        turn = slot.index if slot.overlaps else None
        place = (slot.param.device, sharding.placement(slot.param))
        together[slot.backend, slot.program, place, turn].append(slot)
    kernels = [KernelBatch(s, states) for s in together.values() if not s[0].obstacle]
    return [*kernels, *(EagerBatch(s, states) for s in together.values() if s[0].obstacle)]

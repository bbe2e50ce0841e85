"""Which parameters go together. A plan grows as gradients appear, and checks them on every step."""

import ctypes
from collections import ChainMap, defaultdict, deque
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchgd import backends
from torchgd.backends import memory
from torchgd.backends.batch import Batch, States
from torchgd.compiler.columns import PARAM
from torchgd.compiler.program import Program
from torchgd.compiler.tracers import Tracers
from torchgd.compiler.wrappers import Setting
from torchgd.runtime import matrices, sharding
from torchgd.runtime.figures import Figures
from torchgd.runtime.ledger import GRADS_MOVED, OTHER_ROWS, WRITTEN_MOVED, Ledger
from torchgd.runtime.numbers import Numbers
from torchgd.runtime.overlaps import Regions
from torchgd.runtime.shared import SharedState
from torchgd.runtime.slot import Groups, Slot, parameters

NO_ROWS = np.zeros(0, np.int64)

grad_of, is_current = attrgetter("grad"), methodcaller("is_current")


class Gathered(NamedTuple):
    """What one step reads and writes. It lives no longer than the step."""

    grads: list[Any]  # None where a parameter has none
    states: States  # with the drafts in place
    drafts: dict[Tensor, dict[str, Any]]  # the states that the step creates or converts
    held: list[Any]


class Plan:
    """It lasts while the groups keep their parameters and flags. Nothing here changes a tensor."""

    def __init__(
        self,
        groups: Groups,
        tracers: Tracers,
        setting: Setting,
        typical: list[tuple[Program, dict[str, Any]]],
        figures: Figures,
        communicates: bool,
    ) -> None:
        self.setting, self.figures = setting, figures
        self.reports: dict[str, Any] = dict(typical[0][0].reports) if typical else {}
        self._tracers, self._backends = tracers, backends.PREFERRED.copy()
        self._members, self._places = _members(groups), list(parameters(groups))
        self._params = params = [param for _, _, param in self._places]
        self._sharded = dict.fromkeys(i for i, p in enumerate(params) if sharding.is_sharded(p))
        self.spreads = {(), *(sharding.shard_groups(params[i]) for i in self._sharded)}
        self.communicates = communicates or len(self.spreads) > 1
        self.shared = SharedState(typical, figures) if any(p.shared for p, _ in typical) else None
        self._totals = {name for program, _ in typical for name in program.totals}

        self._numbers, self._ledger = Numbers(), Ledger(params)
        for program, group in typical:
            self._numbers.place(program.reads, group)
        self._slots: dict[int, Slot] = {}
        self.batches: list[Batch] = []
        self.stepped: list[Tensor] = []
        self.served: dict[int, tuple[Slot, str]] = {}  # by index, with the backend that last ran
        self.is_alone = False  # whether one batch's shares are the totals
        self._is_batched = self._are_batches_new = False
        self._overlapping: set[int] = set()
        self._written = Regions(NO_ROWS, NO_ROWS)
        self._known_safe = deque[bytes](maxlen=4)  # allocators cycle through a few addresses
        self._read_by_kernels = self._grad_sizes = NO_ROWS

    def gather(self, groups: Groups, states: States) -> Gathered | None:
        """Check everything that the step will touch. None if it needs a new plan."""
        if _members(groups)[1] != self._members[1]:
            return None
        if self._backends != backends.PREFERRED or not self._numbers.refresh():
            return None
        grads = list(map(grad_of, self._params))
        for i in self._sharded:
            if grads[i] is not None and sharding.is_sharded(self._params[i]):
                grads[i] = sharding.local_gradient(self._places[i][0], self._params[i], grads[i])

        step = Gathered(grads, states, {}, [])
        news, suspects = self._ledger.scan(grads, states, step.held)
        if suspects:
            if not self._inspect(suspects, step):
                return None
            if len(self._read_by_kernels):
                news |= GRADS_MOVED
            if step.drafts:
                step = step._replace(states=ChainMap[Tensor, Any](step.drafts, states))  # type: ignore[arg-type]
        if news & (OTHER_ROWS | WRITTEN_MOVED) or not self._can_keep_batches():
            self._settle(step.states, keep=not news & OTHER_ROWS)
            news |= GRADS_MOVED
        if news:
            self._point_at(grads)
        return step

    def finish(self, step: Gathered) -> None:
        """Note that the batches have run."""
        if self._are_batches_new:
            self._are_batches_new = False
            for batch in self.batches:
                for slot in batch.slots:
                    self._is_batched &= not (slot.new and slot.program.reads_new)
                    slot.new, self.served[slot.index] = 0, (slot, batch.name)

    @property
    def _keeps_derivatives(self) -> bool:
        return self._tracers.keep_derivatives

    def _inspect(self, suspects: dict[int, bool], step: Gathered) -> bool:
        grads, passed = step.grads, {}
        for index, is_in_doubt in suspects.items():
            grad, param = grads[index], self._params[index]
            is_in_doubt = is_in_doubt or (grad.dtype, grad.layout) != self._slots[index].grad_kind
            if not is_in_doubt and self._slots[index].moving:
                is_in_doubt = not self._slots[index].keeps_moving(step.states)
            if is_in_doubt and not self._admit(index, step):
                return False
            grads[index] = self._slots[index].gradient(grad)
            self._ledger.enter_gradient(index, grads[index])
            if is_in_doubt or memory.is_plain(grads[index]):
                passed[index] = param
        if passed:
            states = {p: step.drafts.get(p) or step.states.get(p) for p in passed.values()}
            self._ledger.record(list(passed), grads, states)
        return self._is_batched or self._numbers.refresh()

    def _admit(self, index: int, step: Gathered) -> bool:
        param = self._params[index]
        state = step.drafts.get(param) or step.states.get(param, {})
        tracer = self._tracers.of(self._places[index][1])
        slot = Slot(index, self._places[index], state, tracer, self.setting)
        if slot.program.totals.keys() - self._totals or sharding.is_sharded(param) != (
            index in self._sharded
        ):
            return False
        with torch.inference_mode(False), torch.no_grad():
            if changes := slot.complete(state):
                state = step.drafts[param] = {**state, **changes}
        names: tuple[Any, ...] = tuple(entry.name for entry in slot.program.entries)
        written = [param, *(state[name] for name in names)]
        names = tuple(
            None if column in slot.moving else n for column, n in enumerate(names, PARAM + 1)
        )
        self._ledger.enter(index, names, list(map(sharding.local, written)))
        slot.offset = self._numbers.place(slot.program.reads, slot.group)
        self._slots[index], self._is_batched = slot, False
        return True

    def _can_keep_batches(self) -> bool:
        if not self._is_batched or memory.is_capturing():
            return False
        return all(map(is_current, self.batches))

    def _settle(self, states: States, keep: bool) -> None:
        """Find what the step writes, and which parameters must take turns at it."""
        active = self._ledger.has_grad.nonzero()[0]
        addresses, extents = (
            cells.take(active, 0)[:, 1:] for cells in (self._ledger.addresses, self._ledger.extents)
        )
        self._written = Regions(addresses.ravel(), extents.ravel())
        self._known_safe.clear()
        slots, width = [self._slots[i] for i in active.tolist()], addresses.shape[1]
        shared = self._written.overlapping(
            lambda at: slots[at // width].tensor(PARAM + at % width, states)
        )
        overlapping = {slots[position // width].index for position in shared}
        if not (keep and self._can_keep_batches() and overlapping == self._overlapping):
            self._overlapping = overlapping
            with torch.inference_mode(False):
                self._make_batches(slots)

    def _make_batches(self, slots: list[Slot]) -> None:
        together = defaultdict[Any, list[Slot]](list)
        for slot in slots:
            # Overlapping parameters step one after another, as in torch.optim.
            together[
                ("eager", slot.index) if slot.index in self._overlapping else slot.batch_key
            ].append(slot)
        figures = self.figures
        self.is_alone = len(together) == 1 and not (self.communicates or self._keeps_derivatives)
        self.batches = []
        for (backend, *_), members in sorted(
            together.items(), key=lambda item: item[0][0] == "eager"
        ):
            program, device = members[0].program, memory.home(members[0].param.device)
            if program.has_axes:
                members.sort(key=matrices.stack_of)
            self.is_alone &= device == figures.device
            shares = figures.vector
            if figures.schedule.rounds:
                shares = (
                    shares.zero_() if self.is_alone else torch.zeros_like(shares, device=device)
                )
            pipeline = self._tracers.of(members[0].group).pipeline(program, figures.schedule)
            self.batches.append(backends.load(backend)(members, pipeline, self._numbers, shares))
        self.stepped = [slot.param for slot in slots]
        read = [
            slot
            for batch in self.batches
            if batch.reads_addresses
            for slot in batch.slots
            if not slot.sparse
        ]
        self._read_by_kernels = np.array([slot.index for slot in read], np.int64)
        self._grad_sizes = np.array(
            [s.count * s.program.formats.grad.itemsize for s in read], np.int64
        )
        self._is_batched = self._are_batches_new = True

    def _point_at(self, grads: list[Any]) -> None:
        addresses = self._ledger.addresses
        grad_addresses = addresses[:, 0][self._read_by_kernels]
        if (key := grad_addresses.tobytes()) not in self._known_safe:
            clashes = self._read_by_kernels[
                self._written.touched_by(grad_addresses, self._grad_sizes)
            ]
            # A gradient that lies in memory being written is read from a copy, so nothing races.
            for index in clashes.tolist():
                grads[index] = self._slots[index].layout.copy_of(grads[index])
                self._ledger.enter_gradient(index, grads[index])
            if not len(clashes):
                self._known_safe.append(key)
        for batch in self.batches:
            batch.point_at(addresses)


def _members(groups: Groups) -> tuple[tuple[Any, ...], bytes]:
    """Each group followed by its parameters, and their identities, which compare at once."""
    found: list[Any] = []
    for group in groups:
        found.append(group)
        found += group["params"]
    members = tuple(found)
    return members, ctypes.string_at(id(members) + tuple.__basicsize__, 8 * len(members))

"""Parameters that share a program and a device, and the checks that each step makes on them.

A batch keeps no gradient or state alive and trusts no address: it fetches and checks them anew.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from itertools import chain, compress
from numbers import Real
from operator import attrgetter, itemgetter, ne
from typing import Any, NamedTuple

from torch import Tensor

from torchgd.engine import memory, sharding, signals
from torchgd.engine.slot import Slot

States = Mapping[Tensor, Mapping[str, Any]]

grad_of, address_of = attrgetter("grad"), Tensor.data_ptr


class Stale(Exception):
    """Something that the plan was made for has changed."""


class Moved(Exception):
    """Tensors of the planned forms lie at other addresses, as after `p.data = ...`."""


class Work(NamedTuple):
    """What one step of a batch reads and writes."""

    grads: list[Any]  # None where a parameter has none
    tensors: list[Tensor]  # every parameter, then every first state entry, and so on
    stepped: list[Tensor]  # the parameters that have a gradient


def _unseen(*_: Any) -> bool:
    return False


class Batch(ABC):
    def __init__(self, slots: list[Slot], states: States) -> None:
        first = slots[0]
        self.slots, self.program, self.device = slots, first.program, first.param.device
        self.params = [slot.param for slot in slots]
        self.groups = list({id(slot.group): slot.group for slot in slots}.values())
        numbers = self.program.reads.numbers
        self.group_offsets = {id(group): i * len(numbers) for i, group in enumerate(self.groups)}
        self.signals_device = signals.home(self.device)
        self.shard_groups = sharding.shard_groups(first.param)
        self._sharded = sharding.is_sharded(first.param)
        self._getters = [itemgetter(entry.name) for entry in self.program.entries]

        tensors = self._fetch(states)
        last = {id(tensor): i for i, tensor in enumerate(tensors)}  # a guard takes each just once
        plain = [last[id(t)] == i and memory.is_plain(t) for i, t in enumerate(tensors)]
        self._watched = None if all(plain) else plain
        watched = list(compress(tensors, plain))
        self._same_form = memory.watch(watched)
        self.addresses = list(map(address_of, watched))
        self.extents = list(map(memory.extent, watched))
        # Gradients are new tensors on most steps. One of a form seen before needs no second look.
        self._all_seen: Callable[..., bool] = _unseen
        self._seen: list[Callable[..., bool]] = [_unseen] * len(slots)

    def gather(self, states: States) -> Work:
        tensors, watched = self._fetch_as_planned(states)
        if list(map(address_of, watched)) != self.addresses:
            raise Moved
        grads = list(map(grad_of, self.params))
        if self._sharded:
            grads = list(map(_local_gradient, self.slots, grads))
        if self._all_seen(*grads):
            return Work(grads, tensors, self.params)
        return Work(grads, tensors, self._look_at(grads, tensors))

    def read_addresses(self, states: States) -> None:
        _, watched = self._fetch_as_planned(states)
        addresses = list(map(address_of, watched))
        moved = compress(watched, map(ne, addresses, self.addresses))
        if not all(map(memory.fits_storage, moved)):
            raise Stale
        self.addresses = addresses

    @abstractmethod
    def settle(self, written: memory.Regions) -> None:
        """Take up `addresses`, given all the memory that the whole step writes."""

    def read_options(self) -> bool:
        """Read the groups' numbers, and say whether any can change in place, unnoticed."""
        numbers: list[Any] = list(map(self.program.reads.numbers_of, self.groups))
        if None in numbers:
            raise Stale
        flat = list(chain.from_iterable(numbers))
        tensors, mutable = {}, False
        if not {float, int}.issuperset(map(type, flat)):
            tensors = {i: number for i, number in enumerate(flat) if isinstance(number, Tensor)}
            mutable = not all(isinstance(number, Real) for number in flat)
        self.set_options(flat, tensors)
        sequences = (group[name] for name in self.program.reads.lengths for group in self.groups)
        return mutable or not {tuple}.issuperset(map(type, sequences))

    @abstractmethod
    def set_options(self, numbers: list[Any], tensors: dict[int, Tensor]) -> None:
        """Take the numbers of all groups, in a row, and those that are tensors, by position."""

    @abstractmethod
    def conform(self, slot: Slot, grad: Tensor) -> Tensor:
        """The gradient itself if the backend can read it, or else a copy that it can."""

    @abstractmethod
    def sum_squares(self, work: Work) -> Tensor: ...

    @abstractmethod
    def update(self, work: Work, step_signals: Tensor | None) -> None: ...

    def _fetch(self, states: States) -> list[Tensor]:
        tensors = self.params.copy()
        if self._getters:
            entries: list[Any] = list(map(states.get, self.params))
            for getter in self._getters:
                tensors += map(getter, entries)
        return list(map(sharding.local, tensors)) if self._sharded else tensors

    def _fetch_as_planned(self, states: States) -> tuple[list[Tensor], list[Tensor]]:
        """All the tensors, and the plain ones among them, whose forms have just been checked."""
        try:
            tensors = self._fetch(states)
        except (KeyError, TypeError):
            raise Stale from None
        watched = tensors if self._watched is None else list(compress(tensors, self._watched))
        if not self._same_form(*watched):
            raise Stale
        return tensors, watched

    def _look_at(self, grads: list[Any], tensors: list[Tensor]) -> list[Tensor]:
        """Check the gradients one by one, replace those that need it, and say which are there."""
        stepped, all_usable = [], True
        for i, grad in enumerate(grads):
            if grad is None:
                all_usable = False
                continue
            stepped.append(self.params[i])
            if not self._seen[i](grad):
                _check_gradient(self.slots[i], tensors[i], grad)
                grads[i] = self.conform(self.slots[i], grad)
                if grads[i] is grad and memory.is_plain(grad):
                    self._seen[i] = memory.watch([grad])
                else:
                    all_usable = False
        if all_usable:
            self._all_seen = memory.watch(grads)
        return stepped


def _local_gradient(slot: Slot, grad: Tensor | None) -> Tensor | None:
    if grad is None:
        return None
    if not sharding.is_sharded(grad):
        raise ValueError(f"{slot.name} is a DTensor, but its gradient is not")
    return sharding.local_gradient(slot.param, grad)


def _check_gradient(slot: Slot, param: Tensor, grad: Tensor) -> None:
    if grad.shape != param.shape or grad.device != param.device:
        raise ValueError(
            f"the gradient of {slot.name} has shape {tuple(grad.shape)} on {grad.device}, "
            f"but the parameter has {tuple(param.shape)} on {param.device}"
        )
    if grad.dtype != slot.grad_dtype or grad.layout != slot.grad_layout:
        raise Stale
    check_storage(slot, grad)


def check_storage(slot: Slot, grad: Tensor) -> None:
    if memory.is_plain(grad) and not memory.fits_storage(grad):
        raise RuntimeError(f"the gradient of {slot.name} {memory.FREED}")

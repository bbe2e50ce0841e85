"""A batch that a kernel updates through a table of addresses."""

from collections import deque
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchgd.engine import memory
from torchgd.engine.batch import Batch, States, Work, address_of, check_storage
from torchgd.engine.slot import Slot
from torchgd.engine.table import ABSENT, GRAD, GROUP, IS_NEW, NUMEL, PARAM, SEED, Table


class KernelBatch(Batch):
    def __init__(self, slots: list[Slot], states: States) -> None:
        super().__init__(slots, states)
        # Numba and Triton are slow to import, so each waits until a step needs it.
        launcher = import_module(f"torchgd.engine.backends.{slots[0].backend}_launch").Launcher
        program, tensors, count = self.program, self._fetch(states), len(slots)
        numels = [p.numel() * (1 + p.is_complex()) for p in tensors[:count]]
        numbers = len(program.reads.numbers)

        self._table = Table(numels, program.width, len(self.groups), numbers, launcher.chunk)
        rows = self._table.rows
        rows[:, GROUP] = [self.group_offsets[id(slot.group)] for slot in slots]
        rows[:, SEED] = [slot.index for slot in slots]
        rows[:, IS_NEW] = [slot.is_new for slot in slots]
        self._launcher = launcher(program, self._table, self.device)

        self._grad_column = rows[:, GRAD]
        self._grad_sizes = rows[:, NUMEL] * program.formats.grad.itemsize
        per_element = [True, *(entry.per_element for entry in program.entries)]
        self._staged = [
            divmod(position, count)
            for position, tensor in enumerate(tensors)
            if per_element[position // count]
            and not memory.lies_as(tensor, slots[position % count].strides)
        ]

    def settle(self, written: memory.Regions) -> None:
        self._table.rows[:, PARAM:] = np.reshape(self.addresses, (-1, len(self.slots))).T
        self._written, self._grad_addresses = written, list[int]()
        self._known_safe = deque[list[int]](maxlen=4)  # allocators cycle through a few addresses

    def set_options(self, numbers: list[Any], tensors: dict[int, Tensor]) -> None:
        if tensors:
            numbers = [0 if i in tensors else number for i, number in enumerate(numbers)]
        self._table.numbers[:] = numbers
        self._table.changed = True
        self._launcher.read_tensor_options(tensors)

    def conform(self, slot: Slot, grad: Tensor) -> Tensor:
        return grad if memory.lies_as(grad, slot.strides) else memory.laid_out(grad, slot.strides)

    def gather(self, states: States) -> Work:
        work = super().gather(states)
        if work.stepped is self.params:
            addresses = list(map(address_of, work.grads))
        else:
            addresses = [ABSENT if grad is None else grad.data_ptr() for grad in work.grads]
        if addresses != self._grad_addresses:
            self._point_at(work.grads, addresses)
        return work

    def sum_squares(self, work: Work) -> Tensor:
        return self._launcher.sum_squares()

    def update(self, work: Work, step_signals: Tensor | None) -> None:
        if self._staged:
            self._update_through_copies(work, step_signals)
        else:
            self._launcher.update(step_signals)

    def _point_at(self, grads: list[Tensor], addresses: list[int]) -> None:
        self._grad_addresses, self._table.changed = addresses, True
        self._grad_column[:] = addresses
        if addresses in self._known_safe:
            return
        clashes = self._written.touched_by(self._grad_column, self._grad_sizes)
        if not np.count_nonzero(clashes):
            self._known_safe.append(addresses)
            return
        # A gradient that lies in memory being written is read from a copy, so nothing races.
        self._grad_addresses = []
        for i in np.flatnonzero(clashes):
            slot = self.slots[i]
            check_storage(slot, grads[i])
            grads[i] = memory.laid_out(grads[i], slot.strides)
            self._grad_column[i] = grads[i].data_ptr()

    @torch.no_grad()
    def _update_through_copies(self, work: Work, step_signals: Tensor | None) -> None:
        pairs = []
        for column, i in self._staged:
            if work.grads[i] is not None:
                tensor = work.tensors[column * len(self.slots) + i]
                copy = memory.laid_out(tensor, self.slots[i].strides)
                self._table.rows[i, PARAM + column] = copy.data_ptr()
                pairs.append((tensor, copy))
        self._table.changed = True
        self._launcher.update(step_signals)
        for tensor, copy in pairs:
            tensor.copy_(copy)

"""A batch that torch's own operations update."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchgd.engine import memory, signals
from torchgd.engine.backends import sparse
from torchgd.engine.backends.eager import Row, Scalars, Schedule, view_as
from torchgd.engine.batch import Batch, States, Work, check_storage
from torchgd.engine.code import Instruction
from torchgd.engine.slot import Slot
from torchgd.engine.table import GRAD, IS_NEW, PARAM

# Elements at a time. This bounds the temporaries, and on the CPU keeps them in the cache.
CPU_PORTION, DEVICE_PORTION = 1 << 17, 1 << 24


class EagerBatch(Batch):
    def __init__(self, slots: list[Slot], states: States) -> None:
        super().__init__(slots, states)
        entries = list(enumerate(self.program.entries, PARAM + 1))
        self._buffers = [PARAM, *(column for column, entry in entries if entry.per_element)]
        self._scalars = [column for column, entry in entries if not entry.per_element]
        self._sparse_columns = [column for column, entry in entries if entry.follows_gradient]
        effects = (i for i in self.program.whole if i.op in ("keep", "store"))
        self._scalar_effects = [effect for effect in effects if not effect.per_element]
        self._differentiable = slots[0].differentiable

    def settle(self, written: memory.Regions) -> None:
        """torch's operations find the tensors themselves."""

    def set_options(self, numbers: list[Any], tensors: dict[int, Tensor]) -> None:
        self._numbers = numbers

    def conform(self, slot: Slot, grad: Tensor) -> Tensor:
        return grad.resolve_conj()

    def gather(self, states: States) -> Work:
        work = super().gather(states)
        for slot, grad in zip(self.slots, work.grads, strict=True):
            if grad is not None:
                check_storage(slot, grad)
        return work

    @torch.no_grad()
    def sum_squares(self, work: Work) -> Tensor:
        device = self.signals_device
        grads = (
            g if g.layout == torch.strided else sparse.values(g)
            for g in work.grads
            if g is not None
        )
        rows = [{GRAD: _real(grad).to(device)} for grad in grads]
        schedule = Schedule(Scalars(signals.squares(self.program.formats.grad)))
        sums = torch.zeros(signals.SIGNALS, dtype=torch.float64, device=device)
        for portion, _ in self._portions(rows):
            for effect, values in zip(schedule.effects, schedule.run(portion), strict=True):
                sums[effect.detail] += torch.stack([value.sum() for value in values]).sum()
        return sums

    def update(self, work: Work, step_signals: Tensor | None) -> None:
        with torch.set_grad_enabled(self._differentiable):
            for slot, rows in self._cohorts(work):
                inputs = partial(self._input, slot, rows[0], step_signals)
                self._update_cohort(Scalars(self.program.whole, inputs), slot, rows)

    def _cohorts(self, work: Work) -> Iterator[tuple[Slot, list[Row]]]:
        """The parameters with a gradient, grouped by all that is computed once a tensor."""
        count, cohorts = len(self.slots), defaultdict[Any, list[Any]](list)
        for i, (slot, grad) in enumerate(zip(self.slots, work.grads, strict=True)):
            if grad is None:
                continue
            row = {GRAD: grad, **dict(enumerate(work.tensors[i::count], PARAM))}
            scalars = [row[column] for column in self._scalars]
            alone = self._differentiable or self.program.rounds_randomly or slot.sparse
            if alone or not all(scalar.is_cpu for scalar in scalars):
                key: Any = i
            else:
                key = (id(slot.group), slot.is_new, *map(Tensor.item, scalars))
            cohorts[key].append((slot, row))
        for members in cohorts.values():
            yield members[0][0], [row for _, row in members]

    def _input(self, slot: Slot, row: Row, step_signals: Any, instruction: Instruction) -> Tensor:
        op, dtype, _, detail, _ = instruction
        if op == "load":
            return row[detail].reshape(()).clone()
        if op == "signal":
            return step_signals[detail]
        if op == "field":
            number = slot.is_new if detail == IS_NEW else slot.index
        else:
            number = self._numbers[self.group_offsets[id(slot.group)] + detail]
        if isinstance(number, Tensor):
            return number.reshape(()).to(signals.home(number.device), dtype, copy=True)
        return torch.scalar_tensor(float(number), dtype=dtype, device="cpu")

    def _update_cohort(self, scalars: Scalars, slot: Slot, rows: list[Row]) -> None:
        verdict, *stores = self._scalar_effects
        skip = scalars[verdict.args[0]]
        is_decided = skip.is_cpu or slot.sparse
        if is_decided and skip.item():
            return
        counters = [(store.detail, scalars[store.args[0]]) for store in stores]
        schedule = Schedule(scalars, in_place=is_decided)
        write = partial(self._write, schedule, None if is_decided else skip)
        tensors = [{column: row[column] for column in (GRAD, *self._buffers)} for row in rows]
        if slot.sparse:
            sparse.update(tensors[0], self._sparse_columns, schedule.is_linear, write)
        else:
            write(tensors)
        for column, value in counters:
            if len(rows) == 1:
                rows[0][column].fill_(value)
            else:
                _copy([row[column] for row in rows], [value] * len(rows))

    def _write(self, schedule: Schedule, skip: Tensor | None, rows: list[Row]) -> None:
        if self.program.formats.is_complex:
            rows = [{column: _real(tensor) for column, tensor in row.items()} for row in rows]
        for portion, start in self._portions(rows):
            for store, values in zip(schedule.effects, schedule.run(portion, start), strict=True):
                targets = [view_as(row[store.detail], store.dtype) for row in portion]
                if skip is not None:
                    values = [
                        old.where(skip, new) for old, new in zip(targets, values, strict=True)
                    ]
                if values[0] is not targets[0]:
                    _copy(targets, values)

    def _portions(self, rows: list[Any]) -> Iterator[tuple[list[Row], int]]:
        """Runs of small tensors and slices of large ones, with the index of the first element."""
        limit = CPU_PORTION if self.device.type == "cpu" else DEVICE_PORTION
        run, size = list[Row](), 0
        for row in rows:
            grad = row[GRAD]
            if self._differentiable or self._watched is not None or not memory.is_plain(grad):
                yield [row], 0
            elif grad.numel() > limit:
                yield from _slices(row, limit, 0)
            else:
                run.append(row)
                if (size := size + grad.numel()) >= limit:
                    yield run, 0
                    run, size = [], 0
        if run:
            yield run, 0


def _slices(row: Row, limit: int, start: int) -> Iterator[tuple[list[Row], int]]:
    grad = row[GRAD]
    inner = grad.numel() // len(grad)
    for first in range(0, len(grad), height := max(limit // inner, 1)):
        if inner > limit:
            yield from _slices({c: t[first] for c, t in row.items()}, limit, start + first * inner)
        else:
            yield [{c: t[first : first + height] for c, t in row.items()}], start + first * inner


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _copy(targets: list[Tensor], values: list[Tensor]) -> None:
    if len(targets) == 1:
        targets[0].copy_(values[0])
    else:
        torch._foreach_copy_(targets, values)

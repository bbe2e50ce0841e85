"""The part of an eager sweep that goes over elements."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchgd import compat
from torchgd.backends import memory, sparse
from torchgd.backends.eager import pieces
from torchgd.backends.eager.blocks import Blocks
from torchgd.backends.eager.calls import Calls, Extent, view_as
from torchgd.backends.eager.pieces import Pack, Piece, as_real
from torchgd.backends.eager.scalars import Scalars, is_readable
from torchgd.backends.memory import Layout
from torchgd.compiler.code import REDUCTIONS, STORES, Instruction, select
from torchgd.compiler.columns import GRAD
from torchgd.compiler.stages import Sweep
from torchgd.language.domains import BLOCK_SIZE, COLUMNS, ELEMENT, ROWS, blocks_in

if TYPE_CHECKING:
    from torchgd.backends.eager.batch import EagerBatch

# On a device, more sets of coefficients than this are served faster by joining the tensors.
MOST_COHORTS = 4


class Pass:
    """One sweep of one step. Each of `kept` is one number, or has one for each parameter."""

    def __init__(
        self, batch: "EagerBatch", sweep: Sweep, kept: list[Tensor], skip: Tensor | None
    ) -> None:
        self._batch, self._sweep, self._kept, self._skip = batch, sweep, kept, skip
        self._code = code = sweep.code.sweep
        self._columns = {i.detail for i in select(code, "load", "store")}
        self._columns |= {i.detail[0] for i in select(code, "gather")}
        self._per_block = {i.detail for i in select(code, "block_load", "block_store")}
        self._grain = BLOCK_SIZE if self._per_block else 1
        self._has_ramp = bool(select(code, "ramp"))
        is_wide = any(i.per_element and i.dtype == torch.float64 for i in code)
        self._device = memory.home(batch.device) if is_wide else batch.device
        self._limit = pieces.CPU_PORTION if self._device.type == "cpu" else pieces.DEVICE_PORTION
        slot = batch.slots[0]
        self._may_flatten = sweep.axes == ELEMENT and not (
            sweep.along or select(code, "gather") or slot.differentiable or slot.sparse
        )
        # For each reduction, its results so far and the row that each belongs to.
        self._partials = defaultdict[Instruction, list[tuple[int, Tensor]]](list)

    def run(self) -> None:
        cohorts = self._cohorts()
        calls = [self._calls(partial(_entry, cohort[0])) for cohort in cohorts[:1]]
        takes_lists = len(cohorts) <= MOST_COHORTS and calls[0].takes_lists and self._skip is None
        if self._may_flatten and not takes_lists and pieces.launches_are_dear(self._batch.device):
            cohorts, calls = [[owner] for owner in self._run_packed()], []
        for cohort in cohorts:
            self._run_cohort(
                cohort, calls.pop() if calls else self._calls(partial(_entry, cohort[0]))
            )
        for reduction, partials in self._partials.items():
            self._finish(reduction, partials)

    def _cohorts(self) -> list[list[int]]:
        """The rows, grouped by their coefficients."""
        rows, vectors = range(len(self._batch.slots)), [k for k in self._kept if k.dim()]
        if self._batch.slots[0].sparse or not all(map(is_readable, vectors)):
            return [[row] for row in rows]
        cohorts = defaultdict[Any, list[int]](list)
        for row, *coefficients in zip(rows, *map(Tensor.tolist, vectors), strict=True):
            cohorts[*coefficients].append(row)
        return list(cohorts.values())

    def _calls(self, coefficient: Callable[[Tensor], Tensor]) -> Calls:
        scalars = Scalars(self._code, lambda i: coefficient(self._kept[i.detail]))
        return Calls(scalars, in_place=self._skip is None)

    def _run_cohort(self, rows: list[int], calls: Calls) -> None:
        if self._batch.slots[0].sparse:
            self._run_sparse(rows[0], calls)
            return
        for portion in self._portions(rows):
            self._apply(calls, portion)

    def _portions(self, rows: list[int]) -> Iterator[list[Piece]]:
        together = []
        for piece in map(self._piece, rows):
            if not (self._may_flatten and all(map(memory.is_plain, piece.row.values()))):
                yield [piece]
            elif self._has_ramp or self._batch.slots[piece.owner].count > self._limit:
                together.append(self._flattened(piece) or piece)
            else:
                together.append(piece)
        yield from pieces.portions(together, self._limit, self._grain)

    def _run_sparse(self, owner: int, calls: Calls) -> None:
        indices, _, values = self._batch.named[owner]
        whole = {column: self._batch.tensors[column][owner] for column in self._columns - {GRAD}}
        taken = {column: sparse.take(tensor, indices) for column, tensor in whole.items()}
        row = {column: as_real(rows) for column, rows in (taken | {GRAD: values}).items()}
        self._apply(calls, [Piece(owner, row, tuple(row[GRAD].shape))])
        for store in select(self._code, "store"):
            sparse.put(whole[store.detail], indices, taken[store.detail])

    def _run_packed(self) -> list[int]:
        """Return the rows that cannot be packed."""
        flat = [self._flattened(self._piece(row)) for row in range(len(self._batch.slots))]
        for portion in pieces.portions(filter(None, flat), self._limit, self._grain):
            pack = Pack(list(map(self._with_blocks, portion)), self._device)
            calls = self._calls(pack.spread)
            row = {column: tensor.to(self._device) for column, tensor in pack.row.items()}
            blocks = pack.blocks() if self._per_block else None
            outputs = calls.run([row], [pack.extent(self._has_ramp)._replace(blocks=blocks)])
            for effect, [values] in zip(calls.effects, outputs, strict=True):
                if effect.op in STORES:
                    pack.scatter(effect.detail, self._unless_skipped(row[effect.detail], values))
                elif effect.detail[0] in self._batch.pipeline.shares:
                    self._partials[effect].append((0, pieces.reduce(effect.op, values, None)))
                else:
                    owners = (piece.owner for piece in portion)
                    self._partials[effect] += zip(
                        owners, pack.reduce(effect.op, values), strict=True
                    )
        return [row for row, piece in enumerate(flat) if piece is None]

    def _piece(self, owner: int) -> Piece:
        batch, row = self._batch, {}
        for column in self._columns:
            is_work = column in batch.work
            row[column] = (
                batch.work_of(column, owner)[0] if is_work else batch.tensors[column][owner]
            )
        shape = batch.slots[owner].layout.over(self._sweep.axes).shape
        if batch.program.formats.is_complex and self._sweep.axes:
            row, shape = {column: as_real(tensor) for column, tensor in row.items()}, (*shape, 2)
        return Piece(owner, row, shape)

    def _flattened(self, piece: Piece) -> Piece | None:
        shape, strides = layout = self._batch.slots[piece.owner].layout
        if self._batch.program.formats.is_complex:
            layout = Layout((*shape, 2), (*(2 * stride for stride in strides), 1))
        return pieces.flattened(piece, layout)

    def _with_blocks(self, piece: Piece) -> Piece:
        """The piece with its part of each array that has one number a block."""
        first = piece.first // BLOCK_SIZE
        cut, tensors = slice(first, first + blocks_in(prod(piece.shape))), self._batch.tensors
        parts = {column: tensors[column][piece.owner][cut] for column in self._per_block}
        return piece._replace(row=piece.row | parts)

    def _extent(self, piece: Piece) -> Extent:
        blocks = None
        if self._per_block:
            whole = self._batch.slots[piece.owner].layout
            layout = Layout(piece.shape, (1,)) if len(piece.shape) == 1 else whole
            blocks = Blocks.of(layout, self._device)
        return Extent(piece.shape, self._device, piece.first, blocks)

    def _apply(self, calls: Calls, portion: list[Piece]) -> None:
        if self._per_block:
            portion = list(map(self._with_blocks, portion))
        rows = [piece.row for piece in portion]
        if memory.home(self._batch.device) != self._batch.device:
            rows = [
                {column: tensor.to(self._device) for column, tensor in row.items()} for row in rows
            ]
        outputs = calls.run(rows, list(map(self._extent, portion)))
        dim = {0: None, ROWS: -2, COLUMNS: -1}[self._sweep.along]
        for effect, values in zip(calls.effects, outputs, strict=True):
            if effect.op in REDUCTIONS:
                for piece, terms in zip(portion, values, strict=True):
                    result = pieces.reduce(effect.op, terms, dim if terms.dim() else None)
                    self._partials[effect].append((piece.owner, result))
                continue
            targets = [view_as(piece.row[effect.detail], effect.dtype) for piece in portion]
            if values[0] is not targets[0]:
                compat.copy_all(targets, list(map(self._unless_skipped, targets, values)))

    def _unless_skipped(self, old: Tensor, new: Tensor) -> Tensor:
        return new if self._skip is None else view_as(old, new.dtype).where(self._skip, new)

    def _finish(self, reduction: Instruction, partials: list[tuple[int, Tensor]]) -> None:
        batch, column = self._batch, reduction.detail[0]
        if share := batch.pipeline.shares.get(column):
            results = torch.stack([result for _, result in partials])
            batch.shares[share.position] = pieces.reduce("sum", results, None)
            return
        by_row = defaultdict[int, list[Tensor]](list)
        for row, result in partials:
            by_row[row].append(result)
        for row, some in by_row.items():
            by_row[row] = (
                some if len(some) == 1 else [pieces.reduce(reduction.op, torch.stack(some), None)]
            )
        targets = [batch.work_of(column, row)[0] for row in by_row]
        compat.copy_all(targets, [result for [result] in by_row.values()])


def _entry(row: int, coefficient: Tensor) -> Tensor:
    return coefficient[row] if coefficient.dim() else coefficient

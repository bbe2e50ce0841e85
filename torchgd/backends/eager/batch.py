"""Runs sweeps with torch's own operations."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchgd import compat
from torchgd.backends import memory, sparse
from torchgd.backends.batch import Batch, States
from torchgd.backends.eager import pieces
from torchgd.backends.eager.scalars import Scalars, is_readable, moved
from torchgd.backends.eager.sweeping import Pass
from torchgd.compiler.code import Instruction, select
from torchgd.compiler.columns import GRAD, PARAM, SEED
from torchgd.compiler.stages import Sweep
from torchgd.language import shapes


class EagerBatch(Batch):
    name = "eager"

    def begin(self, grads: list[Any], states: States) -> None:
        self.tensors = {GRAD: [grads[slot.index] for slot in self.slots]}
        for column in range(PARAM, self.program.width):
            self.tensors[column] = [slot.tensor(column, states) for slot in self.slots]
        self.named = [
            sparse.named_rows(
                slot.name, grad, grad.dtype, [self.tensors[c][row] for c in slot.moving]
            )
            for row, (slot, grad) in enumerate(zip(self.slots, self.tensors[GRAD], strict=True))
            if slot.sparse
        ]
        for column in self.pipeline.work:
            self.allocate(column)
        if self.slots[0].differentiable:
            self.shares = torch.zeros_like(self.shares)

    def run(self, sweep: Sweep, figures: Tensor) -> None:
        with torch.set_grad_enabled(self.slots[0].differentiable):
            prepare = sweep.code.prepare
            scalars = Scalars(prepare, partial(self._input, figures))
            kept = [scalars[i.args[0]] for i in select(prepare, "keep")]
            stores = {
                i.detail: scalars[i.args[0]]
                for i in select(prepare, "store")
                if i.detail in self.tensors
            }
            skip = None if sweep.skip is None else kept[0] != 0
            if skip is not None and (skip.is_cpu or self.slots[0].sparse):
                if skip.item():
                    return
                skip = None
            self.has_written[0] = sweep in self.pipeline.writes
            Pass(self, sweep, kept, skip).run()
            for column, value in stores.items():
                self._store_scalars(self.tensors[column], value)

    def end(self) -> None:
        self.tensors, self.work, self.named = {}, {}, []

    def _input(self, figures: Tensor, instruction: Instruction) -> Tensor:
        op, dtype, _, detail, _ = instruction
        if op == "figure":
            return figures[detail]
        if op == "checksum":
            grads = [named.values for named in self.named] or self.tensors[GRAD]
            return pieces.checksums(list(map(pieces.as_real, grads)))
        if op == "load" and detail in self.work:
            return self.work[detail].clone()
        if op == "load":
            return _vector(self.tensors[detail], dtype)
        if op == "number":
            return _vector(
                [self.numbers.values[slot.offset + detail] for slot in self.slots], dtype
            )
        if which := self.pipeline.sizes.get(detail):
            return _vector([shapes.size(which, slot.whole_shape) for slot in self.slots], dtype)
        return _vector([slot.seed if detail == SEED else slot.new for slot in self.slots], dtype)

    @staticmethod
    def _store_scalars(targets: list[Tensor], value: Tensor) -> None:
        value = moved(value, targets[0].device)
        compat.copy_all(targets, list(value.unbind()) if value.dim() else [value] * len(targets))


def _vector(numbers: list[Any], dtype: torch.dtype) -> Tensor:
    """A new tensor with a number for each parameter, or with one if they are plainly the same."""
    tensors = [number for number in numbers if isinstance(number, Tensor)]
    if all(map(is_readable, tensors)):
        plain = (
            [number.item() if isinstance(number, Tensor) else number for number in numbers]
            if tensors
            else numbers
        )
        if plain.count(plain[0]) == len(plain):
            return torch.scalar_tensor(float(plain[0]), dtype=dtype, device=memory.CPU)
        return torch.tensor(list(map(float, plain)), dtype=dtype, device=memory.CPU)
    device = memory.home(next(tensor.device for tensor in tensors if not is_readable(tensor)))
    if len(set(map(id, numbers))) == 1:
        return numbers[0].reshape(()).to(device, dtype, copy=True)
    parts = (n if isinstance(n, Tensor) else _vector([n], dtype) for n in numbers)
    return torch.stack([moved(part.reshape(()), device) for part in parts]).to(dtype)

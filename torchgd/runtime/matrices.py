"""The stage that calls a torch function on stacks of whole matrices."""

import sys
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from torchgd import compat
from torchgd.backends.batch import Batch
from torchgd.compiler.stages import Call
from torchgd.language.values import Value
from torchgd.runtime import sharding
from torchgd.runtime.slot import Slot


def stack_of(slot: Slot) -> tuple[Any, ...]:
    """Sorted by this, the parameters of a stack are neighbours."""
    return slot.offset, slot.whole_shape, slot.layout


def call(stage: Call, batch: Batch) -> None:
    first = 0
    for _, alike in groupby(batch.slots, lambda slot: stack_of(slot)[:-1]):
        slot, parts = batch.slots[first], []
        for _, members in groupby(alike, stack_of):  # nearly always one memory order
            parts.append(batch.work_of(stage.column, first, len(list(members))))
            first += len(parts[-1])
        with (
            torch.set_grad_enabled(slot.differentiable),
            torch.autocast(batch.device.type, enabled=False),
        ):
            stack = parts[0] if len(parts) == 1 else torch.cat(parts)
            result = _result(stage, stack, slot, batch.numbers.values)
            compat.copy_all(parts, list(result.split(list(map(len, parts)))))


def _result(stage: Call, stack: Tensor, slot: Slot, numbers: list[Any]) -> Tensor:
    def option(value: Value) -> Any:
        number = numbers[slot.offset + value.detail]
        return number.item() if isinstance(number, Tensor) else number

    if place := sharding.placement(slot.param):
        shards = (sharding.assemble(shard, slot.whole_shape, place) for shard in stack)
        stack = torch.stack([shard.full_tensor() for shard in shards])
    options = compat.pytree().tree_map_only(Value, option, stage.options)
    result = stage.function(stack.clone() if torch.is_grad_enabled() else stack, *options)
    if not isinstance(result, Tensor) or result.shape != stack.shape:
        got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(
            f"the function of ops.matrix must return a tensor of shape {tuple(stack.shape)} for "
            f"the stack with {slot.name}, not {got}"
        )
    if place:
        cut = sys.modules["torch.distributed.tensor"].distribute_tensor
        return torch.stack([cut(whole, *place, src_data_rank=None).to_local() for whole in result])
    # copy_ refuses a source that is another view of its target.
    is_view = result is not stack and result.untyped_storage() is stack.untyped_storage()
    return result.clone() if is_view else result

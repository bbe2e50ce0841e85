"""The stage that calls a torch function on stacks of whole matrices."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from math import prod
from typing import Any

import torch
from torch import Tensor

from torchgd import compat
from torchgd.backends.batch import Batch
from torchgd.compiler.stages import Call
from torchgd.language.values import Value
from torchgd.runtime import gathering, sharding
from torchgd.runtime.slot import Slot

# The most elements in a stack, unless one parameter has more. They bound the function's
# temporaries. A CPU gains from stacks that stay in its cache, and a GPU from few launches.
CPU_STACK_LIMIT = 2**20
STACK_LIMIT = 2**26


def stack_of(slot: Slot) -> tuple[Any, ...]:
    """Sorted by this, the parameters of a stack are nearly always neighbours."""
    return slot.whole_shape, slot.layout, slot.offset


def call(stage: Call, batch: Batch) -> None:
    """Replace each parameter's part of the stage's work array with the function's result."""
    with (
        torch.set_grad_enabled(batch.slots[0].differentiable),
        torch.autocast(batch.device.type, enabled=False),
    ):
        for rows, options in _stacks(stage, batch):
            slot, parts = batch.slots[rows[0]], list(_parts(batch, stage.column, rows))
            stack = parts[0] if len(parts) == 1 else torch.cat(parts)
            function = partial(_result, stage, options, slot)
            if sharding.is_sharded(slot.param):
                result = gathering.on_whole(function, stack, slot.param)
            else:
                result = function(stack)
            compat.copy_all(parts, list(result.split(list(map(len, parts)))))


def _stacks(stage: Call, batch: Batch) -> Iterator[tuple[list[int], tuple[Any, ...]]]:
    """The rows of each stack, which have one shape and equal options, and those options."""
    leaves, structure = compat.pytree().tree_flatten(stage.options)
    positions = [leaf.detail for leaf in leaves if isinstance(leaf, Value)]
    numbers = {
        offset: tuple(_plain(batch.numbers.values[offset + position]) for position in positions)
        for offset in {slot.offset for slot in batch.slots}
    }
    alike = defaultdict[tuple[Any, ...], list[int]](list)
    for row, slot in enumerate(batch.slots):
        alike[slot.whole_shape, numbers[slot.offset]].append(row)

    limit = CPU_STACK_LIMIT if batch.device.type == "cpu" else STACK_LIMIT
    ranks = gathering.sharers(batch.slots[0].param)
    for (shape, values), rows in alike.items():
        given = dict(zip(positions, values, strict=True))
        filled = [given[leaf.detail] if isinstance(leaf, Value) else leaf for leaf in leaves]
        options = compat.pytree().tree_unflatten(filled, structure)
        height = ranks * max(limit // max(prod(shape), 1), 1)
        for first in range(0, len(rows), height):
            yield rows[first : first + height], options


def _plain(number: Any) -> Any:
    return number.item() if hasattr(number, "item") else number


def _parts(batch: Batch, column: int, rows: list[int]) -> Iterator[Tensor]:
    """A view of the work array for each run of neighbours in one memory order."""
    runs = groupby(enumerate(rows), lambda at: (at[1] - at[0], batch.slots[at[1]].layout))
    for _, run in runs:
        (_, first), *others = run
        yield batch.work_of(column, first, 1 + len(others))


def _result(stage: Call, options: tuple[Any, ...], slot: Slot, stack: Tensor) -> Tensor:
    result = stage.function(stack.clone() if torch.is_grad_enabled() else stack, *options)
    if not isinstance(result, Tensor) or result.shape != stack.shape:
        got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(
            f"the function of ops.matrix must return a tensor of shape {tuple(stack.shape)} for "
            f"the stack with {slot.name}, not {got}"
        )
    # copy_ refuses a source that is another view of its target.
    is_view = result is not stack and result.untyped_storage() is stack.untyped_storage()
    return result.clone() if is_view else result

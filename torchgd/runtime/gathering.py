"""Running a function of whole matrices on a stack of their shards."""

import sys
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchgd.runtime import sharding

Function = Callable[[Tensor], Tensor]


class Cut(NamedTuple):
    """How one dimension of a mesh divides a stack's matrices."""

    group: Any
    dim: int  # of the stack
    widths: list[int]  # for each rank


def on_whole(function: Function, shards: Tensor, param: Any) -> Tensor:
    """This rank's shards of the function's result, for parameters that are placed as this one."""
    if (cuts := _cuts(param)) is not None:
        return _on_owners(function, shards, cuts)
    place = sharding.placement(param)
    wholes = [sharding.assemble(shard, param.shape, place).full_tensor() for shard in shards]
    cut = sys.modules["torch.distributed.tensor"].distribute_tensor
    results = function(torch.stack(wholes))
    return torch.stack([cut(whole, *place, src_data_rank=None).to_local() for whole in results])


def sharers(param: Tensor) -> int:
    """Among how many ranks `on_whole` shares out a stack."""
    cuts = _cuts(param) if sharding.is_sharded(param) else None
    return prod(len(cut.widths) for cut in cuts or ())


def _cuts(param: Any) -> list[Cut] | None:
    """In the order in which they were made. None if only DTensor knows where the elements lie."""
    shard, mesh = sys.modules["torch.distributed.tensor"].Shard, param.device_mesh
    cuts, shape = [], list(param.shape)
    for mesh_dim, how in enumerate(param.placements):
        if type(how) is shard:
            widths = _chunks(shape[how.dim], mesh.size(mesh_dim))
            shape[how.dim] = widths[mesh.get_local_rank(mesh_dim)]
            cuts.append(Cut(mesh.get_group(mesh_dim), 1 + how.dim % param.ndim, widths))
        elif not how.is_replicate():
            return None
    return cuts


def _on_owners(function: Function, stack: Tensor, cuts: list[Cut]) -> Tensor:
    """Undo the last cut by trading a piece of every matrix for all the pieces of a few."""
    if not len(stack):
        return stack
    if not cuts:
        return function(stack).to(stack.dtype)
    group, dim, widths = cuts[-1]
    owned = _chunks(len(stack), len(widths))
    mine = _resized(stack.shape, 0, owned[group.rank()])
    pieces = _exchange(stack.split(owned), [_resized(mine, dim, width) for width in widths], group)
    result = _on_owners(function, torch.cat(pieces, dim), cuts[:-1])
    shapes = [_resized(stack.shape, 0, count) for count in owned]
    return torch.cat(_exchange(result.split(widths, dim), shapes, group))


def _exchange(sent: Sequence[Tensor], shapes: list[tuple[int, ...]], group: Any) -> list[Tensor]:
    """Send each rank a tensor, and receive from each one of the given shape."""
    outgoing, sizes = torch.cat([tensor.flatten() for tensor in sent]), list(map(prod, shapes))
    incoming = outgoing.new_empty(sum(sizes))
    dist.all_to_all_single(incoming, outgoing, sizes, [tensor.numel() for tensor in sent], group)
    return [part.view(shape) for part, shape in zip(incoming.split(sizes), shapes, strict=True)]


def _chunks(length: int, ranks: int) -> list[int]:
    """DTensor's division: equal parts, rounded up, for as long as they last."""
    most = -(-length // ranks)
    return [min(most, max(length - rank * most, 0)) for rank in range(ranks)]


def _resized(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return *shape[:dim], size, *shape[dim + 1 :]

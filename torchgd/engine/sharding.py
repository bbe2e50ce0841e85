"""DTensor shards, and sums over the processes that hold parts of a model."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

ShardGroups = tuple[Any, ...]


def is_sharded(tensor: Tensor) -> bool:
    # A DTensor can exist only once its module, which is slow to import, has been.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def placement(tensor: Any) -> Any:
    return (tensor.device_mesh, tensor.placements) if is_sharded(tensor) else None


def local_gradient(param: Any, grad: Any) -> Tensor:
    """The part of the gradient that belongs to this process's part of the parameter."""
    if grad.placements != param.placements:
        grad = grad.redistribute(param.device_mesh, param.placements)
    return grad._local_tensor


def shard_groups(param: Any) -> ShardGroups:
    """The process groups over which a parameter is cut up rather than copied."""
    if not is_sharded(param):
        return ()
    cut = (dim for dim, how in enumerate(param.placements) if not how.is_replicate())
    return tuple(map(param.device_mesh.get_group, cut))


def sum_over_processes(sums: dict[ShardGroups, Tensor], norm_group: Any) -> Tensor:
    """Add up local sums so that every element of the model counts once."""
    group = dist.group.WORLD if norm_group == "world" else norm_group
    partial, complete = [sums.pop(())], []
    for groups in sorted(sums, key=lambda groups: [g.group_name for g in groups]):
        for shard_group in groups:
            dist.all_reduce(sums[groups], group=shard_group)
        covered = group is not None and any(_share_a_peer(group, g) for g in groups)
        (complete if covered else partial).append(sums[groups])
    total = sum(partial[1:], partial[0])
    if norm_group is not None:
        dist.all_reduce(total, group=group)
    return sum(complete, total)


def check_norm_group(norm_group: Any) -> Any:
    if norm_group in (None, "world") or isinstance(norm_group, dist.ProcessGroup):
        return norm_group
    raise ValueError(f'norm_group must be a process group or "world", not {norm_group!r}')


def group_name(norm_group: Any) -> str | None:
    """A process group cannot be pickled, but its name finds it again."""
    return getattr(norm_group, "group_name", norm_group)


def named_group(name: Any) -> Any:
    return name if name in (None, "world") else dist.distributed_c10d._resolve_process_group(name)


def collective_device(norm_group: Any) -> torch.device:
    """Where a process without parameters holds its part of a sum."""
    group = None if norm_group == "world" else norm_group
    return torch.device("cuda" if dist.get_backend(group) == "nccl" else "cpu")


def _share_a_peer(a: Any, b: Any) -> bool:
    return len({*dist.get_process_group_ranks(a)} & {*dist.get_process_group_ranks(b)}) > 1


def partitioner(optimizer: torch.optim.Optimizer) -> str | None:
    """The name of the wrapper, if any, that shows this optimizer only one rank's plain tensors.

    Call it while the optimizer is constructed: ZeRO leaves no mark but its frame on the stack.
    """
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return None
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_globals.get("__name__") == "torch.distributed.optim.zero_redundancy_optimizer":
            return "ZeroRedundancyOptimizer"
    params = (p for group in optimizer.param_groups for p in group["params"])
    if any(hasattr(p, "_is_flat_param") or hasattr(p, "_fsdp_flattened") for p in params):
        return "FullyShardedDataParallel"
    return None

"""DTensor shards, and sums over the processes that hold parts of a model."""

import sys
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class Spread(NamedTuple):
    """Where a DTensor lies."""

    ranks: frozenset[int]
    groups: tuple[Any, ...]  # the process groups over which it is cut up rather than copied

    def turn(self) -> tuple[list[str], list[int]]:
        """A sort key: every process must enter the collectives in the same order."""
        return [group.group_name for group in self.groups], sorted(self.ranks)


ShardGroups = Spread | tuple[()]  # empty for a plain tensor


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
    if not is_sharded(param):
        return ()
    mesh = param.device_mesh
    cut = (dim for dim, how in enumerate(param.placements) if not how.is_replicate())
    return Spread(frozenset(mesh.mesh.flatten().tolist()), tuple(map(mesh.get_group, cut)))


def sum_over_processes(sums: dict[ShardGroups, Tensor], norm_group: Any) -> Tensor:
    """Add up local sums so that every element of the model counts once."""
    group = dist.group.WORLD if norm_group == "world" else norm_group
    total = sums[()]
    for spread in sorted((key for key in sums if isinstance(key, Spread)), key=Spread.turn):
        part = sums[spread]
        for shard_group in spread.groups:
            dist.all_reduce(part, group=shard_group)
        if norm_group is not None:  # its members on this mesh all hold the same sum by now
            part = part / len(spread.ranks.intersection(dist.get_process_group_ranks(group)))
        total = total + part
    if norm_group is not None:
        dist.all_reduce(total, group=group)
    return total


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


def partitioner(optimizer: torch.optim.Optimizer) -> str | None:
    """The name of the wrapper, if any, that shows this optimizer only one rank's plain tensors.

    Call it while the optimizer is constructed: ZeRO leaves no mark but its frame on the stack.
    That is also the only chance to keep `norm_group` out of ZeRO's checkpoints.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return None
    if (zero := _enclosing_zero()) is not None:
        zero.register_state_dict_post_hook(_leave_out_norm_group)
        return "ZeroRedundancyOptimizer" if zero.world_size > 1 else None
    if dist.get_world_size() == 1:
        return None
    params = (p for group in optimizer.param_groups for p in group["params"])
    if any(hasattr(p, "_is_flat_param") or hasattr(p, "_fsdp_flattened") for p in params):
        return "FullyShardedDataParallel"
    return None


def _enclosing_zero() -> Any:
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_globals.get("__name__") == "torch.distributed.optim.zero_redundancy_optimizer":
            return frame.f_locals["self"]
    return None


def _leave_out_norm_group(zero: Any, state_dict: dict[str, Any]) -> None:
    """ZeRO saves its constructor's arguments, and a process group cannot be pickled."""
    for group in state_dict["param_groups"]:
        group.pop("norm_group", None)

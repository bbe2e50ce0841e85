"""DTensor shards, and sums over the processes that hold parts of a model."""

import sys
import traceback
from importlib import import_module
from math import inf, nan
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchgd import compat
from torchgd.backends.memory import PLAIN_TYPES
from torchgd.language.domains import ELEMENT, axis_of


class Spread(NamedTuple):
    """Where a DTensor lies."""

    ranks: frozenset[int]
    groups: tuple[Any, ...]  # the process groups over which it is cut up rather than copied

    def turn(self) -> tuple[list[str], list[int]]:
        """A sort key: every process must enter the collectives in the same order."""
        return [group.group_name for group in self.groups], sorted(self.ranks)


ShardGroups = Spread | tuple[()]  # empty for a plain tensor


def dtensor_class() -> Any:
    # A DTensor can exist only once its module, which is slow to import, has been.
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_sharded(tensor: Tensor) -> bool:
    return type(tensor) not in PLAIN_TYPES and isinstance(tensor, dtensor_class() or ())


def local(tensor: Any) -> Tensor:
    return compat.local_tensor(tensor) if is_sharded(tensor) else tensor


def placement(tensor: Any, axes: int = ELEMENT) -> Any:
    """Its mesh and placements, or those of a value that varies over only some of its axes."""
    if not is_sharded(tensor):
        return None
    if axes == ELEMENT:
        return tensor.device_mesh, tuple(tensor.placements)
    replicate = sys.modules["torch.distributed.tensor"].Replicate()
    hows = zip(tensor.placements, cut_axes(tensor), strict=True)
    return tensor.device_mesh, tuple(how if axis & axes else replicate for how, axis in hows)


def cut_axes(param: Any) -> tuple[int, ...]:
    """For each dimension of its mesh, the axis that it cuts, or 0."""
    hows = param.placements if is_sharded(param) else ()
    return tuple(
        axis_of(how.dim % param.ndim, param.ndim) if hasattr(how, "dim") else 0 for how in hows
    )


def shard_counts(param: Any) -> list[int]:
    """For each of its dimensions, the number of pieces that it is cut into."""
    counts = [1] * param.ndim
    for mesh_dim, how in enumerate(param.placements if is_sharded(param) else ()):
        if hasattr(how, "dim"):
            counts[how.dim] *= param.device_mesh.size(mesh_dim)
    return counts


def vector_placement(param: Any) -> Any:
    """The mesh and placements of a vector that has a part for each of the parameter's shards."""
    if not is_sharded(param):
        return None
    shard = sys.modules["torch.distributed.tensor"].Shard(0)
    return param.device_mesh, tuple(shard if hasattr(h, "dim") else h for h in param.placements)


def assemble(shard: Tensor, shape: tuple[int, ...], place: Any) -> Any:
    strides = torch.empty(shape, device="meta").stride()
    return dtensor_class().from_local(shard, *place, shape=torch.Size(shape), stride=strides)


def local_gradient(name: str, param: Any, grad: Any) -> Tensor:
    """The part of the gradient that belongs to this process's part of the parameter."""
    if not is_sharded(grad):
        raise ValueError(f"{name} is a DTensor, but its gradient is not")
    if grad.placements != param.placements:
        grad = grad.redistribute(param.device_mesh, param.placements)
    return compat.local_tensor(grad)


def combine(partial: Tensor, op: str, axes: int, param: Any) -> None:
    """Finish, in place, reductions over these axes of parameters sharded as this one is."""
    for dim in (dim for dim, axis in enumerate(cut_axes(param)) if axis & axes):
        group = param.device_mesh.get_group(dim)
        if op == "sum":
            partial.copy_(_all_reduce(partial, group))
        else:  # a collective's maximum may drop a NaN
            both = torch.stack([partial.nan_to_num(0, inf, -inf), partial.isnan()])
            largest, has_nan = _all_reduce(both, group, dist.ReduceOp.MAX)
            partial.copy_(largest.masked_fill(has_nan > 0, nan))


def is_counted_here(param: Any, axes: int) -> bool:
    """Of the shards that hold the same value over these axes, only the first adds it to a total."""
    cuts = enumerate(cut_axes(param))
    return not any(axis & ~axes and param.device_mesh.get_local_rank(dim) for dim, axis in cuts)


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
            part = _all_reduce(part, shard_group)
        if norm_group is not None:  # its members on this mesh all hold the same sum by now
            part = part / len(spread.ranks.intersection(dist.get_process_group_ranks(group)))
        total = total + part
    return total if norm_group is None else _all_reduce(total, group)


def _all_reduce(figures: Tensor, group: Any, op: Any = None) -> Tensor:
    op = dist.ReduceOp.SUM if op is None else op
    if figures.requires_grad:
        return import_module("torch.distributed.nn").all_reduce(figures, op, group)
    carried = figures.to(collective_device(group, figures.device), copy=True)
    dist.all_reduce(carried, op, group)
    return carried.to(figures.device)


def check_norm_group(norm_group: Any) -> Any:
    if norm_group in (None, "world") or isinstance(norm_group, dist.ProcessGroup):
        return norm_group
    raise ValueError(f'norm_group must be a process group or "world", not {norm_group!r}')


def group_name(norm_group: Any) -> str | None:
    """A process group cannot be pickled, but its name finds it again."""
    return getattr(norm_group, "group_name", norm_group)


def named_group(name: Any) -> Any:
    return name if name in (None, "world") else compat.process_group_named(name)


def collective_device(group: Any, wanted: torch.device | None) -> torch.device:
    """A device on which the group can communicate: `wanted`, if it can there.

    The group's backend does not tell: it may be "undefined", or one for each type of device.
    """
    pairs = dist.get_backend_config(None if group == "world" else group).split(",")
    backends = dict(pair.split(":") for pair in pairs)
    if wanted is not None and wanted.type in backends:
        return wanted
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator and backends.get(accelerator.type) not in (None, backends.get("cpu")):
        return torch.device(accelerator.type, torch.accelerator.current_device_index())
    return torch.device("cpu")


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
    return "FullyShardedDataParallel" if compat.is_flattened_by_fsdp1(params) else None


def _enclosing_zero() -> Any:
    zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", None)
    for frame, _ in traceback.walk_stack(None) if zero else ():
        if "self" in frame.f_code.co_varnames and isinstance(
            frame.f_locals.get("self"), zero or ()
        ):
            return frame.f_locals["self"]
    return None


def _leave_out_norm_group(zero: Any, state_dict: dict[str, Any]) -> None:
    """ZeRO saves its constructor's arguments, and a process group cannot be pickled."""
    for group in state_dict["param_groups"]:
        group.pop("norm_group", None)

"""Tensors of state: making them, for a first step and for a checkpoint alike, and checking them."""

from collections.abc import Mapping
from math import prod
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from torchgd.backends.memory import Layout
from torchgd.compiler.program import Program
from torchgd.language.domains import BLOCK, ELEMENT, blocks_in, shape_over
from torchgd.language.state import Entry
from torchgd.language.values import Value
from torchgd.runtime import sharding


def allocate(param: Tensor, entry: Entry, value: Any, scalar_device: torch.device) -> Tensor:
    """New memory for this entry of this parameter's state, with a tensor's values or a number."""
    dtype = dtype_of(param, entry)
    if not entry.axes:
        if isinstance(value, Tensor):
            return value.reshape(()).to(scalar_device, dtype, copy=True)
        return torch.scalar_tensor(float(value), dtype=dtype, device=scalar_device)
    if isinstance(value, Tensor) and value.layout != param.layout:
        return value.to(param.device, dtype, copy=True)
    if entry.domain & BLOCK:
        new = torch.empty(blocks_of(param), dtype=dtype, device=param.device)
        if place := _placement(param, entry):
            new = sharding.assemble(new, _shape(param, entry), place)
    elif entry.axes == ELEMENT:
        new = torch.empty_like(param, dtype=dtype)
    else:
        layout = layout_of(param, has_axes=True).over(entry.axes)
        new = torch.empty_strided(*layout, dtype=dtype, device=param.device)
        if place := sharding.placement(param, entry.axes):
            new = sharding.assemble(new, shape_over(entry.axes, param.shape), place)
    if isinstance(value, Tensor):
        return new.copy_(value)
    return new.fill_(complex(value, value) if dtype.is_complex else value)


def blocks_of(param: Tensor) -> int:
    """The blocks of its largest shard. Each shard has as many scales, so that they split evenly."""
    cuts = zip(param.shape, sharding.shard_counts(param), strict=True)
    largest = prod(-(-size // count) for size, count in cuts)
    return blocks_in(max(largest, sharding.local(param).numel()))


def dtype_of(param: Tensor, entry: Entry) -> torch.dtype:
    return entry.dtype.to_complex() if entry.axes and param.is_complex() else entry.dtype


def layout_of(param: Tensor, has_axes: bool) -> Layout:
    """The order in which a step takes the local elements."""
    local = sharding.local(param)
    # Processes add up each other's rows and columns, so they must agree on their order.
    if local.layout != torch.strided or (has_axes and local is not param):
        local = torch.empty(local.shape, device="meta")
    return Layout.of(local)


def start_of(entry: Entry, program: Program, group: Mapping[str, Any]) -> float:
    if isinstance(entry.start, str):
        return program.rule.defaults[entry.start]
    if not isinstance(start := entry.start, Value):
        return start
    if start.op == "constant":
        return start.detail
    numbers: Any = program.reads.numbers_of(group)
    option = numbers[start.detail]
    return option.item() if isinstance(option, Tensor) else option


def check_entry(name: str, param: Tensor, entry: Entry, value: Any) -> None:
    """Refuse a value that cannot be this entry of this parameter's state."""
    subject = f"state {entry.name!r} of {name}"
    if not entry.axes:
        if not (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)):
            raise ValueError(f"{subject} must be a single number")
    elif not isinstance(value, Tensor):
        raise ValueError(f"{subject} must be a tensor, not {type(value).__name__}")
    elif value.shape != _shape(param, entry):
        raise ValueError(
            f"{subject} has shape {tuple(value.shape)}, but the parameter has {tuple(param.shape)}"
        )
    elif entry.domain & BLOCK and value.dtype != entry.dtype:
        raise ValueError(f"{subject} is {value.dtype}, but scales are {entry.dtype}")
    elif value.is_complex() != param.is_complex():
        raise ValueError(f"{subject} is {value.dtype}, but the parameter is {param.dtype}")
    elif sharding.placement(value) != _placement(param, entry):
        raise ValueError(f"{subject} is not sharded as the parameter is")


def _shape(param: Tensor, entry: Entry) -> tuple[int, ...]:
    if entry.domain & BLOCK:
        return (blocks_of(param) * prod(sharding.shard_counts(param)),)
    return param.shape if entry.axes == ELEMENT else shape_over(entry.axes, param.shape)


def _placement(param: Tensor, entry: Entry) -> Any:
    if entry.domain & BLOCK:
        return sharding.vector_placement(param)
    return sharding.placement(param, entry.axes)

"""One parameter as the engine sees it: its program, its backend and its state."""

from collections.abc import Iterator, Mapping
from functools import reduce
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchgd.engine import memory, placement, sharding, storage
from torchgd.engine.graph import lift
from torchgd.engine.program import LOW_BITS, Formats, Program, Programs
from torchgd.engine.signals import Guards
from torchgd.engine.tracing import Entry

Groups = list[dict[str, Any]]


class Context(NamedTuple):
    """What all of an optimizer's slots have in common."""

    programs: Programs
    guards: Guards
    # By a parameter's id, so that it keeps its place on the steps when it has no gradient.
    last_gradients: dict[int, tuple[torch.dtype, torch.layout]]


def parameters(groups: Groups) -> Iterator[tuple[str, dict[str, Any], Tensor]]:
    """Each parameter with the name that messages give it, and its group."""
    for number, group in enumerate(groups):
        names = group.get("param_names", ())
        for i, param in enumerate(group["params"]):
            yield (names[i] if i < len(names) else f"group {number} parameter {i}"), group, param


def find_program(
    context: Context,
    group: Mapping[str, Any],
    dtype: torch.dtype,
    state: Mapping[str, Any],
    grad_dtype: torch.dtype | None = None,
) -> Program:
    """The program for a parameter of this dtype whose state, if it has any, loses no precision."""
    programs, guards, _ = context
    real, grad_dtype = dtype.to_real(), grad_dtype or dtype
    default = torch.float32 if real == torch.float16 else real  # fp16 moments would underflow
    step = state.get("step")
    counter = step.dtype if isinstance(step, Tensor) else torch.get_default_dtype()
    counter = counter if counter == torch.float64 else torch.float32
    asked = None if dtype.is_complex else storage.parse_state_dtype(group.get("state_dtype"))
    formats = Formats(real, grad_dtype.to_real(), asked or default, counter, dtype.is_complex)
    program = programs.find(group, formats, guards)
    if asked is None:
        held = (state.get(e.name) for e in program.entries if e.per_element and not e.wide)
        dtypes = (t.dtype.to_real() for t in held if isinstance(t, Tensor))
        widest = reduce(torch.promote_types, dtypes, default)
        if widest != default:
            return programs.find(group, formats._replace(state=widest), guards)
    return program


def check_entry(name: str, param: Tensor, entry: Entry, value: Any) -> None:
    """Refuse a value that cannot be this entry of this parameter's state."""
    subject = f"state {entry.name!r} of {name}"
    if not entry.per_element:
        if not (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)):
            raise ValueError(f"{subject} must be a single number")
    elif not isinstance(value, Tensor):
        raise ValueError(f"{subject} must be a tensor, not {type(value).__name__}")
    elif value.shape != param.shape:
        raise ValueError(
            f"{subject} has shape {tuple(value.shape)}, but the parameter has {tuple(param.shape)}"
        )
    elif value.is_complex() != param.is_complex():
        raise ValueError(f"{subject} is {value.dtype}, but the parameter is {param.dtype}")
    elif sharding.placement(value) != sharding.placement(param):
        raise ValueError(f"{subject} is not sharded as the parameter is")


class Slot:
    """Constructing one checks the parameter and its state, and changes nothing."""

    def __init__(
        self,
        name: str,
        index: int,
        param: Tensor,
        group: dict[str, Any],
        state: Mapping[str, Any],
        context: Context,
    ) -> None:
        self.name, self.index, self.param, self.group = name, index, param, group
        grad, local = param.grad, sharding.local(param)
        if grad is not None:
            context.last_gradients[id(param)] = (grad.dtype, grad.layout)
        usual = (param.dtype, param.layout)
        self.grad_dtype, self.grad_layout = context.last_gradients.get(id(param), usual)
        self.sparse = self.grad_layout != param.layout
        self._rule = context.programs.rule
        self.differentiable = bool(self._rule.defaults.get("differentiable"))
        self._check_kinds()
        self.program = find_program(context, group, param.dtype, state, self.grad_dtype)

        tensors = {"": local}
        for entry in self.program.entries:
            if (value := state.get(entry.name)) is not None:
                check_entry(name, param, entry, value)
                if entry.per_element and value.device != param.device:
                    raise ValueError(
                        f"state {entry.name!r} of {name} is on {value.device}, "
                        f"but the parameter is on {param.device}"
                    )
                if isinstance(value, Tensor) and not value.is_sparse:
                    tensors[entry.name] = sharding.local(value)
        for key, tensor in tensors.items():
            if memory.is_plain(tensor) and (fault := memory.fault_of(tensor)):
                raise RuntimeError(f"{f'state {key!r} of {name}' if key else name} {fault}")

        self.lacks_state = any(state.get(e.name) is None for e in self.program.entries)
        self.has_sparse_state = any(getattr(v, "is_sparse", False) for v in state.values())
        self.is_new = any(state.get(e.name) is None for e in self._marks_of_age())
        options = {"differentiable": True} if self.differentiable else group
        self.obstacle = placement.obstacle(options, list(tensors.values()), self.sparse)
        self.strides = () if self.obstacle else memory.dense_strides(local)
        self.overlaps = False

    @property
    def backend(self) -> str:
        return "eager" if self.obstacle else placement.KERNELS[self.param.device.type]

    @property
    def reason(self) -> str:
        if self.obstacle:
            return self.obstacle
        local = sharding.local(self.param)
        kind = f"{'dense' if local is self.param else 'local shard of a'} {local.dtype} tensor"
        return kind if memory.lies_as(local, self.strides) else "strided view, through a dense copy"

    def mark_overlapping(self) -> None:
        self.overlaps, self.obstacle = True, "shares memory with another parameter or state"

    def written(self, state: Mapping[str, Any]) -> list[Tensor]:
        """The plain tensors that a step writes."""
        held = (self.param, *(state.get(entry.name) for entry in self.program.entries))
        tensors = (sharding.local(t) for t in held if isinstance(t, Tensor))
        return list(filter(memory.is_plain, tensors))

    def complete(self, state: Mapping[str, Any]) -> dict[str, Tensor]:
        """The entries to create or convert so that the program can run on this state."""
        changes = {}
        for entry in self.program.entries:
            old = state.get(entry.name)
            new = self._buffer(entry, old) if entry.per_element else self._scalar(entry, old)
            if new is not old:
                changes[entry.name] = new
        return changes

    def _buffer(self, entry: Entry, old: Tensor | None) -> Tensor:
        param = self.param
        dtype = entry.dtype.to_complex() if param.is_complex() else entry.dtype
        if old is None:
            if entry.follows_gradient and self.sparse:
                grad: Any = param.grad
                indices, values = grad._indices()[:, :0], grad._values()[:0].to(dtype)
                return torch.sparse_coo_tensor(
                    indices, values, param.shape, device=param.device, check_invariants=False
                )
            start = self._start(entry)
            return torch.full_like(
                param, complex(start, start) if dtype.is_complex else start, dtype=dtype
            )
        if old.is_sparse and not (self.sparse or param.is_sparse):
            old = old.to_dense()
        if old.dtype != dtype or self._is_worth_reordering(old):
            return (
                old.to(dtype) if self.obstacle else torch.empty_like(param, dtype=dtype).copy_(old)
            )
        return old

    def _is_worth_reordering(self, buffer: Tensor) -> bool:
        """A view, or memory that other processes share, stays where it is."""
        if self.obstacle or sharding.is_sharded(buffer) or memory.lies_as(buffer, self.strides):
            return False
        return buffer._base is None and not (buffer.is_cpu and buffer.is_shared())

    def _scalar(self, entry: Entry, old: Any) -> Tensor:
        # Eager steps count on the host, as torch.optim's do, unless the device decides the step.
        decides = self.group.get("capturable") or self.program.needs_signals
        on_device = self.param.is_cuda and (decides or not self.obstacle)
        device = self.param.device if on_device else torch.device("cpu")
        if isinstance(old, Tensor):
            return old.to(device, entry.dtype)
        start = self._start(entry) if old is None else old
        return torch.full((), start, dtype=entry.dtype, device=device)

    def _start(self, entry: Entry) -> float:
        if isinstance(entry.start, str):
            return self._rule.defaults[entry.start]
        start = lift(entry.start)
        if start.op == "constant":
            return start.detail
        numbers: Any = self.program.reads.numbers_of(self.group)
        option = numbers[start.detail]
        return option.item() if isinstance(option, Tensor) else option

    def _marks_of_age(self) -> list[Entry]:
        """The rule's own state if it has any: a counter or low bits can come before or after it."""
        entries = self.program.entries
        return [e for e in entries if e.name not in ("step", LOW_BITS)] or entries

    def _check_kinds(self) -> None:
        param, rule = self.param, self._rule
        if not {param.dtype.to_real(), self.grad_dtype.to_real()} <= storage.FORMATS:
            raise TypeError(
                f"{self.name} is {param.dtype} with a {self.grad_dtype} gradient; "
                "a step needs float64, float32, bfloat16, float16 or complex values"
            )
        if self.differentiable and param.is_leaf and param.requires_grad:
            raise RuntimeError(
                f"{self.name} is a leaf that requires grad, which a differentiable step cannot "
                "change in place; optimize its clone()"
            )
        if self.grad_dtype.is_complex != param.is_complex():
            raise TypeError(f"{self.name} is {param.dtype}, but its gradient is {self.grad_dtype}")
        if self.grad_layout != torch.strided and not rule.takes_sparse:
            raise RuntimeError(
                f"{rule.name} does not support sparse gradients{rule.sparse_advice} ({self.name})"
            )
        if self.grad_layout != torch.strided and self.group.get("weight_decay"):
            raise RuntimeError(
                f"weight_decay option is not compatible with sparse gradients ({self.name})"
            )

"""Runs code with torch's own operations, for tensors that no kernel can take."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from torchgd.engine.code import Code, Instruction, single
from torchgd.engine.graph import Value

# For each table column, a tensor: of one parameter, or of a slice of it.
Row: TypeAlias = dict[int, Tensor]

FOREACH = {"add", "sub", "mul", "div", "neg", "abs", "sqrt", "sign", "maximum", "minimum", "lerp"}
OPERATORS: dict[str, Callable[..., Any]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
}


class Evaluation:
    """Code, bound to the per-tensor values that some parameters have in common.

    `inputs` gives the tensor for each number, signal, field and 0-dim state.
    """

    def __init__(self, code: Code, inputs: Callable[[Instruction], Tensor] | None = None) -> None:
        self._code, self._inputs = code, inputs
        self._scalars: dict[int, Tensor] = {}
        self._on_host: dict[int, Any] = {}
        self._elements: dict[int, list[Tensor]] = {}

    def scalar(self, position: int) -> Tensor:
        if position not in self._scalars:
            instruction = self._code[position]
            if instruction.op == "constant":
                value = torch.scalar_tensor(
                    instruction.detail, dtype=instruction.dtype, device="cpu"
                )
            elif (
                instruction.op == "where" and (known := self.known(instruction.args[0])) is not None
            ):
                value = self.scalar(instruction.args[1 if known else 2])
            elif instruction.args:
                value = _function(instruction)(*map(self.scalar, instruction.args))
            else:
                assert self._inputs is not None
                value = self._inputs(instruction)
            self._scalars[position] = value
        return self._scalars[position]

    def known(self, position: int) -> Any:
        """The value as a Python number, if reading it neither waits nor loses a derivative."""
        if position not in self._on_host:
            number = None
            if not self._code[position].per_element:
                value = self.scalar(position)
                number = value.item() if value.is_cpu and not value.requires_grad else None
            self._on_host[position] = number
        return self._on_host[position]

    def results(
        self, rows: Sequence[Row], start: int = 0
    ) -> Iterator[tuple[Instruction, list[Tensor]]]:
        """Each per-element store or sum with its values. `start` is the first element's index."""
        self._rows, self._start = rows, start
        effects = [i for i in self._code if i.per_element and i.op in ("store", "sum")]
        values = [self._list(effect.args[0]) for effect in effects]
        # A value that is stored unchanged still lies in a tensor about to be overwritten.
        loaded = {id(self._elements.get(p)) for p, i in enumerate(self._code) if i.op == "load"}
        values = [[t.clone() for t in v] if id(v) in loaded else v for v in values]
        self._elements, self._rows = {}, ()
        return zip(effects, values, strict=True)

    def _list(self, position: int) -> list[Tensor]:
        if position not in self._elements:
            if self._code[position].per_element:
                self._elements[position] = self._compute(self._code[position])
            else:
                self._elements[position] = [self.scalar(position)] * len(self._rows)
        return self._elements[position]

    def _compute(self, instruction: Instruction) -> list[Tensor]:
        op, dtype, args, column, _ = instruction
        if op == "load":
            tensors = [row[column] for row in self._rows]
            if torch.is_grad_enabled():  # autograd may need what the step is about to overwrite
                return [tensor.clone() for tensor in tensors]
            return [view_as(tensor, dtype) for tensor in tensors]
        if op == "index":
            return [_indices(next(iter(row.values())), self._start) for row in self._rows]
        if op == "where" and (known := self.known(args[0])) is not None:
            return self._list(args[1 if known else 2])
        if op in ("add", "sub") and (fused := self._fuse(instruction)) is not None:
            return fused
        if op == "mul" and (factor := self.known(args[0])) is not None:
            tensors = self._list(args[1])
            return tensors if factor == 1 else self._call("mul", tensors, factor)
        if op in FOREACH and all(self._code[arg].per_element for arg in args):
            return self._call(op, *map(self._list, args))
        if op in ("add", "lerp") and (last := self.known(args[-1])) is not None:
            return self._call(op, *map(self._list, args[:-1]), last)
        return list(map(_function(instruction), *map(self._list, args)))

    def _fuse(self, instruction: Instruction) -> list[Tensor] | None:
        """x ± k·y, x ± k·y·z and x ± k·y/z as one operation each, as torch.optim writes them."""
        base, term = instruction.args
        sign, outer = (1 if instruction.op == "add" else -1), self._code[term]
        if not (self._code[base].per_element and instruction.dtype.is_floating_point):
            return None
        if (factor := self._factor(term)) is not None:
            scaled = self._list(outer.args[1])
            return self._call("add", self._list(base), scaled, alpha=sign * factor)
        if outer.op in ("mul", "div") and (factor := self._factor(outer.args[0])) is not None:
            operands = (base, self._code[outer.args[0]].args[1], outer.args[1])
            return self._call(f"addc{outer.op}", *map(self._list, operands), value=sign * factor)
        return None

    def _factor(self, position: int) -> float | None:
        product = self._code[position]
        if product.op == "mul" and product.per_element:
            return self.known(product.args[0])
        return None

    def _call(self, name: str, *args: Any, **kwargs: Any) -> list[Tensor]:
        if len(self._rows) > 1:
            return list(getattr(torch, f"_foreach_{name}")(*args, **kwargs))
        single = (arg[0] if isinstance(arg, list) else arg for arg in args)
        return [getattr(torch, name)(*single, **kwargs)]


def evaluate(value: Value, signals: Tensor) -> Tensor:
    """A figure of the whole step, as the kernels compute it."""
    code = single(value)
    return Evaluation(code, lambda signal: signals[signal.detail]).scalar(code[-1].args[0])


def view_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def _function(instruction: Instruction) -> Callable[..., Tensor]:
    if instruction.op == "cast":
        return lambda tensor: tensor.to(instruction.dtype)
    if instruction.op == "bitcast":
        return lambda tensor: tensor.view(instruction.dtype)
    return OPERATORS.get(instruction.op) or getattr(torch, instruction.op)


def _indices(like: Tensor, start: int) -> Tensor:
    indices = torch.arange(start, start + like.numel(), device=like.device)
    return indices.to(torch.int32).view(like.shape)

"""Runs code with torch's own operations, for tensors that no kernel can take."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchgd.engine.code import Code, Instruction, single
from torchgd.engine.graph import Value

# For each table column, a tensor: of one parameter, or of a slice of it.
Row: TypeAlias = dict[int, Tensor]

# These have in-place and `_foreach_` forms.
FOREACH = {"add", "sub", "mul", "div", "neg", "abs", "sqrt", "sign", "lerp"}
OPERATORS: dict[str, Callable[..., Any]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
}


class Scalars:
    """The values of some code that are computed once a tensor, each when it is first asked for.

    `inputs(instruction)` gives the tensor for each number, signal, field and 0-dim state.
    """

    def __init__(self, code: Code, inputs: Any = None) -> None:
        self.code, self._inputs = code, inputs
        self._values: dict[int, Tensor] = {}

    def __getitem__(self, position: int) -> Tensor:
        if position not in self._values:
            op, dtype, args, detail, _ = instruction = self.code[position]
            if op == "constant":
                value = torch.scalar_tensor(detail, dtype=dtype, device="cpu")
            elif op == "where" and (known := self.known(args[0])) is not None:
                value = self[args[1 if known else 2]]
            elif args:
                value = _function(instruction)(*(self[arg] for arg in args))
            else:
                value = self._inputs(instruction)
            self._values[position] = value
        return self._values[position]

    def known(self, position: int) -> Any:
        """The value as a Python number, if reading it neither waits nor loses a derivative."""
        if self.code[position].per_element:
            return None
        value = self[position]
        return value.item() if value.is_cpu and not value.requires_grad else None


class Result(int):
    """As an operand, the result of an earlier call."""


class Call(NamedTuple):
    function: str | Callable[..., Tensor]  # a name stands for torch's function with all its forms
    operands: tuple[Any, ...]
    keywords: dict[str, Any]


class Schedule:
    """The torch calls that do the code's work on elements, as torch.optim would write them.

    Choices that the scalars decide are made, products are folded into sums, and a call writes
    over its first operand when nothing needs that again. With `in_place`, a parameter or its
    state counts as such an operand.
    """

    def __init__(self, scalars: Scalars, in_place: bool = False) -> None:
        self._scalars, self._code = scalars, scalars.code
        self._calls: list[Call] = []
        self._placed: dict[int, Any] = {}
        self._loads: dict[Result, int] = {}
        self.effects = [i for i in self._code if i.per_element and i.op in ("store", "sum")]
        self._outputs = [self._output(effect) for effect in self.effects]
        self._overwrites = set() if torch.is_grad_enabled() else self._free_operands(in_place)

    @property
    def is_linear(self) -> bool:
        return all(
            call.function in ("load", "add", "sub", "neg") or self._scales(call)
            for call in self._calls
        )

    def run(self, rows: Sequence[Row], start: int = 0) -> list[list[Tensor]]:
        """For each of `effects`, its value in each row. `start` is the first element's index."""
        results: list[list[Tensor]] = []
        for position, (function, operands, keywords) in enumerate(self._calls):
            args: list[Any] = [results[x] if type(x) is Result else x for x in operands]
            if function == "load":
                result = [_load(row[args[0]], args[1]) for row in rows]
            elif isinstance(function, str):
                name = f"{function}_" if position in self._overwrites else function
                if len(rows) > 1:
                    result = list(getattr(torch, f"_foreach_{name}")(*args, **keywords) or args[0])
                else:
                    first, *rest = (arg[0] if isinstance(arg, list) else arg for arg in args)
                    result = [getattr(first, name)(*rest, **keywords)]
            else:
                args += [start] * (function is _ramp)
                columns = (arg if isinstance(arg, list) else [arg] * len(rows) for arg in args)
                result = list(map(function, *columns))
            results.append(result)
        return [results[output] for output in self._outputs]

    def _output(self, effect: Instruction) -> Result:
        value = self._place(effect.args[0])
        # What is stored unchanged would otherwise lie in a tensor about to be overwritten.
        return self._call(torch.clone, value) if value in self._loads else value

    def _place(self, position: int) -> Any:
        """The operand for an instruction's value."""
        if not self._code[position].per_element:
            return self._scalars[position]
        if position not in self._placed:
            self._placed[position] = self._schedule(self._code[position])
        return self._placed[position]

    def _schedule(self, instruction: Instruction) -> Result:
        op, dtype, args, column, _ = instruction
        known = self._scalars.known
        if op == "load":
            self._loads[load := self._call("load", column, dtype)] = column
            return load
        if op == "flush":  # three more passes would cost more than subnormals do
            return self._place(args[0])
        if op == "ramp":
            return self._call(_ramp, self._any_load(), *map(self._place, args))
        if op == "where" and (condition := known(args[0])) is not None:
            chosen = self._place(args[1 if condition else 2])
            return chosen if type(chosen) is Result else self._call(_fill, self._any_load(), chosen)
        if op in ("add", "sub") and (folded := self._fold(instruction)) is not None:
            return folded
        if op == "mul" and (factor := known(args[0])) is not None:
            elements = self._place(args[1])
            return elements if factor == 1 else self._call("mul", elements, factor)
        if op in FOREACH and all(self._code[arg].per_element for arg in args[:-1]):
            last = self._place(args[-1]) if known(args[-1]) is None else known(args[-1])
            if not isinstance(last, Tensor):
                return self._call(op, *map(self._place, args[:-1]), last)
        return self._call(_function(instruction), *map(self._place, args))

    def _fold(self, instruction: Instruction) -> Result | None:
        """x ± k·y, x ± k·y·z and x ± k·y/z as one call each."""
        base, term = instruction.args
        sign, outer = (1 if instruction.op == "add" else -1), self._code[term]
        if not (self._code[base].per_element and instruction.dtype.is_floating_point):
            return None
        if (factor := self._factor(term)) is not None:
            scaled = self._place(outer.args[1])
            return self._call("add", self._place(base), scaled, alpha=sign * factor)
        if outer.op in ("mul", "div") and (factor := self._factor(outer.args[0])) is not None:
            y, z = self._place(self._code[outer.args[0]].args[1]), self._place(outer.args[1])
            if type(z) is Result:
                return self._call(f"addc{outer.op}", self._place(base), y, z, value=sign * factor)
        return None

    def _factor(self, position: int) -> float | None:
        product = self._code[position]
        is_scaling = product.op == "mul" and product.per_element
        return self._scalars.known(product.args[0]) if is_scaling else None

    def _any_load(self) -> Result:
        loads = (p for p, i in enumerate(self._code) if i.op == "load" and i.per_element)
        return self._place(next(loads))

    def _call(self, function: Any, *operands: Any, **keywords: Any) -> Result:
        self._calls.append(Call(function, operands, keywords))
        return Result(len(self._calls) - 1)

    def _scales(self, call: Call) -> bool:
        return call.function == "mul" and type(call.operands[1]) is not Result

    def _free_operands(self, in_place: bool) -> set[int]:
        """The calls that may write over their first operand."""
        column_of = {out: e.detail for out, e in zip(self._outputs, self.effects, strict=True)}
        views = {p for p, call in enumerate(self._calls) if call.function is _bitcast}
        needed = {*self._outputs, *views, *(self._calls[view].operands[0] for view in views)}
        free = set()
        for position, (function, operands, _) in reversed(list(enumerate(self._calls))):
            first = operands[0]
            if isinstance(function, str) and function != "load" and first not in needed:
                column = column_of[first] = column_of.get(Result(position))
                if first not in self._loads or (in_place and self._loads[first] == column):
                    free.add(position)
            needed.update(operand for operand in operands if type(operand) is Result)
        return free


def evaluate(value: Value, signals: Tensor) -> Tensor:
    """A figure of the whole step, as the kernels compute it."""
    code = single(value)
    return Scalars(code, lambda signal: signals[signal.detail])[code[-1].args[0]]


def view_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def _function(instruction: Instruction) -> Callable[..., Tensor]:
    if instruction.op == "cast":
        return lambda tensor: tensor.to(instruction.dtype)
    if instruction.op == "bitcast":
        return _bitcast
    if instruction.op in ("where", "lerp"):
        return lambda *operands: getattr(torch, instruction.op)(*_on_one_device(operands))
    return OPERATORS.get(instruction.op) or getattr(torch, instruction.op)


def _on_one_device(operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """Make the host's scalars anew on the device: copying them there would wait for it."""
    device = next((operand.device for operand in operands if not operand.is_cpu), None)
    if device is None:
        return operands
    return [torch.empty_like(x, device=device).fill_(x) if x.is_cpu else x for x in operands]


def _load(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # Autograd may need what the step is about to overwrite.
    return tensor.clone() if torch.is_grad_enabled() else view_as(tensor, dtype)


def _bitcast(tensor: Tensor) -> Tensor:
    return tensor.view(torch.int32 if tensor.is_floating_point() else torch.float32)


def _fill(like: Tensor, value: Tensor) -> Tensor:
    return torch.empty_like(like, dtype=value.dtype).fill_(value)


def _ramp(like: Tensor, first: Tensor, rise: Tensor, start: int) -> Tensor:
    indices = torch.arange(start, start + like.numel(), device=like.device)
    return first + rise * indices.to(torch.int32).view(like.shape)

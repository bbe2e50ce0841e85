"""A sweep's work on elements, as calls of torch's."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchgd import compat
from torchgd.backends.eager.scalars import Scalars, bitcast, function_of
from torchgd.compiler.code import REDUCTIONS, STORES, Instruction

# For each column of the table, a tensor: of one parameter, of a slice of it, or of several joined.
Row: TypeAlias = dict[int, Tensor]

# These have in-place forms, and forms that take lists.
METHODS = {"add", "sub", "mul", "div", "neg", "abs", "sqrt", "sign", "lerp"}


class Extent(NamedTuple):
    """The elements that a row holds."""

    shape: Sequence[int]
    device: torch.device
    first: int | Tensor = 0  # the position of the first in its parameter, or each one's offset
    blocks: Any = None  # its Blocks, if the code has any


class Result(int):
    """As an operand, the result of an earlier call."""


EXTENT = Result(-1)


class Operation(NamedTuple):
    function: str | Callable[..., Tensor]  # a name stands for torch's function with all its forms
    operands: tuple[Any, ...]
    keywords: dict[str, Any]


class Calls:
    """The torch calls that do the code's work on elements, as torch.optim would write them.

    Choices that the scalars decide are made, products are folded into sums, and a call writes
    over its first operand when nothing needs that again. With `in_place`, a parameter or its
    state counts as such an operand.
    """

    def __init__(self, scalars: Scalars, in_place: bool = False) -> None:
        self._scalars, self._code = scalars, scalars.code
        self._calls: list[Operation] = []
        self._placed: dict[int, Any] = {}
        self._loads: dict[Result, int] = {}
        self.effects = [i for i in self._code if i.per_element and i.op in (*STORES, *REDUCTIONS)]
        self._outputs = [self._output(effect) for effect in self.effects]
        self._overwrites = set() if torch.is_grad_enabled() else self._free_operands(in_place)
        last = {
            x: i for i, call in enumerate(self._calls) for x in call.operands if type(x) is Result
        }
        self._last_uses: list[list[int]] = [[] for _ in self._calls]
        for result in last.keys() - {EXTENT, *self._outputs}:
            self._last_uses[last[result]].append(result)

    @property
    def takes_lists(self) -> bool:
        """Whether the number of calls is the same for any number of rows."""
        return all(isinstance(call.function, str) for call in self._calls)

    def run(self, rows: Sequence[Row], extents: list[Extent]) -> list[list[Tensor]]:
        """For each of `effects`, what it stores or reduces in each row."""
        results: dict[int, list[Any]] = {EXTENT: extents}
        for position, (function, operands, keywords) in enumerate(self._calls):
            args: list[Any] = [results[x] if type(x) is Result else x for x in operands]
            if function == "load":
                results[position] = [_load(row[args[0]], args[1]) for row in rows]
            elif isinstance(function, str):
                name = f"{function}_" if position in self._overwrites else function
                results[position] = _call_method(name, args, keywords)
            else:
                results[position] = [function(*row) for row in _by_row(args, len(rows))]
            for spent in self._last_uses[position]:
                del results[spent]
        return [results[output] for output in self._outputs]

    def _output(self, effect: Instruction) -> Result:
        if effect.op in REDUCTIONS:
            return self._call(_product, *map(self._place, effect.args))
        value = self._place(effect.args[0])
        if effect.op == "block_store":
            return self._call(_block_maxima, EXTENT, value)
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
        if op == "gather":
            self._loads[
                load := self._call(_expand, EXTENT, self._call("load", column[0], dtype))
            ] = column[0]
            return load
        if op == "block_load":
            return self._call(_over_blocks, EXTENT, self._call("load", column, dtype))
        if op == "block_max":
            maxima = self._call(_block_maxima, EXTENT, self._place(args[0]))
            return self._call(_over_blocks, EXTENT, maxima)
        if op == "broadcast":
            return self._spread(self._place(args[0]))
        if op == "flush":  # three more passes would cost more than subnormals do
            return self._place(args[0])
        if op == "ramp":
            return self._call(_ramp, EXTENT, *map(self._place, args))
        if op == "where" and (condition := known(args[0])) is not None:
            return self._spread(self._place(args[1 if condition else 2]))
        if op in ("add", "sub") and (folded := self._fold(instruction)) is not None:
            return folded
        if op == "mul" and (factor := known(args[0])) is not None:
            elements = self._place(args[1])
            return elements if factor == 1 else self._call("mul", elements, factor)
        if op in METHODS and all(self._code[arg].per_element for arg in args[:-1]):
            last = self._place(args[-1]) if known(args[-1]) is None else known(args[-1])
            if not isinstance(last, Tensor):
                return self._call(op, *map(self._place, args[:-1]), last)
        return self._call(function_of(instruction), *map(self._place, args))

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

    def _spread(self, operand: Any) -> Result:
        return operand if type(operand) is Result else self._call(_fill, EXTENT, operand)

    def _call(self, function: Any, *operands: Any, **keywords: Any) -> Result:
        self._calls.append(Operation(function, operands, keywords))
        return Result(len(self._calls) - 1)

    def _free_operands(self, in_place: bool) -> set[int]:
        """The calls that may write over their first operand."""
        column_of = {out: e.detail for out, e in zip(self._outputs, self.effects, strict=True)}
        views = {p for p, call in enumerate(self._calls) if call.function in (bitcast, _product)}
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


def view_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def _load(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # Autograd may need what the step is about to overwrite.
    return tensor.clone() if torch.is_grad_enabled() else view_as(tensor, dtype)


def _call_method(name: str, args: list[Any], keywords: dict[str, Any]) -> list[Tensor]:
    if len(args[0]) > 1 and (together := compat.foreach(name)):
        return list(together(*args, **keywords) or args[0])
    return [getattr(first, name)(*rest, **keywords) for first, *rest in _by_row(args, len(args[0]))]


def _by_row(args: list[Any], rows: int) -> Iterator[tuple[Any, ...]]:
    return zip(*(arg if isinstance(arg, list) else [arg] * rows for arg in args), strict=True)


def _expand(extent: Extent, value: Tensor) -> Tensor:
    return value.expand(extent.shape)


def _block_maxima(extent: Extent, elements: Tensor) -> Tensor:
    return extent.blocks.largest(elements)


def _over_blocks(extent: Extent, per_block: Tensor) -> Tensor:
    return extent.blocks.spread(per_block)


def _fill(extent: Extent, value: Tensor) -> Tensor:
    full = torch.empty(tuple(extent.shape), dtype=value.dtype, device=extent.device)
    return full.copy_(value) if value.dim() else full.fill_(value)


def _ramp(extent: Extent, first: Tensor, rise: Tensor) -> Tensor:
    positions = torch.arange(prod(extent.shape), dtype=torch.int32, device=extent.device)
    start = (
        extent.first if isinstance(extent.first, Tensor) else (extent.first + 2**31) % 2**32 - 2**31
    )
    return first + rise * positions.add_(start).view(tuple(extent.shape))


def _product(first: Tensor, *rest: Tensor) -> Tensor:
    wide = first.double()
    return wide * (wide if rest[0] is first else rest[0].double()) if rest else wide

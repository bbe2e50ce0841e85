"""Symbolic values: running a rule on them records its arithmetic as a graph."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from numbers import Real
from typing import Any, TypeAlias

import torch

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class Level(IntEnum):
    """How often a value is computed."""

    CONSTANT = 0
    TENSOR = 1
    ELEMENT = 2


def _operator(op: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    return lambda self, other: apply(op, other, self) if reflected else apply(op, self, other)


class Value:
    """A number that is known only when the step runs.

    What does not depend on an element is computed once a tensor, in float64. So
    `1 - beta ** step` keeps its digits and costs nothing in the loop over elements.
    """

    __array_ufunc__ = None  # NumPy's scalars defer to the reflected operators

    def __init__(
        self,
        op: str,
        dtype: torch.dtype,
        *args: Value,
        detail: Any = None,
        level: Level | None = None,
        real: torch.dtype = torch.float64,
    ) -> None:
        self.op, self.dtype, self.args, self.detail = op, dtype, args, detail
        if level is None:
            leader = max(args, key=lambda arg: arg.level, default=None)
            level, real = (Level.TENSOR, real) if leader is None else (leader.level, leader.real)
        self.level: Level = level
        # The type that arithmetic on this value takes, even if it is a comparison's result.
        self.real: torch.dtype = real

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __rtruediv__, __rpow__ = _operator("div", reflected=True), _operator("pow", reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]

    def __truediv__(self, other: Operand) -> Value:
        divisor = lift(other)
        if self.level == Level.ELEMENT > divisor.level:
            # Multiplying is several times as fast. The power of two keeps the reciprocal in range.
            size = abs(divisor)
            scale = apply(
                "where", size < 2.0**-100, 2.0**64, apply("where", size > 2.0**100, 2.0**-64, 1)
            )
            return 1 / (scale * divisor) * (scale * self)
        return apply("div", self, divisor)

    def __mod__(self, other: Operand) -> Value:
        return self - apply("floor", apply("div", self, other)) * other

    def __pow__(self, exponent: Operand) -> Value:
        if isinstance(exponent, Real):
            if exponent == 0.5:
                return apply("sqrt", self)
            if exponent in (1, 2, 3, 4):
                return self if exponent == 1 else self ** (exponent - 1) * self
        return apply("pow", self, exponent)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __invert__(self) -> Value:
        return self ^ True

    def __bool__(self) -> bool:
        tested = self != 0 if self.op == "number" else self
        if tested.op in COMPARISONS:
            option, bound = tested.args
            if isinstance(option, Number) and bound.op == "constant":
                return option.decide(tested.op, bound.detail)
        raise TypeError(
            "only an option can decide an `if`, `and`, `or`, `min` or `max`; "
            "use where, minimum or maximum from torchgd.ops"
        )

    def __float__(self) -> float:
        raise TypeError("a rule's values are not floats; use the functions of torchgd.ops")


class Number(Value):
    """A numeric option, which a rule may branch on: `decide(comparison, bound)` says which way."""

    def __init__(self, position: int, decide: Callable[[str, float], bool]) -> None:
        super().__init__("number", torch.float64, detail=position)
        self.decide = decide


Operand: TypeAlias = Value | float


def lift(operand: Operand) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, Real):
        return Value("constant", torch.float64, detail=float(operand), level=Level.CONSTANT)
    raise TypeError(f"a rule computes with numbers, not with {type(operand).__name__}")


def cast(operand: Operand, dtype: torch.dtype) -> Value:
    value = lift(operand)
    if value.dtype == dtype:
        return value
    if value.op == "constant":
        number = torch.tensor(value.detail, dtype=torch.float64, device="cpu").to(dtype).item()
        return Value("constant", dtype, detail=number, level=Level.CONSTANT)
    return value != 0 if dtype == torch.bool else Value("cast", dtype, value)


def bitcast(value: Value, dtype: torch.dtype) -> Value:
    return Value("bitcast", dtype, value)


def apply(op: str, *operands: Operand) -> Value:
    """Record an operation, with its operands brought to one type: that of the elements, if any."""
    values = [lift(operand) for operand in operands]
    leader = max(values, key=lambda value: value.level)
    conditions = [cast(values.pop(0), torch.bool)] if op == "where" else []
    logical = op in ("and", "or", "xor")
    typed = (v.dtype for v in values if v.level == leader.level)
    dtype = next((d for d in typed if logical or d != torch.bool), leader.real)
    if logical and dtype.is_floating_point:
        raise TypeError("&, |, ^ and ~ join comparisons, each in its own parentheses")
    if op == "mul":
        values.sort(key=lambda value: value.level)  # k * x: the form the eager backend fuses
    args = [*conditions, *(cast(value, dtype) for value in values)]
    return Value(op, torch.bool if op in COMPARISONS else dtype, *args)

"""Reductions, which go from a domain to a coarser one."""

import torch

from torchgd.language import recording
from torchgd.language.domains import COLUMNS, ELEMENT, OPTIONS, ROWS, STEP, TENSOR
from torchgd.language.values import Operand, Value, apply, cast, lift


def reduce(op: str, operand: Operand, axes: int) -> Value:
    value = _as_number(operand)
    if op == "sum" and _is_plain_number(value):
        return value * count(axes)
    if not (axes := axes & value.axes):  # there is one term
        first, *rest = (cast(factor, torch.float64) for factor in _factors(value))
        return first * rest[0] if rest else value
    left = value.axes & ~axes
    domain = left if axes in (ROWS, COLUMNS) else TENSOR
    terms = _factors(value) if op == "sum" else (value,)
    return Value(op, torch.float64, *terms, detail=axes, domain=domain, real=value.real)


def mean(operand: Operand, axes: int) -> Value:
    value = _as_number(operand)
    return reduce("sum", value, axes) / count(axes & value.axes) if axes & value.axes else value


def total(operand: Operand, name: str | None = None) -> Value:
    """Totals of one name are one total, whichever programs add to it."""
    notes, value = recording.current(), _as_number(operand)
    name = name or notes.name_of_call()
    adds_nothing = value.op == "constant" and value.detail == 0
    if _is_plain_number(value):
        value = value * count(ELEMENT)
    elif value.axes != ELEMENT:  # the mean of an empty parameter is NaN
        value = apply("where", count(ELEMENT) == 0, 0, value)
    terms = _factors(value)
    notes.totals[name] = None if adds_nothing else Value("add_up", torch.float64, *terms)
    return Value("total", torch.float64, detail=name, domain=STEP)


def count(axes: int) -> Value:
    return Value("size", torch.float64, detail=("axes", axes), domain=TENSOR)


def root(square: Value) -> Value:
    """The square root, with the derivative 0 at 0 that torch gives a norm."""
    is_zero = square == 0
    return apply("where", is_zero, 0, apply("sqrt", apply("where", is_zero, 1, square)))


def _as_number(operand: Operand) -> Value:
    value = lift(operand)
    if value.dtype != torch.bool:
        return value
    return cast(value, value.real if value.axes == ELEMENT else torch.float64)


def _is_plain_number(value: Value) -> bool:
    return not value.domain & ~OPTIONS


def _factors(value: Value) -> tuple[Value, ...]:
    """A sum takes its terms' last product in float64 too, so that squares cannot overflow."""
    return value.args if value.op == "mul" and value.dtype == torch.float32 else (value,)

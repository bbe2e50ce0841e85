"""The functions that a rule may call, beside arithmetic, `abs`, `**` and comparisons."""

from collections.abc import Callable
from typing import Any

import torch

from torchgd import compat
from torchgd.language import reductions
from torchgd.language.domains import ELEMENT
from torchgd.language.state import axes_of
from torchgd.language.values import Operand, Value, apply, lift

# `sum` is left out, so that a star import does not hide Python's.
__all__ = [
    *("amax", "atan2", "clamp", "exp", "floor", "lerp", "log", "matrix", "maximum", "mean"),
    *("minimum", "norm", "sign", "sqrt", "total", "where"),
]


def sqrt(x: Operand) -> Value:
    """√x, correctly rounded."""
    return apply("sqrt", x)


def exp(x: Operand) -> Value:
    """e to the power x."""
    return apply("exp", x)


def log(x: Operand) -> Value:
    """The natural logarithm."""
    return apply("log", x)


def floor(x: Operand) -> Value:
    """The largest whole number that is at most x."""
    return apply("floor", x)


def sign(x: Operand) -> Value:
    """-1, 0 or 1; 0 for NaN, as `torch.sign` gives."""
    return apply("sign", x)


def maximum(a: Operand, b: Operand) -> Value:
    """The larger of the two; NaN if either is."""
    return apply("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller of the two; NaN if either is."""
    return apply("minimum", a, b)


def clamp(x: Operand, low: Operand, high: Operand) -> Value:
    """x, held between `low` and `high`."""
    return minimum(maximum(x, low), high)


def lerp(start: Operand, end: Operand, weight: Operand) -> Value:
    """(1 − weight) · start + weight · end, computed as `torch.lerp` does."""
    return apply("lerp", start, end, weight)


def where(condition: Operand, then: Operand, otherwise: Operand) -> Value:
    """`then` where the condition holds and `otherwise` elsewhere."""
    return apply("where", condition, then, otherwise)


def atan2(y: Operand, x: Operand) -> Value:
    """The angle of the point (x, y), as `torch.atan2` gives it."""
    return apply("atan2", y, x)


def sum(x: Operand, dim: int | None = None) -> Value:
    """The sum over the parameter or, as torch's with `keepdim=True`, along `dim` -1 or -2."""
    return reductions.reduce("sum", x, axes_of(dim))


def mean(x: Operand, dim: int | None = None) -> Value:
    """The mean, over what `sum` adds up."""
    return reductions.mean(x, axes_of(dim))


def amax(x: Operand, dim: int | None = None) -> Value:
    """The largest value, over what `sum` adds up; NaN if any is."""
    return reductions.reduce("amax", x, axes_of(dim))


def norm(x: Operand, dim: int | None = None) -> Value:
    """The 2-norm, over what `sum` adds up."""
    return reductions.root(sum(x * x, dim))


def total(x: Operand) -> Value:
    """The sum over all parameters that have a gradient, in all groups and shards."""
    return reductions.total(x)


def matrix(
    function: Callable[..., torch.Tensor], x: Value, *options: Any, dtype: torch.dtype | None = None
) -> Value:
    """`function(stack, *options)`, where `stack[i]` is the whole of x for one parameter.

    The parameters of a stack have one shape and equal `options`, and `dtype` is the stack's. The
    function treats each on its own, and returns a tensor of the stack's shape. It gets `options`,
    which are literals or the group's, as Python values.
    """
    x = lift(x)
    if x.axes != ELEMENT:
        raise TypeError("ops.matrix takes a value for each element")
    if any(isinstance(o, Value) and o.op != "number" for o in compat.pytree().tree_leaves(options)):
        raise TypeError("ops.matrix passes on only literals and options, not computed values")
    return Value("matrix", x.real, x, detail=(function, options, dtype or x.real))

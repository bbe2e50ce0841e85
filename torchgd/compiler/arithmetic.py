"""Rewrites of arithmetic: for speed, and into the operations that every compiler has."""

import math

import torch

from torchgd.compiler.code import Rewriter, walk
from torchgd.language.domains import ELEMENT, TENSOR
from torchgd.language.values import COMPARISONS, Value, cast
from torchgd.ops import where

STEPWISE = ("floor", "sign", *COMPARISONS)

# A checksum adds up a few of the gradient's words, each times its own odd factor. Of n words, it
# takes those at multiples of n // 8 | 1.
CHECKSUM_FACTORS = tuple(pow(0x9E3779B1, k + 1, 1 << 31) for k in range(8))


def with_reciprocals(roots: list[Value]) -> list[Value]:
    """Turn divisions of elements by a number into products, which are several times as fast.

    A quotient that reaches a floor or a comparison stays exact: its last place can decide those.
    """
    exact: list[Value] = []

    def note(value: Value) -> Value:
        if value.op in STEPWISE:
            exact.extend(value.args)
        return value

    roots = list(map(Rewriter(note), roots))
    return list(map(Rewriter(_as_product, spared=walk(exact)), roots))


def _as_product(value: Value) -> Value:
    if value.op != "div" or value.axes != ELEMENT or value.args[1].axes:
        return value
    x, divisor = value.args
    divisor = cast(divisor.args[0] if divisor.op == "cast" else divisor, torch.float64)
    # The power of two keeps the reciprocal in range.
    scale = where(abs(divisor) < 2.0**-100, 2.0**64, where(abs(divisor) > 2.0**100, 2.0**-64, 1))
    return 1 / (scale * divisor) * (scale * x)


def expand(value: Value) -> Value:
    """Spell an operation in simpler ones."""
    match value.op, value.args:
        case "maximum", (a, b):
            return where((a > b) | (a != a), a, b)
        case "minimum", (a, b):
            return where((a < b) | (a != a), a, b)
        case "sign", (x,):
            return where(x > 0, 1, where(x < 0, -1, 0))
        case "flush", (x, smallest):
            return where(abs(x) < smallest, 0, x)
        case "lerp", (start, end, weight):
            near = abs(weight) < 0.5
            return where(near, start, end) + where(near, weight, weight - 1) * (end - start)
        case "atan2", (y, x):
            return _atan2(y, x)
        case "checksum", ():
            first, *rest = (
                factor
                * Value("word", torch.int32, detail=(k, len(CHECKSUM_FACTORS)), domain=TENSOR)
                for k, factor in enumerate(CHECKSUM_FACTORS)
            )
            return sum(rest, first)
    return value


def _atan2(y: Value, x: Value) -> Value:
    """The Taylor series of the angle to the nearest axis or diagonal."""
    is_steep = abs(y) > abs(x)
    small, large = where(is_steep, abs(x), abs(y)), where(is_steep, abs(y), abs(x))
    slope = where(small == large, where(large == 0, 0, 1), small / large)
    is_diagonal = slope > math.tan(math.pi / 8)
    t = where(is_diagonal, (slope - 1) / (slope + 1), slope)
    series: Value | float = 0.0
    for k in reversed(range(20 if t.dtype == torch.float64 else 9)):
        series = (-1) ** k / (2 * k + 1) + series * (t * t)
    angle = series * t + where(is_diagonal, math.pi / 4, 0)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    angle = where((x < 0) | (1 / x < 0), math.pi - angle, angle)  # 1 / x tells -0 from 0
    return where((y < 0) | (1 / y < 0), -angle, angle)

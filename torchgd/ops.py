"""The functions that a rule may call, beside arithmetic, `abs`, `**` and comparisons."""

from torchgd.engine.graph import Operand, Value, apply

__all__ = ["clamp", "exp", "floor", "lerp", "log", "maximum", "minimum", "sign", "sqrt", "where"]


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

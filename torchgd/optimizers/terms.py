"""Terms that several rules share."""

from torchgd.language import Group, Operand, Value
from torchgd.ops import sqrt, where


def decay_weights(p: Value, g: Value, group: Group) -> tuple[Value, Value]:
    """g ← g + λ θ."""
    decay = group.weight_decay
    return p, where(decay != 0, g + decay * p, g)  # 0 · inf would spoil a masked weight


def decay_or_shrink_weights(p: Value, g: Value, group: Group) -> tuple[Value, Value]:
    """For the classes that have `decoupled_weight_decay`, which means θ ← (1 − η λ) θ instead."""
    if group.get("decoupled_weight_decay"):
        return (1 - group.lr * group.weight_decay) * p, g
    return decay_weights(p, g, group)


def mean_square(average: Value, x: Value, decay: Value) -> Value:
    """One step of the running average of x²."""
    return decay * average + (1 - decay) * x * x


def root_plus_eps(square: Value, group: Group, correction: Operand | None = None) -> Value:
    """√x + ε or, with `eps_inside_sqrt`, √(x + ε), for x = square / correction."""
    if group.get("eps_inside_sqrt"):
        return sqrt((square if correction is None else square / correction) + group.eps)
    return (sqrt(square) if correction is None else sqrt(square) / sqrt(correction)) + group.eps


def adapts_to_layer(group: Group) -> bool:
    """Whether a trust ratio applies. Biases and norms are often spared it along with the decay."""
    return bool(group.always_adapt or group.weight_decay != 0)

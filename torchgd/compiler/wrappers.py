"""Rules around a rule. Each is written in the rules' own language and serves them all."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import inf
from typing import Any, NamedTuple

import torch

from torchgd.language.domains import ELEMENT, STEP
from torchgd.language.group import Group, is_number
from torchgd.language.reductions import root, total
from torchgd.language.rule import Rule, RuleFunction
from torchgd.language.state import State, is_new
from torchgd.language.values import Value, apply, cast, lift
from torchgd.ops import lerp, minimum, where

DOWN, UP = 2.0**-600, 2.0**600
# The state of `ema_decay`: the average, and 1 while that has yet to start from the weights.
AVERAGE, PENDING = AVERAGE_STATE = "weight_average", "weight_average_pending"


class Setting(NamedTuple):
    """What holds for all of a step's groups at once."""

    loss_scaled: bool = False
    skips_nonfinite: bool = False
    averages: bool = True  # False for a parameter whose average, if any, another pass moves

    @classmethod
    def of(cls, groups: Sequence[Mapping[str, Any]], loss_scaled: bool = False) -> "Setting":
        return cls(loss_scaled, any(group.get("skip_nonfinite") for group in groups))


class Step:
    """What a wrapper may know and say about the step as a whole."""

    def __init__(self, rule: Rule, setting: Setting) -> None:
        self.rule, self.setting = rule, setting
        self.skip = cast(lift(0), torch.bool)  # where true, nothing is written
        self.reports: dict[str, Value] = {}  # what the optimizer can be asked afterwards

    @staticmethod
    def input(name: str) -> Value:
        return Value("input", torch.float64, detail=name, domain=STEP)

    @staticmethod
    def stored(p: Value) -> Value:
        """The new parameter as its tensors will hold it, after any rounding."""
        return Value("stored", p.dtype, domain=ELEMENT, real=p.real)

    def skip_if(self, condition: Value) -> None:
        self.skip = condition if self.skip.op == "constant" else self.skip | condition


def wrap(step: Step) -> RuleFunction:
    rule: RuleFunction = step.rule
    for wrapper in (flush, maximize, clip, unscale, average):  # from the inside out
        rule = partial(wrapper, rule, step)
    return rule


def average(
    rule: RuleFunction, step: Step, p: Value, g: Value, state: State, group: Group
) -> Value:
    new = rule(p, g, state, group)
    check_decay(option := group._options.get("ema_decay"))
    if (decay := group.get("ema_decay")) is None:
        return new
    if getattr(option, "is_cpu", True):
        bool(decay >= 0), bool(decay <= 1)  # branches, as in `clip`
    if step.setting.averages:
        held = state.buffer(AVERAGE, wide=True)
        starts = (state.scalar(PENDING, start=1.0) != 0) | is_new(AVERAGE)
        setattr(state, AVERAGE, lerp(where(starts, p, held), step.stored(p), 1 - decay))
        # torch.distributed.checkpoint creates state by a step at lr 0, and then loads the weights.
        lr = group.get("lr")
        waits = starts & state.is_new & (lr == 0) if isinstance(lr, Value) else 0
        setattr(state, PENDING, waits)
    return new


def unscale(
    rule: RuleFunction, step: Step, p: Value, g: Value, state: State, group: Group
) -> Value:
    if step.setting.loss_scaled:
        step.skip_if(step.input("found_inf") != 0)
        g = 1 / step.input("grad_scale") * g
    return rule(p, g, state, group)


def clip(rule: RuleFunction, step: Step, p: Value, g: Value, state: State, group: Group) -> Value:
    """Clipping, skipping and `state.grad_norm` share one norm, which costs nothing while unused."""
    norm, is_finite = _norm(g)
    step.reports["grad_norm"] = norm
    group._flag("skip_nonfinite")  # so that a change of it is noticed
    if step.setting.skips_nonfinite:
        step.skip_if(~is_finite)
    check_limit(option := group._options.get("max_grad_norm"))
    if (limit := group.get("max_grad_norm")) is not None:
        if getattr(option, "is_cpu", True):  # reading one on a device would wait for it
            bool(limit > 0)  # a branch, so that a later bad limit comes back to the check above
        factor = minimum(limit / (norm + 1e-6), 1)  # as clip_grad_norm_
        g, norm = factor * g, factor * norm
    state._given["grad_norm"] = norm
    return rule(p, g, state, group)


def maximize(
    rule: RuleFunction, step: Step, p: Value, g: Value, state: State, group: Group
) -> Value:
    return rule(p, -g if group._flag("maximize") else g, state, group)


def flush(rule: RuleFunction, step: Step, p: Value, g: Value, state: State, group: Group) -> Value:
    """A decaying average sticks at a subnormal number, and many CPUs are slow with those."""
    p = rule(p, g, state, group)
    for name, entry in state._entries.items():
        # Stochastic rounding reaches zero by itself.
        can_stick = entry.axes == ELEMENT and not entry.wide and entry.dtype.itemsize > 2
        if step.rule.flushes_state and can_stick and name in state._changed:
            smallest, eps = lift(torch.finfo(entry.dtype).smallest_normal), group.get("eps")
            # Beside a smaller eps, the root of a subnormal number would show in the update.
            for part in eps if isinstance(eps, tuple) else [eps]:
                if isinstance(part, Value):
                    smallest = where(part < 1e-10, 0, smallest)
            state._values[name] = apply("flush", state._values[name], smallest)
    return p


def check_limit(limit: Any) -> None:
    if limit is not None and not (is_number(limit) and limit > 0):
        raise ValueError(f"max_grad_norm must be a positive number or None, not {limit!r}")


def check_decay(decay: Any) -> None:
    is_readable = getattr(decay, "is_cpu", True)  # reading one on a device would wait for it
    if decay is not None and not (is_number(decay) and (not is_readable or 0 <= decay <= 1)):
        raise ValueError(f"ema_decay must be a number from 0 to 1, or None, not {decay!r}")


def _norm(g: Value) -> tuple[Value, Value]:
    """The norm of all gradients, and whether they are all finite.

    Squares of narrower gradients always fit float64. Squares of float64 gradients may not, so
    they are also summed scaled down and scaled up.
    """
    is_wide = g.dtype == torch.float64
    narrow = total(0 if is_wide else g * g, "squares")
    wide, shrunk, grown = (
        total((scale * g) ** 2 if is_wide else 0, f"squares times {scale}")
        for scale in (1, DOWN, UP)
    )
    squares, shrunk = narrow + wide, narrow * DOWN * DOWN + shrunk
    is_huge, is_tiny = squares == inf, squares < 2.0**-900
    in_range = where(is_huge, shrunk, where(is_tiny, grown, squares))
    return root(in_range) * where(is_huge, UP, where(is_tiny, DOWN, 1)), shrunk < inf

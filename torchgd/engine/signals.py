"""Figures of a whole step that every tensor's update reads: the gradient norm and loss scaling."""

from functools import cache
from math import inf
from typing import NamedTuple

import torch

from torchgd.engine import storage
from torchgd.engine.code import Code, linearize
from torchgd.engine.graph import Level, Value, cast, lift
from torchgd.engine.table import GRAD
from torchgd.ops import sqrt, where

# Squares of narrower gradients always fit float64. Squares of float64 gradients may not, so
# they are also summed scaled down and scaled up.
NARROW, WIDE, SHRUNK, GROWN, GRAD_SCALE, FOUND_INF = range(6)
SIGNALS = 6
DOWN, UP = 2.0**-600, 2.0**600


class Guards(NamedTuple):
    """What may rescale or cancel a step."""

    loss_scaled: bool = False
    skip_nonfinite: bool = False


def home(device: torch.device) -> torch.device:
    """Where float64 figures about a device's tensors live: not every device has float64."""
    return device if device.type == "cuda" else torch.device("cpu")


@cache
def squares(dtype: torch.dtype, real: torch.dtype = torch.float64) -> Code:
    """The code that sums the squares of a gradient of this dtype, squaring in `real`."""
    stored = Value("load", storage.carrier(dtype), detail=GRAD, level=Level.ELEMENT, real=real)
    g = storage.widen(stored)
    terms = {WIDE: g, SHRUNK: DOWN * g, GROWN: UP * g} if dtype == torch.float64 else {NARROW: g}
    return linearize(Value("sum", real, x * x, detail=to) for to, x in terms.items())


def signal(position: int) -> Value:
    return Value("signal", torch.float64, detail=position)


def gradient_norm(guards: Guards) -> Value:
    total = signal(NARROW) + signal(WIDE)
    small = where(total < 2.0**-900, sqrt(signal(GROWN)) * DOWN, sqrt(total))
    norm = where(total == inf, sqrt(_shrunk_total()) * UP, small)
    return norm / signal(GRAD_SCALE) if guards.loss_scaled else norm


def skipped(guards: Guards) -> Value:
    skip = signal(FOUND_INF) != 0 if guards.loss_scaled else cast(lift(0), torch.bool)
    return ~(_shrunk_total() < inf) | skip if guards.skip_nonfinite else skip


def _shrunk_total() -> Value:
    """Finite exactly when every gradient is."""
    return signal(NARROW) * DOWN * DOWN + signal(SHRUNK)

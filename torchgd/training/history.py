"""The losses that ``fit`` records, and the signs that they diverge."""

import math
from dataclasses import dataclass, field
from itertools import pairwise

from torch import Tensor

_STEPS_BETWEEN_GPU_READS = 64


@dataclass
class History:
    """What :func:`fit` saw, one entry an epoch.

    Attributes:
        loss: the mean over the epoch's samples, each measured just before the step that used it.
        validation_loss: measured after the epoch; empty without validation data.
        lr: the first parameter group's learning rate as the epoch began.
        converged: whether training stopped because ``patience`` epochs brought no new best loss.
        name: the optimizer's class name, which plots use as the label.
        metrics: each metric by name, on the same outputs as ``loss``.
        validation_metrics: the same, on the outputs of ``validation_loss``.
        best_epoch: the epoch, counted from 1, with the best of the losses that patience watches.
    """

    loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    lr: list[float] = field(default_factory=list)
    converged: bool = False
    name: str = "loss"
    metrics: dict[str, list[float]] = field(default_factory=dict)
    validation_metrics: dict[str, list[float]] = field(default_factory=dict)
    best_epoch: int | None = None

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(vars(History()) | state)  # an older pickle has fewer fields


class Tally:
    """One epoch's loss, checked for divergence as it is added up."""

    def __init__(self, epoch: int, lr: float, *, sums: bool, skips: bool) -> None:
        """With `skips`, the optimizer passes over a batch whose loss is not finite."""
        self.epoch, self.lr, self.sums, self.skips = epoch, lr, sums, skips
        self.steps = 0
        self.terms = self.total = self.first = 0.0
        self.unread: list[tuple[Tensor, Tensor | int]] = []

    def add(self, loss: Tensor, terms: Tensor | int) -> None:
        """`terms` is what the loss divided by."""
        self.steps += 1
        if loss.is_cpu:
            self._count(loss.item(), float(terms))
            return
        # Reading a loss off a GPU stalls its queue, so only the first step and a few others do.
        self.unread.append((loss.detach(), terms))
        if self.steps % _STEPS_BETWEEN_GPU_READS == 1:
            self._read()

    def loss(self) -> float:
        self._read()
        if self.steps and not self.terms:  # every batch was skipped
            raise FloatingPointError(self._not_finite(math.nan))
        if not self.terms:
            raise ValueError(f"The data gave no samples in epoch {self.epoch}")
        return self.total if self.sums else self.total / self.terms

    def opening_loss(self) -> float:
        """The loss before the first step, on the scale of an epoch's loss."""
        return self.first * (self.steps if self.sums else 1)

    def _read(self) -> None:
        for loss, terms in self.unread:
            self._count(loss.item(), float(terms))
        self.unread.clear()

    def _count(self, value: float, terms: float) -> None:
        if not math.isfinite(value):
            if self.skips:
                return
            raise FloatingPointError(self._not_finite(value))
        if not self.terms:
            self.first = value
        self.total += value if self.sums else value * terms
        self.terms += terms

    def _not_finite(self, value: float) -> str:
        advice = "check the data and the model for NaN or inf."
        if self.epoch == self.steps == 1:
            return f"The loss is {value} before any step, whatever the learning rate: {advice}"
        return f"{diverging(value, self.epoch, self.lr)} If that does not help, {advice}"


def is_climbing(losses: list[float], patience: int) -> bool:
    """Whether the loss stopped improving by rising: from its start, or in every recent epoch."""
    recent = losses[-patience - 1 :]
    rose_throughout = patience > 2 and all(a < b for a, b in pairwise(recent))
    low = min(losses[0], recent[0]) if rose_throughout else losses[0]
    return losses[-1] > low + 0.1 * abs(low)


def diverging(loss: float, epoch: int, lr: float) -> str:
    return (
        f"The loss is diverging: it reached {loss:.4g} in epoch {epoch}. "
        f"Lower the learning rate (it is {lr:g}), or scale the inputs."
    )

"""Curves of the loss and of metrics."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from torchgd.descent import Path
from torchgd.plot.style import add_legend, as_array, new_axes, styles, with_labels
from torchgd.training import History

Curve = History | Path | Tensor | Sequence[float]


def losses(
    curves: Curve | Sequence[History | Path] | Mapping[str, Curve],
    *,
    log: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw loss curves. One that blows up leaves through the top, and does not set the scale.

    Args:
        curves: a history, a path, a list of numbers, or a mapping from label to any of those;
            or a list of histories or paths. A validation loss gets a curve of its own.
        log: whether the loss axis is logarithmic. By default it is, unless a loss is negative.
        ax: the axes to draw on.
    """
    labelled = with_labels(curves)
    by_epoch = any(isinstance(curve, History) for _, curve in labelled)
    series = [item for label, curve in labelled for item in _series(label, curve)]
    if any(values.ndim != 1 for _, values in series):
        raise ValueError("A curve is one row of numbers. For several, pass a dict of curves.")
    if not series or not all(np.isfinite(values).any() for _, values in series):
        raise ValueError("losses needs at least one curve, and each must have a finite value")
    shown = np.concatenate([_before_blow_up(values) for _, values in series])
    if log is None:
        log = bool(shown.min() >= 0 and shown.max() > 0)

    ax = ax or new_axes()
    ax.set_yscale("log" if log else "linear")
    ceiling = shown.max() + 1e6 * np.abs(shown).max()  # Out of view, yet safe to transform.
    for (label, values), style in zip(series, styles(series), strict=True):
        rounds = np.arange(len(values)) + int(by_epoch)
        marker = "o" if len(values) == 1 else ""
        ax.plot(rounds, np.minimum(values, ceiling), label=label, marker=marker, **style)
    if len(shown) < sum(len(values) for _, values in series):
        visible = shown[shown > 0] if log else shown
        ax.set_ylim(*_padded(visible.min(), visible.max(), log))
    return _finished(ax, "epoch" if by_epoch else "step", "loss")


def metric(
    histories: History | Sequence[History] | Mapping[str, History],
    name: str,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Draw a metric that ``fit`` recorded, on the training data and on any validation data.

    Args:
        histories: one history, several, or a mapping from label to history.
        name: the metric's name.
        ax: the axes to draw on.
    """
    series = []
    for label, history in with_labels(histories):
        if not isinstance(history, History):
            raise TypeError(f"Expected histories as fit returns them, got {type(history).__name__}")
        if name not in history.metrics:
            raise ValueError(f"{label} has the metrics {list(history.metrics)}, but not {name!r}")
        series += _both(label, history.metrics[name], history.validation_metrics.get(name))
    if not series:
        raise ValueError("metric needs at least one history")
    ax = ax or new_axes()
    for (label, values), style in zip(series, styles(series), strict=True):
        marker = "o" if len(values) == 1 else ""
        ax.plot(np.arange(len(values)) + 1, values, label=label, marker=marker, **style)
    return _finished(ax, "epoch", name)


def _finished(ax: Axes, xlabel: str, ylabel: str) -> Axes:
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.grid(alpha=0.25)
    add_legend(ax)
    return ax


def _series(label: str, curve: Curve) -> list[tuple[str, np.ndarray]]:
    if not isinstance(curve, History):
        return [(label, as_array(curve.values if isinstance(curve, Path) else curve))]
    return _both(label, curve.loss, curve.validation_loss)


def _both(
    label: str, training: list[float], validation: list[float] | None
) -> list[tuple[str, np.ndarray]]:
    held_out = [(f"{label}, validation", as_array(validation))] if validation else []
    return [(label, as_array(training)), *held_out]


def _before_blow_up(values: np.ndarray) -> np.ndarray:
    """Keep the finite values, less the soaring ones of a curve that ends far above its start."""
    finite = values[np.isfinite(values)]
    far_above = finite[0] + 100 * (abs(finite[0]) or 1)
    return finite[finite <= far_above] if finite[-1] > far_above else finite


def _padded(low: float, high: float, log: bool) -> tuple[float, float]:
    if log:
        return low / 2, high * 2
    margin = 0.05 * (high - low) or 1
    return low - margin, high + margin

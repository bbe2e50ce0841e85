"""The labels, colours and legends that all the plots share."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from torch import Tensor

from torchgd.arrays import as_tensor, column_names
from torchgd.descent import Path
from torchgd.training import History

# The first seven are Okabe and Ito's colours. The next three stay as far from them under simulated
# protanopia, deuteranopia and tritanopia. The rest, mostly Paul Tol's, cannot all be told apart.
_COLOURS = {
    "sgd": "#000000",
    "momentum": "#E69F00",
    "nag": "#D55E00",
    "adagrad": "#009E73",
    "adadelta": "#CC79A7",
    "rmsprop": "#56B4E9",
    "adam": "#0072B2",
    "adamax": "#663300",
    "normalizedgd": "#DDCC77",
    "newton": "#4411CC",
    "adamw": "#332288",
    "nadam": "#44AA99",
    "radam": "#AA4499",
    "asgd": "#999933",
    "rprop": "#CC6677",
    "lion": "#882255",
    "adafactor": "#6699CC",
    "lamb": "#661100",
    "lars": "#DDAA33",
    "adamwschedulefree": "#004488",
    "prodigy": "#EE3377",
    "lbfgs": "#117733",
    "muon": "#EE7733",
    "sparseadam": "#88CCEE",
}
_NEUTRAL = "#777777"
_SPARE_COLOURS = [_COLOURS[name] for name in ("adam", "momentum", "adagrad", "nag", "adadelta")]
_LINE_STYLES = ("-", "--", ":", "-.")


def colour(name: str) -> str:
    """Return the fixed colour of the first optimizer that ``name`` mentions, or else grey.

    ``"Adam"``, ``"torch.optim.Adam"`` and ``"adam, lr 0.1"`` all give the same colour.
    """
    words = re.findall(r"[a-z]+", name.lower())
    return next((_COLOURS[word] for word in words if word in _COLOURS), _NEUTRAL)


def with_labels(items: Any) -> list[tuple[str, Any]]:
    if isinstance(items, Mapping) or column_names(items) is not None:
        pairs = [(str(label), item) for label, item in items.items()]
    elif isinstance(items, Sequence) and all(isinstance(item, Path | History) for item in items):
        pairs = [(item.name, item) for item in items]
    else:
        pairs = [(str(getattr(items, "name", None) or "loss"), items)]
    return [
        (f"{label} (diverged)" if getattr(item, "diverged", False) else label, item)
        for label, item in pairs
    ]


def styles(labelled: Iterable[tuple[str, Any]]) -> list[dict[str, Any]]:
    """Give an optimizer its colour and other labels a spare one; dash lines that share a colour."""
    fixed = [colour(label) for label, _ in labelled]
    spare = cycle([c for c in _SPARE_COLOURS if c not in fixed] or [_NEUTRAL])
    colours = [next(spare) if c == _NEUTRAL else c for c in fixed]
    return [
        {"color": c, "linestyle": _LINE_STYLES[colours[:index].count(c) % len(_LINE_STYLES)]}
        for index, c in enumerate(colours)
    ]


def new_axes() -> Axes:
    return plt.subplots(layout="constrained")[1]


def add_legend(ax: Axes, *, beside: bool = False) -> None:
    """List a few labels inside the axes, and many beside them, where they hide nothing."""
    if not beside and len(ax.get_legend_handles_labels()[1]) <= 4:
        ax.legend(fontsize="small")
    else:
        ax.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)


def as_array(values: Any) -> np.ndarray:
    """In float64, with NaN, which plots leave out, for what is missing or masked."""
    if isinstance(values, list | tuple):  # losses that were kept as tensors, on any device
        values = [value.tolist() if isinstance(value, Tensor) else value for value in values]
    return as_tensor(values, keep_missing=True).double().numpy(force=True)

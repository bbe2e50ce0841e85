"""A function of one variable, with paths on it."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from torchgd.descent import Function
from torchgd.plot.maps import Paths, dots, evaluate, frame_around, labelled_paths, until_far_outside
from torchgd.plot.style import add_legend, as_array, new_axes, styles

_SAMPLES = 400


def function(
    fn: Function,
    paths: Paths = (),
    *,
    limits: Sequence[float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the graph of ``fn``, and the steps of each path on it.

    Args:
        fn: a function of a tensor that holds one number.
        paths: one path, several, or a mapping from label to path.
        limits: the range of the variable. By default a frame around the paths that do not run away.
        ax: the axes to draw on.
    """
    labelled = labelled_paths(paths, variables=1)
    if limits is None and not labelled:
        raise ValueError("Give limits=(low, high), or a path to frame")
    if limits is not None and (np.shape(limits) != (2,) or not limits[0] < limits[1]):
        raise ValueError(f"limits must be (low, high), got {limits!r}")
    low, high = frame_around(labelled)[0] if limits is None else limits
    x = np.linspace(low, high, _SAMPLES)
    shape = labelled[0][1].points.shape[1:] if labelled else ()
    y = evaluate(fn, x.reshape(-1, *shape), labelled, (low, high))

    ax = ax or new_axes()
    ax.plot(x, y, color="0.7", linewidth=2.5)
    ax.set(xlim=(low, high), ylim=ax.get_ylim(), xlabel="θ", ylabel="loss")
    for (label, path), style in zip(labelled, styles(labelled), strict=True):
        points = until_far_outside(as_array(path.points).reshape(-1, 1), [(low, high)])[:, 0]
        values = as_array(path.values)[: len(points)]
        ax.plot(points, values, label=label, linewidth=1.2, **style, **dots(points))
        ax.plot(points[0], values[0], "o", color="white", markeredgecolor="black", zorder=3)
    if labelled:
        add_legend(ax)
    return ax

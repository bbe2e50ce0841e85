"""A function of two variables, as contours or in 3-D, with paths over it."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from mpl_toolkits.mplot3d import Axes3D

from torchgd.descent import Function, Path
from torchgd.plot.style import add_legend, as_array, new_axes, styles, with_labels
from torchgd.surfaces import Limits, Pair, Surface

Paths = Path | Sequence[Path] | Mapping[str, Path]

_GRID_SIDE = 160
_MOST_MARKED_POINTS = 60


def contours(
    fn: Function, paths: Paths = (), *, limits: Limits | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the contours of ``fn``, with paths over them.

    Args:
        fn: a ready surface, or any function of a tensor of two numbers.
        paths: one path, several, or a mapping from label to path.
        limits: the x range and the y range. By default a ready surface's own, or else a frame
            around the paths that do not run away.
        ax: the axes to draw on.
    """
    return draw_map(fn, labelled_paths(paths), limits, ax)[0]


def surface(
    fn: Function, paths: Paths = (), *, limits: Limits | None = None, ax: Axes3D | None = None
) -> Axes3D:
    """Draw ``fn`` in 3-D, each path on it, and the path's projection on the floor.

    The arguments are those of :func:`contours`; ``ax`` needs ``projection="3d"``.
    """
    if ax is not None and not isinstance(ax, Axes3D):
        raise TypeError('surface needs 3-D axes: use figure.add_subplot(projection="3d")')
    labelled = labelled_paths(paths)
    limits = limits or _frame(fn, labelled)
    x, y, z = _sample(fn, limits, labelled)
    if ax is None:
        ax = plt.figure(layout="constrained").add_subplot(projection="3d")
    floor = z.min() - 0.6 * (z.max() - z.min())

    ax.computed_zorder = False  # Depth sorting would hide a path behind the surface it lies on.
    ax.contour(x, y, z, _levels(z), offset=floor, colors="0.75", linewidths=0.6)
    ax.plot_surface(x, y, z, rcount=32, ccount=32, color="0.95", edgecolor="0.6", lw=0.2, alpha=0.4)
    for (label, path), style in zip(labelled, styles(labelled), strict=True):
        points = as_array(path.points)
        points = np.where(_distance_outside(points, limits)[:, None] > 0, np.nan, points)
        ax.plot(*points.T, as_array(path.values), label=label, **style, **dots(points))
        ax.plot(*points.T, floor, linewidth=1, alpha=0.6, **style)
    ax.set(xlim=limits[0], ylim=limits[1], zlim=(floor, z.max()))
    ax.set(xlabel="θ₁", ylabel="θ₂", zlabel="loss")
    ax.zaxis.labelpad = 8
    ax.set_zticks([tick for tick in ax.get_zticks() if floor / 4 + 0.75 * z.min() < tick < z.max()])
    ax.locator_params(axis="x", nbins=5)
    ax.locator_params(axis="y", nbins=5)
    ax.grid(False)
    if labelled:
        ax.legend(fontsize="small", loc="upper left")
    return ax


def draw_map(
    fn: Function, labelled: list[tuple[str, Path]], limits: Limits | None, ax: Axes | None
) -> tuple[Axes, list[Line2D]]:
    """Draw contours and paths, and return the axes with each path's line."""
    limits = limits or _frame(fn, labelled)
    x, y, z = _sample(fn, limits, labelled)
    ax = ax or new_axes()
    levels = _levels(z)
    # Darker is lower, in greys so that colour is left to the optimizers.
    shades = [str(shade) for shade in np.linspace(0.84, 1, len(levels) + 1)]
    ax.contourf(x, y, z, levels, colors=shades, extend="both")
    ax.contour(x, y, z, levels, colors="0.7", linewidths=0.5, linestyles="solid")

    trails = []
    for (label, path), style in zip(labelled, styles(labelled), strict=True):
        points = until_far_outside(as_array(path.points), limits)
        trails += ax.plot(*points.T, label=label, linewidth=1.4, **style, **dots(points))
        ax.plot(*points[0], "o", color="white", markeredgecolor="black", zorder=3)
    if isinstance(fn, Surface):
        for minimum in fn.minima:
            ax.plot(*minimum, "*", color="white", markeredgecolor="black", ms=13, zorder=1.9)
    ax.set(xlim=limits[0], ylim=limits[1], xlabel="θ₁", ylabel="θ₂")
    if labelled:
        add_legend(ax)
    return ax, trails


def labelled_paths(paths: Paths, variables: int = 2) -> list[tuple[str, Path]]:
    labelled = with_labels(paths)
    for label, path in labelled:
        if not isinstance(path, Path):
            raise TypeError(f"Expected paths as minimize returns them, got {type(path).__name__}")
        shape = tuple(path.points.shape[1:])
        if variables == 1 and path.points[0].numel() != 1:
            raise ValueError(f"function draws points of one number, but {label} has shape {shape}")
        if variables == 2 and shape != (2,):
            raise ValueError(
                f"Only points of shape (2,) can be drawn, but {label} has {shape}. "
                "For one variable, use plot.function."
            )
    return labelled


def dots(points: np.ndarray) -> dict[str, Any]:
    """Mark every step of a short path, and only the end of a long one."""
    if len(points) <= _MOST_MARKED_POINTS:
        return {"marker": "o", "markersize": 3}
    return {"marker": "o", "markersize": 5, "markevery": [-1]}


def _sample(
    fn: Function, limits: Limits, labelled: list[tuple[str, Path]]
) -> tuple[np.ndarray, np.ndarray, np.ma.MaskedArray]:
    x, y = np.meshgrid(*(np.linspace(low, high, _GRID_SIDE) for low, high in limits))
    z = evaluate(fn, np.stack([x.ravel(), y.ravel()], axis=1), labelled, limits)
    return x, y, z.reshape(x.shape)


def evaluate(
    fn: Function, grid: np.ndarray, labelled: list[tuple[str, Path]], limits: object
) -> np.ma.MaskedArray:
    """Evaluate ``fn`` at each point, in the dtype and on the device where the paths ran."""
    points = torch.from_numpy(grid)
    if labelled:
        points = points.to(labelled[0][1].points)
    with torch.no_grad():
        try:
            z = torch.vmap(fn, chunk_size=_GRID_SIDE)(points)
        except RuntimeError:  # vmap cannot follow a branch on a value, or draw random numbers.
            z = torch.stack([fn(point) for point in points])
    if not z.isfinite().any():
        raise ValueError(f"fn has no finite value within the limits {limits}")
    return np.ma.masked_invalid(as_array(z).reshape(len(grid)))


def _levels(z: np.ma.MaskedArray) -> np.ndarray:
    """Space contours by area, not by height, so that flat valleys get as many as steep walls."""
    levels = np.unique(np.quantile(z.compressed(), np.linspace(0.05, 0.97, 16) ** 1.7))
    return levels if len(levels) > 1 else levels + np.array([-1, 1])


def _frame(fn: Function, labelled: list[tuple[str, Path]]) -> Limits:
    if isinstance(fn, Surface):
        return fn.limits
    if not labelled:
        raise ValueError("Give limits=((x_min, x_max), (y_min, y_max)), or a path to frame")
    x_range, y_range = frame_around(labelled)
    return x_range, y_range


def frame_around(labelled: list[tuple[str, Path]]) -> list[Pair]:
    """A range for each variable."""
    paths = [path for _, path in labelled]
    settled = [path.points for path in paths if not _runs_away(path)]
    # With nothing better to frame, the first steps show how the divergence begins.
    openings = [path.points[: 1 if settled else 4] for path in paths]
    points = np.concatenate([as_array(part).reshape(len(part), -1) for part in settled + openings])
    low, high = points.min(axis=0), points.max(axis=0)
    span = high - low
    margin = 0.25 * np.where(span > 0, span, span.max() or 1)
    return list(zip(low - margin, high + margin, strict=True))


def _runs_away(path: Path) -> bool:
    """Whether a path overflowed, or was still speeding up at ten times its first pace."""
    strides = np.abs(np.diff(as_array(path.points).reshape(len(path.points), -1), axis=0)).max(
        axis=1
    )
    return path.diverged or (len(strides) > 1 and strides[-1] == strides.max() > 10 * strides[0])


def _distance_outside(points: np.ndarray, limits: Sequence[Pair]) -> np.ndarray:
    """How far outside the frame each point is, in frame widths; negative inside it."""
    low, high = np.sort(limits).T
    return (np.maximum(low - points, points - high) / (high - low)).max(axis=1)


def until_far_outside(points: np.ndarray, limits: Sequence[Pair]) -> np.ndarray:
    """Cut a path that leaves for good, or its swings would hatch the whole frame."""
    gone = np.minimum.accumulate(_distance_outside(points, limits)[::-1])[::-1] > 1
    return points[: gone.argmax() + 1] if gone.any() else points

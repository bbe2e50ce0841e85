"""Pictures of descent. Each function draws on the axes it is given, or on new ones."""

import io
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor

try:
    import matplotlib.pyplot as plt
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("torchgd.plot needs matplotlib: pip install matplotlib") from error
from matplotlib.animation import AbstractMovieWriter, FuncAnimation
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from mpl_toolkits.mplot3d import Axes3D
from PIL import Image

from torchgd.descent import Objective, Path
from torchgd.surfaces import Limits, Surface
from torchgd.training import History

__all__ = ["GifWriter", "colour", "contours", "losses", "race", "surface"]

Paths = Path | Sequence[Path] | Mapping[str, Path]
Curve = History | Path | Tensor | Sequence[float]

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
    "lbfgs": "#117733",
}
_NEUTRAL = "#777777"
_SPARE_COLOURS = [_COLOURS[name] for name in ("adam", "momentum", "adagrad", "nag", "adadelta")]
_LINE_STYLES = ("-", "--", ":", "-.")
_GRID_SIDE = 160
_MOST_MARKED_POINTS = 60


def colour(name: str) -> str:
    """Return the fixed colour of the first optimizer that ``name`` mentions, or else grey.

    ``"Adam"``, ``"torch.optim.Adam"`` and ``"adam, lr 0.1"`` all give the same colour.
    """
    words = re.findall(r"[a-z]+", name.lower())
    return next((_COLOURS[word] for word in words if word in _COLOURS), _NEUTRAL)


def contours(
    fn: Objective, paths: Paths = (), *, limits: Limits | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the contours of ``fn``, with paths over them.

    Args:
        fn: a ready surface, or any function of a tensor of two numbers.
        paths: one path, several, or a mapping from label to path.
        limits: the x range and the y range. By default a ready surface's own, or else a frame
            around the paths that do not run away.
        ax: the axes to draw on.
    """
    return _draw_map(fn, _labelled_paths(paths), limits, ax)[0]


def surface(
    fn: Objective, paths: Paths = (), *, limits: Limits | None = None, ax: Axes3D | None = None
) -> Axes3D:
    """Draw ``fn`` in 3-D, each path on it, and the path's projection on the floor.

    The arguments are those of :func:`contours`; ``ax`` needs ``projection="3d"``.
    """
    if ax is not None and not isinstance(ax, Axes3D):
        raise TypeError('surface needs 3-D axes: use figure.add_subplot(projection="3d")')
    labelled = _labelled_paths(paths)
    limits = limits or _frame(fn, labelled)
    x, y, z = _sample(fn, limits, labelled)
    if ax is None:
        ax = plt.figure(layout="constrained").add_subplot(projection="3d")
    floor = z.min() - 0.6 * (z.max() - z.min())

    ax.computed_zorder = False  # Depth sorting would hide a path behind the surface it lies on.
    ax.contour(x, y, z, _levels(z), offset=floor, colors="0.75", linewidths=0.6)
    ax.plot_surface(x, y, z, rcount=32, ccount=32, color="0.95", edgecolor="0.6", lw=0.2, alpha=0.4)
    for (label, path), style in zip(labelled, _styles(labelled), strict=True):
        points = _array(path.points)
        points = np.where(_distance_outside(points, limits)[:, None] > 0, np.nan, points)
        ax.plot(*points.T, _array(path.values), label=label, **style, **_dots(points))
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
    labelled = _labelled(curves)
    by_epoch = any(isinstance(curve, History) for _, curve in labelled)
    series = [item for label, curve in labelled for item in _series(label, curve)]
    if not series or not all(np.isfinite(values[:1]).any() for _, values in series):
        raise ValueError("losses needs at least one curve, and each must start with a finite value")
    shown = np.concatenate([_before_blow_up(values) for _, values in series])
    if log is None:
        log = bool(shown.min() >= 0 and shown.max() > 0)

    ax = ax or _new_axes()
    ax.set_yscale("log" if log else "linear")
    ceiling = shown.max() + 1e6 * np.abs(shown).max()  # Out of view, yet safe to transform.
    for (label, values), style in zip(series, _styles(series), strict=True):
        rounds = np.arange(len(values)) + int(by_epoch)
        marker = "o" if len(values) == 1 else ""
        ax.plot(rounds, np.minimum(values, ceiling), label=label, marker=marker, **style)
    if len(shown) < sum(len(values) for _, values in series):
        visible = shown[shown > 0] if log else shown
        ax.set_ylim(*_padded(visible.min(), visible.max(), log))
    ax.set(xlabel="epoch" if by_epoch else "step", ylabel="loss")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.grid(alpha=0.25)
    _legend(ax)
    return ax


def race(
    fn: Objective,
    paths: Paths,
    *,
    frames: int = 60,
    fps: int = 15,
    limits: Limits | None = None,
    ax: Axes | None = None,
) -> FuncAnimation:
    """Animate paths over the contours of ``fn``, all at the same step.

    Early steps are the long ones, so the clock starts slowly and speeds up. Write the result
    with ``.save("race.gif", writer=GifWriter())``, or show it in a notebook with ``.to_jshtml()``.
    The other arguments are those of :func:`contours`.
    """
    labelled = _labelled_paths(paths)
    if not labelled or frames < 2 or fps <= 0:
        raise ValueError("race needs at least one path, at least 2 frames and a positive fps")
    ax, trails = _draw_map(fn, labelled, limits, ax)
    _legend(ax, beside=True)  # Inside, it would jump about to dodge the moving lines.
    routes = [np.asarray(trail.get_xydata()) for trail in trails]
    clock = ax.text(0.02, 0.03, "", transform=ax.transAxes)
    last_step = max(len(path.points) for _, path in labelled) - 1

    def show(step: int) -> list[Line2D]:
        clock.set_text(f"step {step}")
        for trail, route in zip(trails, routes, strict=True):
            trail.set_data(*route[: step + 1].T)
            trail.set(marker="o", markersize=7, markevery=[-1])
        return trails

    steps = np.unique(np.round(last_step * np.linspace(0, 1, frames) ** 2).astype(int))
    return FuncAnimation(ax.figure, show, steps.tolist(), interval=1000 / fps)  # type: ignore[arg-type]


class GifWriter(AbstractMovieWriter):
    """Writes an animation as a small GIF that pauses on its last frame.

    matplotlib's own writer gives each frame a palette, so the still background flickers and is
    stored again and again. With one palette, a frame stores only what moved.
    """

    def __init__(self, fps: int = 15) -> None:
        super().__init__(fps=fps)

    def setup(self, fig: Figure, outfile: Any, dpi: float | None = None) -> None:
        super().setup(fig, outfile, dpi)
        self._frames: list[Image.Image] = []
        fig.draw_without_rendering()
        # Freeze the layout: redoing it for each frame is slow, and makes the axes creep.
        with plt.rc_context({"figure.autolayout": False, "figure.constrained_layout.use": False}):
            fig.set_layout_engine(None)

    def grab_frame(self, **savefig_kwargs: Any) -> None:
        pixels = io.BytesIO()
        self.fig.savefig(pixels, format="rgba", dpi=self.dpi, **savefig_kwargs)
        frame = Image.frombytes("RGBA", self.frame_size, pixels.getvalue())
        self._frames.append(frame.convert("RGB"))

    def finish(self) -> None:
        if not self._frames:  # Drawing failed, and its error is on the way up.
            return
        # Greys are reserved, or the background would be tinted. The 256th entry stays free for
        # the transparency that marks unchanged pixels.
        greys = np.repeat([*range(0, 252, 4), 255], 3).tolist()
        palette = self._frames[-1].quantize(255 - 64, Image.Quantize.MAXCOVERAGE)
        palette.putpalette(greys + palette.getpalette())
        first, *rest = (f.quantize(palette=palette, dither=Image.Dither.NONE) for f in self._frames)
        milliseconds = [1000 / self.fps] * len(rest) + [1500]
        first.save(self.outfile, save_all=True, append_images=rest, duration=milliseconds, loop=0)


def _draw_map(
    fn: Objective, labelled: list[tuple[str, Path]], limits: Limits | None, ax: Axes | None
) -> tuple[Axes, list[Line2D]]:
    """Draw contours and paths, and return the axes with each path's line."""
    limits = limits or _frame(fn, labelled)
    x, y, z = _sample(fn, limits, labelled)
    ax = ax or _new_axes()
    levels = _levels(z)
    # Darker is lower, in greys so that colour is left to the optimizers.
    shades = [str(shade) for shade in np.linspace(0.84, 1, len(levels) + 1)]
    ax.contourf(x, y, z, levels, colors=shades, extend="both")
    ax.contour(x, y, z, levels, colors="0.7", linewidths=0.5, linestyles="solid")

    trails = []
    for (label, path), style in zip(labelled, _styles(labelled), strict=True):
        points = _until_far_outside(_array(path.points), limits)
        trails += ax.plot(*points.T, label=label, linewidth=1.4, **style, **_dots(points))
        ax.plot(*points[0], "o", color="white", markeredgecolor="black", zorder=3)
    if isinstance(fn, Surface):
        for minimum in fn.minima:
            ax.plot(*minimum, "*", color="white", markeredgecolor="black", ms=13, zorder=1.9)
    ax.set(xlim=limits[0], ylim=limits[1], xlabel="θ₁", ylabel="θ₂")
    if labelled:
        _legend(ax)
    return ax, trails


# Labels and styles


def _labelled(items: Any) -> list[tuple[str, Any]]:
    if isinstance(items, Mapping):
        pairs = [(str(label), item) for label, item in items.items()]
    elif isinstance(items, Sequence) and all(isinstance(item, Path | History) for item in items):
        pairs = [(item.name, item) for item in items]
    else:
        pairs = [(getattr(items, "name", "loss"), items)]
    return [
        (f"{label} (diverged)" if getattr(item, "diverged", False) else label, item)
        for label, item in pairs
    ]


def _labelled_paths(paths: Paths) -> list[tuple[str, Path]]:
    labelled = _labelled(paths)
    for label, path in labelled:
        if not isinstance(path, Path):
            raise TypeError(f"Expected paths as minimize returns them, got {type(path).__name__}")
        if path.points.shape[1:] != (2,):
            shape = tuple(path.points.shape[1:])
            raise ValueError(f"Only points of shape (2,) can be drawn, but {label} has {shape}")
    return labelled


def _series(label: str, curve: Curve) -> list[tuple[str, np.ndarray]]:
    if not isinstance(curve, History):
        return [(label, _array(curve.values if isinstance(curve, Path) else curve))]
    series = [(label, _array(curve.loss))]
    if curve.validation_loss:
        series.append((f"{label}, validation", _array(curve.validation_loss)))
    return series


def _styles(labelled: Iterable[tuple[str, Any]]) -> list[dict[str, Any]]:
    """Give an optimizer its colour and other labels a spare one; dash lines that share a colour."""
    fixed = [colour(label) for label, _ in labelled]
    spare = cycle([c for c in _SPARE_COLOURS if c not in fixed] or [_NEUTRAL])
    colours = [next(spare) if c == _NEUTRAL else c for c in fixed]
    return [
        {"color": c, "linestyle": _LINE_STYLES[colours[:index].count(c) % len(_LINE_STYLES)]}
        for index, c in enumerate(colours)
    ]


def _dots(points: np.ndarray) -> dict[str, Any]:
    """Mark every step of a short path, and only the end of a long one."""
    if len(points) <= _MOST_MARKED_POINTS:
        return {"marker": "o", "markersize": 3}
    return {"marker": "o", "markersize": 5, "markevery": [-1]}


def _new_axes() -> Axes:
    return plt.subplots(layout="constrained")[1]


def _legend(ax: Axes, *, beside: bool = False) -> None:
    """List a few labels inside the axes, and many beside them, where they hide nothing."""
    if not beside and len(ax.get_legend_handles_labels()[1]) <= 4:
        ax.legend(fontsize="small")
    else:
        ax.legend(fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)


# What to show


def _array(values: Tensor | Sequence[float]) -> np.ndarray:
    return torch.as_tensor(values, dtype=torch.float64).numpy(force=True)


def _sample(
    fn: Objective, limits: Limits, labelled: list[tuple[str, Path]]
) -> tuple[np.ndarray, np.ndarray, np.ma.MaskedArray]:
    """Evaluate ``fn`` on a grid, in the dtype and on the device where the paths ran."""
    x, y = np.meshgrid(*(np.linspace(low, high, _GRID_SIDE) for low, high in limits))
    points = torch.from_numpy(np.stack([x.ravel(), y.ravel()], axis=1))
    if labelled:
        points = points.to(labelled[0][1].points)
    with torch.no_grad():
        try:
            z = torch.vmap(fn, chunk_size=_GRID_SIDE)(points)
        except RuntimeError:  # vmap cannot follow a branch on a value, or draw random numbers.
            z = torch.stack([fn(point) for point in points])
    return x, y, np.ma.masked_invalid(_array(z).reshape(x.shape))


def _levels(z: np.ma.MaskedArray) -> np.ndarray:
    """Space contours by area, not by height, so that flat valleys get as many as steep walls."""
    levels = np.unique(np.quantile(z.compressed(), np.linspace(0.05, 0.97, 16) ** 1.7))
    return levels if len(levels) > 1 else levels + np.array([-1, 1])


def _frame(fn: Objective, labelled: list[tuple[str, Path]]) -> Limits:
    if isinstance(fn, Surface):
        return fn.limits
    if not labelled:
        raise ValueError("Give limits=((x_min, x_max), (y_min, y_max)), or a path to frame")
    paths = [path for _, path in labelled]
    settled = [path.points for path in paths if not _runs_away(path)]
    # With nothing better to frame, the first steps show how the divergence begins.
    openings = [path.points[: 1 if settled else 4] for path in paths]
    points = np.concatenate([_array(part) for part in settled + openings])
    low, high = points.min(axis=0), points.max(axis=0)
    span = high - low
    margin = 0.25 * np.where(span > 0, span, span.max() or 1)
    return (low[0] - margin[0], high[0] + margin[0]), (low[1] - margin[1], high[1] + margin[1])


def _runs_away(path: Path) -> bool:
    """Whether a path overflowed, or was still speeding up at ten times its first pace."""
    strides = np.abs(np.diff(_array(path.points), axis=0)).max(axis=1)
    return path.diverged or (len(strides) > 1 and strides[-1] == strides.max() > 10 * strides[0])


def _distance_outside(points: np.ndarray, limits: Limits) -> np.ndarray:
    """How far outside the frame each point is, in frame widths; negative inside it."""
    low, high = np.sort(limits).T
    return (np.maximum(low - points, points - high) / (high - low)).max(axis=1)


def _until_far_outside(points: np.ndarray, limits: Limits) -> np.ndarray:
    """Cut a path that leaves for good, or its swings would hatch the whole frame."""
    gone = np.minimum.accumulate(_distance_outside(points, limits)[::-1])[::-1] > 1
    return points[: gone.argmax() + 1] if gone.any() else points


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

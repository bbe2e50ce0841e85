"""An animated race, and a writer that keeps its GIF small."""

import io
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.animation import AbstractMovieWriter, FuncAnimation
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from torchgd.descent import Function
from torchgd.plot.maps import Paths, draw_map, labelled_paths
from torchgd.plot.style import add_legend
from torchgd.surfaces import Limits


def race(
    fn: Function,
    paths: Paths,
    *,
    frames: int = 60,
    fps: int = 15,
    limits: Limits | None = None,
    ax: Axes | None = None,
) -> FuncAnimation:
    """Animate paths over the contours of ``fn``, all at the same step.

    Early steps are the long ones, so the clock starts slowly and speeds up. Write the result
    with ``.save("race.gif", writer=GifWriter(fps))``, or show it in a notebook with
    ``.to_jshtml()``. The other arguments are those of :func:`contours`.
    """
    labelled = labelled_paths(paths)
    if not labelled or frames < 2 or fps <= 0:
        raise ValueError("race needs at least one path, at least 2 frames and a positive fps")
    ax, trails = draw_map(fn, labelled, limits, ax)
    add_legend(ax, beside=True)  # Inside, it would jump about to dodge the moving lines.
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

"""Functions of two variables, each with one difficulty for gradient descent."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

__all__ = ["Surface", "beale", "plateau", "ravine", "rosenbrock", "saddle", "several_minima"]

Pair = tuple[float, float]
Limits = tuple[Pair, Pair]


@dataclass(frozen=True)
class Surface:
    """A height over the plane. Call it on one point, or on points of shape ``(..., 2)``.

    Attributes:
        height: the formula, as a function of x and y.
        start: a point from which descent meets the surface's difficulty.
        limits: the x range and the y range worth drawing.
        minima: every minimum, the lowest first.
    """

    height: Callable[[Tensor, Tensor], Tensor]
    start: Pair
    limits: Limits
    minima: tuple[Pair, ...] = ()

    def __call__(self, point: Tensor | Pair) -> Tensor:
        if not isinstance(point, Tensor):
            point = torch.tensor(point, dtype=torch.float64)
        if point.shape[-1:] != (2,):
            raise ValueError(f"A surface takes points of shape (..., 2), got {tuple(point.shape)}")
        return self.height(*point.unbind(-1))


beale = Surface(
    lambda x, y: (1.5 - x + x * y) ** 2 + (2.25 - x + x * y**2) ** 2 + (2.625 - x + x * y**3) ** 2,
    start=(1.0, 1.5),
    limits=((-1.0, 4.0), (-2.0, 2.0)),
    minima=((3.0, 0.5),),
)
"""Beale's function: steep walls around a flat, curved valley."""

rosenbrock = Surface(
    lambda x, y: (1 - x) ** 2 + 100 * (y - x**2) ** 2,
    start=(-1.2, 1.0),
    limits=((-2.0, 2.0), (-1.0, 3.0)),
    minima=((1.0, 1.0),),
)
"""Rosenbrock's function: a narrow valley along the parabola y = x²."""

saddle = Surface(
    lambda x, y: x**2 - y**2,
    start=(-1.5, 1e-6),
    limits=((-2.0, 2.0), (-2.0, 2.0)),
)
"""No gradient at the origin, and no minimum anywhere. The start is just off the ridge."""

ravine = Surface(
    lambda x, y: (x**2 + 50 * y**2) / 2,
    start=(-4.0, 1.0),
    limits=((-5.0, 2.0), (-1.5, 1.5)),
    minima=((0.0, 0.0),),
)
"""A quadratic bowl with curvature 1 along x and 50 along y."""

several_minima = Surface(
    # The slope along x is (x + 2)(x + 1) x (x - 1)(x - 2.5) / 4, so the minima are exact.
    lambda x, y: (x**6 / 6 - x**5 / 10 - 1.5 * x**4 + x**3 / 6 + 2.5 * x**2) / 4 + y**2,
    start=(-2.5, 1.2),
    limits=((-2.8, 3.2), (-1.6, 1.6)),
    minima=((2.5, 0.0), (-2.0, 0.0), (0.0, 0.0)),
)
"""Three basins in a row. The start lies over a shallow one."""

plateau = Surface(
    lambda x, y: 1 - torch.exp(-(x**2) / 2) + y**2 / 2,
    start=(-4.0, 1.2),
    limits=((-4.5, 2.0), (-1.6, 1.6)),
    minima=((0.0, 0.0),),
)
"""A well in a trough whose floor is almost level: the slope along x is 0.001 at the start."""

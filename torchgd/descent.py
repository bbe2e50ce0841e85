"""Descend a function of one tensor, and keep every point on the way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchgd.arrays import as_tensor
from torchgd.optimizers.points import holding_result
from torchgd.stepping import advance, descending, parameters_of, take_step

__all__ = ["Path", "minimize"]

Function = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Path:
    """The points that a descent visited.

    Attributes:
        points: the start, then the point after each step, stacked along the first dimension.
        values: the function at each point.
        name: the optimizer's class name, which plots use as the label.
        diverged: whether the descent ended early, on a point or value that is not finite.
            That point is left out.
    """

    points: Tensor
    values: Tensor
    name: str = "path"
    diverged: bool = False


def minimize(
    fn: Function,
    start: Tensor | Sequence[float] | float,
    make_optimizer: Callable[[list[Tensor]], Optimizer],
    *,
    steps: int,
    make_scheduler: Callable[[Optimizer], LRScheduler] | None = None,
) -> Path:
    """Take ``steps`` steps down ``fn`` from ``start``.

    Args:
        fn: maps a tensor shaped like ``start`` to one number.
        start: is copied. A floating-point tensor keeps its dtype and device; anything else
            becomes float64.
        make_optimizer: builds any optimizer from a list of parameters. For ``NAG`` the path
            holds θ, not the look-ahead point, and for a schedule-free optimizer the average.
        steps: how many steps to take, unless the descent overflows first.
        make_scheduler: builds a scheduler from the optimizer. It advances after every step.

    Example:
        >>> path = minimize(beale, (1.0, 1.5), lambda p: torchgd.Adam(p, lr=0.1), steps=500)
        >>> path.points.shape
        torch.Size([501, 2])
    """
    if not isinstance(steps, int | Integral) or steps < 0:
        raise ValueError(f"steps must be an integer of at least 0, got {steps!r}")
    if isinstance(make_optimizer, Optimizer):
        raise TypeError("make_optimizer must build the optimizer: pass `lambda p: SGD(p, lr=...)`")
    point = _as_parameter(start)
    optimizer = make_optimizer([point])
    if point not in parameters_of(optimizer):
        raise ValueError("make_optimizer must build the optimizer on the parameters it is given")
    scheduler = make_scheduler(optimizer) if make_scheduler else None

    def loss(backward: bool) -> Tensor:
        value = fn(point)
        if backward:
            value.backward(inputs=[point])  # Other tensors that fn uses keep their .grad.
        return value

    visits = [_visit(fn, point, optimizer)]
    if not _is_finite(visits[0]):
        raise ValueError(f"fn or start is not finite: fn({start}) is {visits[0][1].item()}")
    with descending(optimizer):
        for _ in range(steps):
            try:
                take_step(optimizer, loss)
            except FloatingPointError:  # Newton refuses a step that other rules would take to NaN.
                break
            visit = _visit(fn, point, optimizer)
            if not _is_finite(visit):
                break
            visits.append(visit)
            advance(scheduler, visit[1])

    points, values = map(torch.stack, zip(*visits, strict=True))
    return Path(points, values, type(optimizer).__name__, diverged=len(visits) <= steps)


def _as_parameter(start: Tensor | Sequence[float] | float) -> Tensor:
    if not (isinstance(start, Tensor) and (start.is_floating_point() or start.is_complex())):
        start = as_tensor(start).double()
    return start.detach().clone().requires_grad_()


def _visit(fn: Function, point: Tensor, optimizer: Optimizer) -> tuple[Tensor, Tensor]:
    """Return a copy of θ, and the function there."""
    with holding_result(optimizer):
        theta = point.detach().clone()
    value = fn(theta)
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise ValueError(f"fn must return a tensor that holds one number, got {value!r}")
    return theta, value.detach().reshape(())


def _is_finite(visit: tuple[Tensor, Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in visit)

"""How ``fit`` and ``minimize`` drive any optimizer and scheduler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from torchgd.optimizers.newton import Newton
from torchgd.optimizers.points import set_mode


@contextmanager
def descending(optimizer: Optimizer) -> Iterator[None]:
    """Call ``train()``, and ``eval()`` however the descent ends, if the optimizer has them."""
    set_mode(optimizer, training=True)
    try:
        yield
    finally:
        set_mode(optimizer, training=False)


def take_step(optimizer: Optimizer, loss: Callable[[bool], Tensor]) -> None:
    """Step down ``loss``, whose argument says whether it must call ``backward``."""
    backward = not isinstance(optimizer, Newton)  # Newton differentiates the loss itself.

    def closure() -> Tensor:
        optimizer.zero_grad()
        return loss(backward)

    optimizer.step(closure)  # type: ignore[arg-type]


def advance(scheduler: LRScheduler | None, loss: Tensor | float) -> None:
    if isinstance(scheduler, ReduceLROnPlateau):
        scheduler.step(float(loss))
    elif scheduler is not None:
        scheduler.step()


def parameters_of(optimizer: Optimizer) -> set[Tensor]:
    return {p for group in optimizer.param_groups for p in group["params"]}

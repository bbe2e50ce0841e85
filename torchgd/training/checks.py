"""Checks of ``fit``'s arguments, all made before the first step."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau
from torch.utils.data import DataLoader

from torchgd.stepping import parameters_of
from torchgd.training.batches import Data


def check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if count is None and name != "epochs":
            continue
        if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 1:
            for_all = ", or None for all the data" if name == "batch_size" else ""
            raise ValueError(f"{name} must be an integer of at least 1{for_all}, got {count!r}")


def check_instances(**arguments: Any) -> None:
    for name, argument in arguments.items():
        if isinstance(argument, type):
            raise TypeError(f"{name} is a class: pass an instance, {argument.__name__}(...)")


def check_batching(
    data: Data, validation: Data | None, batch_size: Any, epochs: int, steps_per_epoch: int | None
) -> None:
    if isinstance(data, DataLoader):
        if batch_size is None and data.drop_last:
            raise ValueError("Batch descent needs every sample, but the DataLoader has drop_last")
        if batch_size not in (None, "loader", data.batch_size):
            raise ValueError(
                f"batch_size is {batch_size}, but the DataLoader's is {data.batch_size}. "
                "Leave batch_size out, or pass the DataLoader's dataset."
            )
    elif batch_size == "loader":
        raise TypeError("Give batch_size: None for batch, 1 for stochastic, n for mini-batch")
    if isinstance(data, Iterator) and (batch_size is None or (epochs > 1 and not steps_per_epoch)):
        raise ValueError(
            "An iterator can be read only once. Give it a batch_size, with epochs=1 or "
            "steps_per_epoch; or pass a list or a Dataset."
        )
    if isinstance(validation, Iterator):
        raise ValueError("validation is read every epoch, but an iterator can be read only once")


def check_averaging(validate_averaged: bool, validation: Data | None, optimizer: Optimizer) -> None:
    if validate_averaged and validation is None:
        raise ValueError("validate_averaged needs validation data")
    if validate_averaged and all(g.get("ema_decay") is None for g in optimizer.param_groups):
        raise ValueError("validate_averaged needs an optimizer of torchgd's with an ema_decay")


def schedules_by_step(
    scheduler: LRScheduler | None, schedule_by: str | None, optimizer: Optimizer
) -> bool:
    if schedule_by not in (None, "epoch", "step"):
        raise ValueError(f'schedule_by must be "epoch" or "step", got {schedule_by!r}')
    if scheduler is not None and getattr(scheduler, "optimizer", None) is not optimizer:
        raise ValueError("scheduler must be a scheduler of the optimizer that fit is given")
    if schedule_by == "step" and isinstance(scheduler, ReduceLROnPlateau):
        raise ValueError("ReduceLROnPlateau watches an epoch's loss, so it cannot advance by step")
    return schedule_by == "step" if schedule_by else isinstance(scheduler, OneCycleLR | CyclicLR)


def first_parameter(model: nn.Module, optimizer: Optimizer) -> Tensor:
    if parameters_of(optimizer).isdisjoint(model.parameters()):
        raise ValueError("The optimizer holds none of the model's parameters")
    return next(model.parameters())

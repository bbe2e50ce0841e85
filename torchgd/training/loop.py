"""The loop of ``fit``."""

import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Literal

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from torchgd import compat
from torchgd.optimizers.points import holding_result, set_mode
from torchgd.training.batches import Batch, Batches, Data, in_epochs
from torchgd.training.checks import (
    check_batching,
    check_counts,
    check_instances,
    first_parameter,
    schedules_by_step,
)
from torchgd.training.history import History, Tally, diverging, is_climbing
from torchgd.training.objective import LossFn, Objective
from torchgd.training.progress import Status

_BLOW_UP_FACTOR = 1e6
_CHUNK_SIZE = 1024


def fit(
    model: nn.Module,
    loss_fn: LossFn,
    data: Data,
    optimizer: Optimizer,
    *,
    batch_size: int | Literal["loader"] | None = "loader",
    epochs: int,
    patience: int | None = None,
    min_delta: float = 0.0,
    validation: Data | None = None,
    scheduler: LRScheduler | None = None,
    schedule_by: Literal["epoch", "step"] | None = None,
    seed: int | None = None,
    chunk_size: int | None = None,
    steps_per_epoch: int | None = None,
    progress: bool = True,
) -> History:
    """Train ``model`` on ``loss_fn(model(inputs), targets)``.

    Args:
        model: is trained in training mode, and left in the mode it had. Batches move to its device.
        loss_fn: returns one number for a batch, usually the mean.
        data: a pair of tensors or a Dataset, reshuffled each epoch; a DataLoader; or a stream,
            which is any other iterable of ``(input, target)`` samples.
        optimizer: any optimizer, including those that need a closure. One with ``train()`` and
            ``eval()`` is left in eval mode, so the model holds its result.
        batch_size: ``None`` for batch descent, 1 for stochastic, n for mini-batch. Leave it out
            to step once for each batch of a DataLoader.
        epochs: the most epochs to run.
        patience: stop after this many epochs without a new best loss, which is the validation
            loss if there is one.
        min_delta: the margin by which a new best must win.
        validation: data to measure after each epoch, in evaluation mode.
        scheduler: a scheduler of ``optimizer``.
        schedule_by: when the scheduler advances: by default each step for OneCycleLR and
            CyclicLR, and each epoch for the rest.
        seed: fixes the shuffling and dropout, and leaves torch's global generator as it was.
        chunk_size: how many samples batch descent runs through the model at once: by default
            1,024, or all of them for a model with BatchNorm or spectral normalisation.
        steps_per_epoch: end an epoch after this many steps, as an endless stream needs.
        progress: report the epoch and loss on standard error.

    Raises:
        FloatingPointError: the loss is not finite, or is a million times the first batch's.

    Example:
        >>> optimizer = torchgd.Adam(model.parameters())
        >>> history = fit(model, nn.MSELoss(), (x, y), optimizer, batch_size=32, epochs=10)
    """
    check_instances(model=model, loss_fn=loss_fn, optimizer=optimizer)
    check_counts(
        epochs=epochs,
        patience=patience,
        batch_size=None if batch_size == "loader" else batch_size,
        chunk_size=chunk_size,
        steps_per_epoch=steps_per_epoch,
    )
    if not min_delta >= 0:
        raise ValueError(f"min_delta must be at least 0, got {min_delta}")
    check_batching(data, validation, batch_size, epochs, steps_per_epoch)
    by_step = schedules_by_step(scheduler, schedule_by, optimizer)
    like = first_parameter(model, optimizer)
    size = int((batch_size != "loader" and batch_size) or chunk_size or _CHUNK_SIZE)
    batches = Batches(data, size, like, shuffle=batch_size is not None)
    held_out = None if validation is None else Batches(validation, size, like, shuffle=False)
    chunked = batch_size is None and _runs_in_chunks(model, batches, chunk_size)

    objective = Objective(model, loss_fn, optimizer, whole=batch_size is None, chunked=chunked)
    history = History(name=type(optimizer).__name__)
    watched = history.loss if held_out is None else history.validation_loss
    sign = -1 if optimizer.param_groups[0].get("maximize") else 1
    skips = any(group.get("skip_nonfinite") for group in optimizer.param_groups)
    best, best_epoch = math.inf, 0

    set_mode(optimizer, training=True)
    with _seeded(seed, like.device), _in_mode(model, training=True), Status(progress) as status:
        one_pass: Iterable[Batch | Batches] = [batches] if batch_size is None else batches
        for epoch, steps in enumerate(in_epochs(one_pass, epochs, steps_per_epoch), 1):
            lr = float(optimizer.param_groups[0].get("lr", math.nan))
            tally = Tally(epoch, lr, sums=objective.sums, skips=skips)
            for samples in steps:
                objective.step(samples, tally)
                if scheduler is not None and by_step:
                    scheduler.step()
                status.update(history, epochs, tally.steps)
            if steps_per_epoch and epoch > 1 and not tally.steps:
                break  # The stream has ended.

            history.loss.append(tally.loss())
            history.lr.append(lr)
            if epoch == 1:
                ceiling = _BLOW_UP_FACTOR * max(abs(tally.opening_loss()), 1)
            if sign * history.loss[-1] > ceiling:
                raise FloatingPointError(diverging(history.loss[-1], epoch, lr))
            if held_out is not None:
                with torch.no_grad(), _in_mode(model, training=False), holding_result(optimizer):
                    history.validation_loss.append(objective.over(held_out, backward=False).item())
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(watched[-1])
            elif scheduler is not None and not by_step:
                scheduler.step()

            if sign * watched[-1] < best - min_delta:
                best, best_epoch = sign * watched[-1], epoch
            elif patience is not None and epoch - best_epoch >= patience:
                climbing = is_climbing([sign * loss for loss in history.loss], patience)
                if climbing:
                    warnings.warn(diverging(history.loss[-1], epoch, lr), stacklevel=2)
                history.converged = not climbing and math.isfinite(watched[-1])
                break
        status.update(history, epochs)
    set_mode(optimizer, training=False)
    return history


def _runs_in_chunks(model: nn.Module, chunks: Batches, chunk_size: int | None) -> bool:
    """Layers that learn from each forward pass get one piece, unless chunks are asked for."""
    has_batch_norm = any(map(compat.is_batch_norm, model.modules()))
    has_spectral_norm = any(name.endswith("_u") for name, _ in model.named_buffers())
    if not (has_batch_norm or has_spectral_norm):
        return True
    if chunk_size is None:
        return False
    if len(list(islice(chunks, 2))) > 1:
        warnings.warn(
            "BatchNorm and spectral normalisation update on every chunk, so the gradient differs "
            "from that of one whole batch. For that, leave chunk_size out.",
            stacklevel=3,
        )
    return True


@contextmanager
def _seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    if seed is None:
        yield
        return
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        # torch.manual_seed would also reseed the GPUs whose state is not being kept.
        torch.default_generator.manual_seed(int(seed))
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(int(seed))
        yield


@contextmanager
def _in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode

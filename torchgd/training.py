"""One training loop for batch, stochastic and mini-batch gradient descent."""

import math
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, pairwise, repeat
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, nll_loss
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from torchgd.optimizers.newton import Newton

__all__ = ["History", "fit"]

T = TypeVar("T")
Batch = tuple[Tensor, Tensor]
Data = Batch | Dataset[Any] | Iterable[Any]
LossFn = Callable[[Any, Tensor], Tensor]

_BLOW_UP_FACTOR = 1e6
_GATHERED_ELEMENTS = 1 << 14
_STEPS_BETWEEN_GPU_READS = 64


@dataclass
class History:
    """What :func:`fit` saw, one entry an epoch.

    Attributes:
        loss: the mean over the epoch's samples, each measured just before the step that used it.
        validation_loss: measured after the epoch; empty without validation data.
        lr: the first parameter group's learning rate as the epoch began.
        converged: whether training stopped because the loss had settled for ``patience`` epochs.
        name: the optimizer's class name, which plots use as the label.
    """

    loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    lr: list[float] = field(default_factory=list)
    converged: bool = False
    name: str = "loss"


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
    chunk_size: int = 1024,
    steps_per_epoch: int | None = None,
    progress: bool = True,
) -> History:
    """Train ``model`` on ``loss_fn(model(inputs), targets)``.

    Args:
        model: is trained in training mode, and left in the mode it had. Batches move to its device.
        loss_fn: returns the mean over a batch, or is a torch loss with ``reduction="sum"``.
        data: a pair of tensors or a Dataset, reshuffled each epoch; a DataLoader; or a stream,
            which is any other iterable of ``(input, target)`` samples.
        optimizer: any optimizer, including those that need a closure.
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
        chunk_size: how many samples batch descent holds at once.
        steps_per_epoch: end an epoch after this many steps, as an endless stream needs.
        progress: report the epoch and loss on standard error.

    Raises:
        FloatingPointError: the loss is not finite, or is a million times the first epoch's.

    Example:
        >>> optimizer = torchgd.Adam(model.parameters())
        >>> history = fit(model, nn.MSELoss(), (x, y), optimizer, batch_size=32, epochs=10)
    """
    _check_counts(
        epochs=epochs,
        patience=patience,
        batch_size=None if batch_size == "loader" else batch_size,
        chunk_size=chunk_size,
        steps_per_epoch=steps_per_epoch,
    )
    if not min_delta >= 0:
        raise ValueError(f"min_delta must be at least 0, got {min_delta}")
    _check_batching(data, validation, batch_size, epochs, steps_per_epoch)
    by_step = _schedules_by_step(scheduler, schedule_by, optimizer)
    device = _device_of(model, optimizer)
    size = batch_size if isinstance(batch_size, int) else chunk_size
    batches = _Batches(data, size, device, shuffle=batch_size is not None)
    held_out = None if validation is None else _Batches(validation, size, device, shuffle=False)
    if batch_size is None:
        _warn_about_batch_norm(model, batches)

    objective = _Objective(model, loss_fn, optimizer)
    history = History(name=type(optimizer).__name__)
    watched = history.loss if held_out is None else history.validation_loss
    sign = -1 if optimizer.param_groups[0].get("maximize") else 1
    best, best_epoch = math.inf, 0

    with _seeded(seed, device), _in_mode(model, training=True), _Status(progress) as status:
        one_pass: Iterable[Batch | _Batches] = [batches] if batch_size is None else batches
        for epoch, steps in enumerate(_epochs(one_pass, epochs, steps_per_epoch), 1):
            lr = float(optimizer.param_groups[0].get("lr", math.nan))
            tally = _Tally(epoch, lr, sums=objective.sums)
            for samples in steps:
                objective.step(samples, tally)
                if scheduler is not None and by_step:
                    scheduler.step()
                status.update(history, epochs, tally.steps)
            if steps_per_epoch and epoch > 1 and not tally.steps:
                break  # The stream has ended.

            history.loss.append(tally.loss())
            history.lr.append(lr)
            if sign * history.loss[-1] > _BLOW_UP_FACTOR * max(abs(history.loss[0]), 1):
                raise FloatingPointError(_diverging(history.loss[-1], epoch, lr))
            if held_out is not None:
                with torch.no_grad(), _in_mode(model, training=False):
                    history.validation_loss.append(objective.over(held_out, backward=False).item())
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(watched[-1])
            elif scheduler is not None and not by_step:
                scheduler.step()

            if sign * watched[-1] < best - min_delta:
                best, best_epoch = sign * watched[-1], epoch
            elif patience is not None and epoch - best_epoch >= patience:
                climbing = _is_climbing([sign * loss for loss in history.loss], patience)
                if climbing:
                    warnings.warn(_diverging(history.loss[-1], epoch, lr), stacklevel=2)
                history.converged = not climbing and math.isfinite(watched[-1])
                break
        status.update(history, epochs)
    return history


# Data


class _Batches:
    """Any kind of data as ``(inputs, targets)`` on one device. Each iteration is a new pass."""

    def __init__(self, data: Any, size: int, device: torch.device, *, shuffle: bool) -> None:
        if type(data) is TensorDataset:  # Indexing its tensors beats collating its samples.
            data = data.tensors
        if _is_pair(data):
            data = _as_batch([torch.as_tensor(part).detach() for part in data])
        elif isinstance(data, Tensor | dict) or not isinstance(data, Dataset | Iterable):
            raise TypeError(
                "Expected (inputs, targets), a Dataset, a DataLoader or a stream of samples, "
                f"got {type(data).__name__}"
            )
        if not _is_stream(data) and len(data[0] if _is_pair(data) else data) == 0:
            raise ValueError("The data holds no samples")
        self.data, self.size, self.device, self.shuffle = data, size, device, shuffle

    def __iter__(self) -> Iterator[Batch]:
        if _is_pair(self.data):
            return self._shuffled(*self.data) if self.shuffle else self._moved(self._slices)
        return self._moved(map(_as_batch, self._collated()))

    def _moved(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        return ((inputs.to(self.device), targets.to(self.device)) for inputs, targets in batches)

    @cached_property
    def _slices(self) -> list[Batch]:
        return list(self._split(*self.data))

    def _split(self, inputs: Tensor, targets: Tensor) -> Iterator[Batch]:
        return zip(inputs.split(self.size), targets.split(self.size), strict=True)

    def _shuffled(self, inputs: Tensor, targets: Tensor) -> Iterator[Batch]:
        # Small batches are gathered many at a time, as each gather has a fixed cost.
        batch_elements = self.size * (inputs[0].numel() + targets[0].numel())
        block = self.size * max(1, _GATHERED_ELEMENTS // batch_elements)
        for picks in torch.randperm(len(inputs)).to(inputs.device).split(block):
            gathered = (t.index_select(0, picks.to(t.device)) for t in (inputs, targets))
            yield from self._split(*(t.to(self.device) for t in gathered))

    def _collated(self) -> Iterable[Any]:
        data = self.data
        if isinstance(data, DataLoader):
            return data
        samples = iter(data) if _is_stream(data) else (data[i] for i in self._order(len(data)))
        return map(default_collate, iter(lambda: list(islice(samples, self.size)), []))

    def _order(self, length: int) -> Iterable[int]:
        return torch.randperm(length).tolist() if self.shuffle else range(length)


def _is_pair(data: Any) -> bool:
    """Whether ``data`` is whole tensors or arrays, rather than a list of samples."""
    return isinstance(data, tuple | list) and len(data) > 0 and hasattr(data[0], "shape")


def _is_stream(data: Any) -> bool:
    indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return isinstance(data, IterableDataset) or not indexable


def _as_batch(batch: Any) -> Batch:
    match batch:
        case (Tensor() as inputs, Tensor() as targets) if inputs.dim() and targets.dim():
            if len(inputs) != len(targets):
                raise ValueError(f"Got {len(inputs)} inputs but {len(targets)} targets")
            return inputs, targets
    raise TypeError(
        "The data must give pairs of an input and a target, which batch into two tensors whose "
        "first dimension counts the samples"
    )


def _epochs(one_pass: Iterable[T], epochs: int, steps: int | None) -> Iterator[Iterable[T]]:
    """Yield each epoch's work: a whole pass, or the next ``steps`` items of repeated passes."""
    if steps is None:
        return repeat(one_pass, epochs)

    def passes() -> Iterator[T]:
        while first := list(islice(items := iter(one_pass), 1)):
            yield from first
            yield from items

    endless = passes()
    return (islice(endless, steps) for _ in range(epochs))


# The loss


class _Tally:
    """One epoch's loss, checked for divergence as it is added up."""

    def __init__(self, epoch: int, lr: float, *, sums: bool) -> None:
        self.epoch, self.lr, self.sums = epoch, lr, sums
        self.steps = self.samples = 0
        self.total = 0.0
        self.unread: list[tuple[Tensor, int]] = []

    def add(self, loss: Tensor, samples: int) -> None:
        self.steps += 1
        if loss.is_cpu:
            self._count(loss.item(), samples)
            return
        # Reading a loss off a GPU stalls its queue, so only the first step and a few others do.
        self.unread.append((loss.detach(), samples))
        if self.steps % _STEPS_BETWEEN_GPU_READS == 1:
            self._read()

    def loss(self) -> float:
        self._read()
        if not self.samples:
            raise ValueError(f"The data gave no samples in epoch {self.epoch}")
        return self.total if self.sums else self.total / self.samples

    def _read(self) -> None:
        for loss, samples in self.unread:
            self._count(loss.item(), samples)
        self.unread.clear()

    def _count(self, value: float, samples: int) -> None:
        if not math.isfinite(value):
            raise FloatingPointError(self._not_finite(value))
        self.total += value if self.sums else value * samples
        self.samples += samples

    def _not_finite(self, value: float) -> str:
        advice = "check the data and the model for NaN or inf."
        if self.epoch == self.steps == 1:
            return f"The loss is {value} before any step, whatever the learning rate: {advice}"
        return f"{_diverging(value, self.epoch, self.lr)} If that does not help, {advice}"


class _Objective:
    """The loss of a model, over one batch or exactly over many, and the step that lowers it."""

    def __init__(self, model: nn.Module, loss_fn: LossFn, optimizer: Optimizer) -> None:
        self.model, self.loss_fn, self.optimizer = model, loss_fn, optimizer
        self.sums = self._setting("reduction", "mean") == "sum"
        function = getattr(loss_fn, "func", loss_fn)
        self.by_class = isinstance(function, nn.CrossEntropyLoss | nn.NLLLoss)
        self.by_class |= function in (cross_entropy, nll_loss)

    def step(self, samples: Batch | _Batches, tally: _Tally) -> None:
        backward = not isinstance(self.optimizer, Newton)  # Newton differentiates the loss itself.
        steps_before = tally.steps

        def closure() -> Tensor:
            self.optimizer.zero_grad()
            if isinstance(samples, _Batches):
                loss, count = self.over(samples, backward=backward), 1
            else:
                loss, count = self._of_batch(*samples), samples[1].shape[0]
                if backward:
                    loss.backward()
            if tally.steps == steps_before:  # LBFGS calls again, at trial points.
                tally.add(loss, count)
            return loss

        self.optimizer.step(closure)  # type: ignore[arg-type]

    def over(self, chunks: _Batches, *, backward: bool) -> Tensor:
        """Return the loss that one batch of all the chunks would give, and its gradient too."""
        total: Tensor | None = None
        first_count = shares = 0.0
        for inputs, targets in chunks:
            if not (count := self._terms(targets)):
                continue
            # The total count is known only at the end; the first keeps 16-bit values in range.
            first_count = first_count or count
            shares += count / first_count
            loss = self._of_batch(inputs, targets)
            if count != first_count:
                loss = loss * (count / first_count)
            if backward:
                loss.backward()
                loss = loss.detach()
            if loss.itemsize < 4:
                loss = loss.float()
            total = loss if total is None else total + loss
        if total is None:
            raise ValueError("The data gave no samples")
        if self.sums or shares == 1:
            return total
        if backward:
            for p in _parameters(self.optimizer):
                if p.grad is not None:
                    p.grad /= shares
        return total / shares

    def _of_batch(self, inputs: Tensor, targets: Tensor) -> Tensor:
        loss = self.loss_fn(self.model(inputs), targets)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ValueError("loss_fn must return a tensor of one number: the mean over the batch")
        return loss

    def _terms(self, targets: Tensor) -> float:
        """What the loss divides by. Class losses count class weights and skip ignored targets."""
        if self.sums:
            return 1
        if not self.by_class or targets.is_floating_point():
            return targets.shape[0]
        labels = targets[targets != self._setting("ignore_index", -100)]
        weight = self._setting("weight", None)
        return len(labels) if weight is None else weight[labels.long()].sum().item()

    def _setting(self, name: str, default: Any) -> Any:
        """Read an option of a torch loss module, or of a ``functools.partial``."""
        return getattr(self.loss_fn, "keywords", {}).get(name, getattr(self.loss_fn, name, default))


def _is_climbing(losses: list[float], patience: int) -> bool:
    """Whether the loss stopped improving by rising: from its start, or in every recent epoch."""
    recent = losses[-patience - 1 :]
    rose_throughout = patience > 2 and all(a < b for a, b in pairwise(recent))
    low = min(losses[0], recent[0]) if rose_throughout else losses[0]
    return losses[-1] > low + 0.1 * abs(low)


def _diverging(loss: float, epoch: int, lr: float) -> str:
    return (
        f"The loss is diverging: it reached {loss:.4g} in epoch {epoch}. "
        f"Lower the learning rate (it is {lr:g}), or scale the inputs."
    )


# Checks, all made before the first step


def _check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if count is None and name not in ("epochs", "chunk_size"):
            continue
        if isinstance(count, bool) or not isinstance(count, int) or count < 1:
            raise ValueError(f"{name} must be an integer of at least 1, got {count!r}")


def _check_batching(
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


def _warn_about_batch_norm(model: nn.Module, chunks: _Batches) -> None:
    has_batch_norm = any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in model.modules())
    if has_batch_norm and len(list(islice(chunks, 2))) > 1:
        warnings.warn(
            "BatchNorm takes its statistics from one chunk at a time, so the gradient differs "
            "from that of one whole batch. For that, make one chunk hold all the data.",
            stacklevel=3,
        )


def _schedules_by_step(
    scheduler: LRScheduler | None, schedule_by: str | None, optimizer: Optimizer
) -> bool:
    if schedule_by not in (None, "epoch", "step"):
        raise ValueError(f'schedule_by must be "epoch" or "step", got {schedule_by!r}')
    if scheduler is not None and getattr(scheduler, "optimizer", None) is not optimizer:
        raise ValueError("scheduler must be a scheduler of the optimizer that fit is given")
    if schedule_by == "step" and isinstance(scheduler, ReduceLROnPlateau):
        raise ValueError("ReduceLROnPlateau watches an epoch's loss, so it cannot advance by step")
    return schedule_by == "step" if schedule_by else isinstance(scheduler, OneCycleLR | CyclicLR)


def _device_of(model: nn.Module, optimizer: Optimizer) -> torch.device:
    if _parameters(optimizer).isdisjoint(model.parameters()):
        raise ValueError("The optimizer holds none of the model's parameters")
    return next(model.parameters()).device


def _parameters(optimizer: Optimizer) -> set[Tensor]:
    return {p for group in optimizer.param_groups for p in group["params"]}


# Around the loop


@contextmanager
def _seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    if seed is None:
        yield
        return
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        # torch.manual_seed would also reseed the GPUs whose state is not being kept.
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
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


class _Status:
    """A line of progress: rewritten in place on a terminal, and repeated sparingly in a log."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.in_place = enabled and sys.stderr.isatty()
        self.interval = 0.1 if self.in_place else 5.0
        self.due = time.monotonic() + self.interval

    def __enter__(self) -> "_Status":
        return self

    def __exit__(self, *exception: object) -> None:
        if self.in_place:
            print(file=sys.stderr)

    def update(self, history: History, epochs: int, step: int | None = None) -> None:
        """Show the step in progress if a line is due; with no step, show the outcome."""
        if not self.enabled or (step and time.monotonic() < self.due):
            return
        self.due = time.monotonic() + self.interval
        line = f"epoch {len(history.loss) + bool(step)}/{epochs}"
        line += f"  step {step}" if step else ""
        line += f"  loss {history.loss[-1]:.4g}" if history.loss else ""
        line += f"  validation {history.validation_loss[-1]:.4g}" if history.validation_loss else ""
        line += "  converged" if history.converged else ""
        sys.stderr.write(f"\r{line:<72}" if self.in_place else f"{line}\n")
        sys.stderr.flush()

"""The loss of a model, on one batch or exactly on all the data, and the step that lowers it."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

from torchgd import compat
from torchgd.optimizers.newton import Newton
from torchgd.training.batches import Batch, Batches
from torchgd.training.history import Tally

LossFn = Callable[[Any, Tensor], Tensor]

# The loss of all the data follows from these losses' values on its chunks. A subclass may differ.
_CLASS_LOSSES = (nn.CrossEntropyLoss, F.cross_entropy, nn.NLLLoss, F.nll_loss)
_ELEMENT_LOSSES = (
    *(nn.MSELoss, F.mse_loss, nn.L1Loss, F.l1_loss),
    *(nn.HuberLoss, F.huber_loss, nn.SmoothL1Loss, F.smooth_l1_loss),
    *(nn.BCELoss, F.binary_cross_entropy, nn.BCEWithLogitsLoss, F.binary_cross_entropy_with_logits),
)


class Objective:
    """Steps and measures a model. With ``whole``, a set of chunks counts as one batch."""

    def __init__(
        self, model: nn.Module, loss_fn: LossFn, optimizer: Optimizer, *, whole: bool, chunked: bool
    ) -> None:
        self.model, self.loss_fn, self.optimizer = model, loss_fn, optimizer
        self.whole, self.chunked = whole, chunked
        self.sums = self._setting("reduction", "mean") == "sum"
        kind = (
            type(loss_fn) if isinstance(loss_fn, nn.Module) else getattr(loss_fn, "func", loss_fn)
        )
        self.by_class = kind in _CLASS_LOSSES
        self.by_element = kind in _ELEMENT_LOSSES

    def step(self, samples: Batch | Batches, tally: Tally) -> None:
        backward = not isinstance(self.optimizer, Newton)  # Newton differentiates the loss itself.
        steps_before = tally.steps

        def closure() -> Tensor:
            self.optimizer.zero_grad()
            if isinstance(samples, Batches):
                loss, count = self.over(samples, backward=backward), 1
            else:
                inputs, targets = samples
                loss, count = self._loss(self.model(inputs), targets, backward), targets.shape[0]
            if tally.steps == steps_before:  # LBFGS calls again, at trial points.
                tally.add(loss, count)
            return loss

        self.optimizer.step(closure)  # type: ignore[arg-type]

    def over(self, chunks: Batches, *, backward: bool) -> Tensor:
        """Return the loss over all the chunks, and with ``backward`` leave its gradient."""
        if self.whole and not (self.chunked and (self.by_class or self.by_element)):
            return self._joined(chunks, backward)
        with getattr(self.optimizer, "accumulating", nullcontext)():
            return self._accumulated(chunks, backward)

    def _joined(self, chunks: Batches, backward: bool) -> Tensor:
        """Call the loss once, on all the outputs, which is exact whatever the loss computes."""
        device, parts = chunks.device, list(chunks.unmoved())
        if not parts:
            raise ValueError("The data gave no samples")
        inputs, targets = zip(*parts, strict=True)

        def forward(chunk: Tensor, *_: Tensor) -> Any:
            return self.model(chunk.to(device))

        if len(inputs) > 1 and self.chunked:
            # Checkpointing recomputes a chunk's activations rather than keep them. It replays
            # dropout only on the devices of its arguments, hence the parameter.
            run = partial(checkpoint, forward, use_reentrant=False) if backward else forward
            parameter = next(self.model.parameters())
            pieces = [run(chunk, parameter) for chunk in inputs]
            # An output that is not one for each sample, such as a penalty, cannot be joined.
            self.chunked = all(map(_is_per_sample, pieces, inputs))
        if len(inputs) > 1 and self.chunked:
            outputs = compat.pytree().tree_map(_join, *pieces)
        else:
            outputs = forward(_join(*inputs))
        return self._loss(outputs, _join(*targets).to(device), backward)

    def _accumulated(self, chunks: Batches, backward: bool) -> Tensor:
        """Weigh each chunk's loss by its share of the terms, holding one chunk at a time."""
        total: Tensor | None = None
        first_count = shares = 0.0
        for inputs, targets in chunks:
            if not (count := self._terms(targets)):
                continue
            # The total count is known only at the end; the first keeps 16-bit values in range.
            first_count = first_count or count
            shares += count / first_count
            loss = self._loss(self.model(inputs), targets, backward, count / first_count)
            if loss.itemsize < 4:
                loss = loss.float()
            total = loss if total is None else total + loss
        if total is None:
            raise ValueError("The data gave no samples")
        if self.sums or shares == 1:
            return total
        if backward:
            for p in parameters_of(self.optimizer):
                if p.grad is not None:
                    p.grad /= shares
        return total / shares

    def _loss(self, outputs: Any, targets: Tensor, backward: bool, share: float = 1) -> Tensor:
        if self.by_element and isinstance(outputs, Tensor) and outputs.dim() != targets.dim():
            _refuse_cross_product(outputs.shape, targets.shape)
        loss = self.loss_fn(outputs, targets)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ValueError("loss_fn must return a tensor of one number, such as the batch's mean")
        if share != 1:
            loss = loss * share
        if not backward:
            return loss
        loss.backward()
        return loss.detach()

    def _terms(self, targets: Tensor) -> float:
        """What the loss divides by. Class losses count class weights and skip ignored targets."""
        if self.sums:
            return 1
        if not self.by_class or targets.is_floating_point():
            return targets.numel() if self.by_class or self.by_element else targets.shape[0]
        counted = targets != self._setting("ignore_index", -100)
        weight = self._setting("weight", None)
        if weight is None:
            return counted.count_nonzero().item()
        return weight[targets[counted].long()].sum().item()

    def _setting(self, name: str, default: Any) -> Any:
        """Read an option of a torch loss module, or of a ``functools.partial``."""
        return getattr(self.loss_fn, "keywords", {}).get(name, getattr(self.loss_fn, name, default))


def _is_per_sample(outputs: Any, inputs: Tensor) -> bool:
    return all(
        isinstance(output, Tensor) and torch.atleast_1d(output).shape[0] == len(inputs)
        for output in compat.pytree().tree_leaves(outputs)
    )


def _refuse_cross_product(outputs: torch.Size, targets: torch.Size) -> None:
    if torch.broadcast_shapes(outputs, targets).numel() > max(outputs.numel(), targets.numel()):
        raise ValueError(
            f"Outputs of shape {tuple(outputs)} and targets of shape {tuple(targets)} would be "
            "compared each with each. Give them one shape."
        )


def _join(*chunks: Tensor) -> Tensor:
    if len(chunks) == 1:
        return chunks[0]
    try:
        return torch.cat(torch.atleast_1d(chunks))  # squeeze() leaves a lone sample no dimension.
    except (RuntimeError, TypeError) as error:
        error.add_note("Batch descent joins its chunks into one batch, so their shapes must agree.")
        raise


def parameters_of(optimizer: Optimizer) -> set[Tensor]:
    return {p for group in optimizer.param_groups for p in group["params"]}

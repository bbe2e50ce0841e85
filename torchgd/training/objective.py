"""The loss of a model, on one batch or exactly on all the data, and the step that lowers it."""

from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor, atleast_1d
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

from torchgd import compat
from torchgd.stepping import parameters_of, take_step
from torchgd.training.batches import Batch, Batches, join, whole_parts
from torchgd.training.feeding import Feeder
from torchgd.training.history import Tally
from torchgd.training.metrics import Scores


class Objective:
    """Steps and measures a model. With ``whole``, a set of chunks counts as one batch."""

    def __init__(
        self,
        source: Batches,
        feeder: Feeder,
        scores: Scores,
        optimizer: Optimizer,
        *,
        whole: bool,
        chunked: bool,
    ) -> None:
        self.feeder, self.scores, self.optimizer = feeder, scores, optimizer
        self.model, self.criterion = feeder.model, scores.criterion
        self.whole, self.chunked, self.source = whole, chunked, source
        self.evenly = not whole and self.criterion.weighs_evenly(whole_parts(source.data)[1])

    def step(self, batch: Batch | None, tally: Tally) -> None:
        """Step on one batch of the source, or on all of it."""
        source, steps_before = self.source, tally.steps

        def measure(backward: bool) -> Tensor:
            is_first = tally.steps == steps_before  # LBFGS calls again, at trial points.
            if batch is None:
                loss = self.over(source, backward=backward, scored=is_first)
                terms: Tensor | int = 1
            else:
                outputs = self._forward(batch[0], source)
                targets = self._targets(batch[1], outputs, source)
                loss = self._loss(outputs, targets, backward)
                terms = targets.shape[0] if self.evenly else self.criterion.terms(targets)
                if self.scores.metrics and is_first and (not tally.skips or loss.isfinite()):
                    self.scores.add(outputs, targets)
            if is_first:
                tally.add(loss, terms)
            return loss

        take_step(self.optimizer, measure)

    def over(self, chunks: Batches, *, backward: bool, scored: bool = True) -> Tensor:
        """Return the loss over all the chunks, and with ``backward`` leave its gradient."""
        if self.whole and not (self.chunked and self.criterion.adds_up):
            return self._joined(chunks, backward, scored)
        with getattr(self.optimizer, "accumulating", nullcontext)():
            return self._accumulated(chunks, backward, scored)

    def _joined(self, chunks: Batches, backward: bool, scored: bool) -> Tensor:
        """Call the loss once, on all the outputs, which is exact whatever the loss computes."""
        device, parts = chunks.device, list(chunks.unmoved())
        if not parts:
            raise ValueError("The data gave no samples")
        inputs, targets = zip(*parts, strict=True)

        def forward(chunk: Tensor, *_: Tensor) -> Any:
            return self._forward(chunk.to(device), chunks)

        if len(inputs) > 1 and self.chunked:
            # Checkpointing recomputes a chunk's activations rather than keep them. It replays
            # dropout only on the devices of its arguments, hence the parameter.
            run = partial(checkpoint, forward, use_reentrant=False) if backward else forward
            parameter = next(self.model.parameters())
            pieces = [run(chunk, parameter) for chunk in inputs]
            # An output that is not one for each sample, such as a penalty, cannot be joined.
            self.chunked = all(map(_is_per_sample, pieces, inputs))
        if len(inputs) > 1 and self.chunked:
            outputs = compat.pytree().tree_map(join, *pieces)
        else:
            outputs = forward(join(*inputs))
        joined = self._targets(join(*targets).to(device), outputs, chunks)
        if scored:
            self.scores.add(outputs, joined)
        return self._loss(outputs, joined, backward)

    def _accumulated(self, chunks: Batches, backward: bool, scored: bool) -> Tensor:
        """Weigh each chunk's loss by its share of the terms, holding one chunk at a time."""
        total: Tensor | None = None
        first_count = shares = 0.0
        for inputs, targets in chunks:
            outputs = self._forward(inputs, chunks)
            targets = self._targets(targets, outputs, chunks)
            if not (count := float(self.criterion.terms(targets))):
                continue
            if scored:
                self.scores.add(outputs, targets)
            # The total count is known only at the end; the first keeps 16-bit values in range.
            first_count = first_count or count
            shares += count / first_count
            loss = self._loss(outputs, targets, backward, count / first_count)
            del outputs  # before the next chunk's are made
            if loss.itemsize < 4:
                loss = loss.float()
            total = loss if total is None else total + loss
        if total is None:
            raise ValueError("The data gave no samples")
        if self.criterion.sums or shares == 1:
            return total
        if backward:
            for p in parameters_of(self.optimizer):
                if p.grad is not None:
                    p.grad /= shares
        return total / shares

    def _loss(self, outputs: Any, targets: Tensor, backward: bool, share: float = 1) -> Tensor:
        loss = self.criterion(outputs, targets)
        if share != 1:
            loss = loss * share
        if not backward:
            return loss
        loss.backward()
        return loss.detach()

    def _forward(self, inputs: Tensor, source: Batches) -> Any:
        return self.feeder(inputs) if source.converted_inputs else self.model(inputs)

    def _targets(self, targets: Tensor, outputs: Any, source: Batches) -> Tensor:
        return self.criterion.suited(targets, outputs, converted=source.converted_targets)


def _is_per_sample(outputs: Any, inputs: Tensor) -> bool:
    return all(
        isinstance(output, Tensor) and atleast_1d(output).shape[0] == len(inputs)
        for output in compat.pytree().tree_leaves(outputs)
    )

"""The machine's streaming bandwidth, and the bytes that a step cannot avoid moving."""

from collections.abc import Mapping

import torch

from benchmarks.timing import Task, Timing
from benchmarks.trial import Trial


class Streams:
    """Plain passes over arrays far larger than any cache; the best of them is the bandwidth.

    They update in place, as an optimizer does. A CPU reads a line before it overwrites it, so a
    copy would move bytes that go uncounted there and flatter whatever is compared with it.
    """

    def __init__(self, device: str) -> None:
        elements = 2**28 if device == "cuda" else 2**26
        x, y, z = (torch.full((elements,), value, device=device) for value in (1.0, 0.1, 0.2))
        passes = {
            "x = -x": (x.neg_, 2),
            "x += y": (lambda: x.add_(y), 3),
            "x += y * z": (lambda: x.addcmul_(y, z), 4),
        }
        if device == "cuda":
            passes["x = y"] = (lambda: x.copy_(y), 2)
        self.tasks = {name: Task(run) for name, (run, _) in passes.items()}
        self._bytes = {name: arrays * x.nbytes for name, (_, arrays) in passes.items()}

    def bytes_per_second(self, timings: Mapping[str, Timing]) -> float:
        return max(moved / timings[name].median for name, moved in self._bytes.items())


def bytes_moved(trial: Trial, gradient_reads: int) -> int:
    """Weights and state are read and written once; gradients are only read."""
    weights = sum(param.nbytes for param in trial.params)
    states = trial.optimizer.state.values()
    state = sum(item.nbytes for items in states for item in items.values() if torch.is_tensor(item))
    return 2 * (weights + state) + gradient_reads * weights

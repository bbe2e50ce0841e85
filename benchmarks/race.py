"""Check that contenders compute the same update, then time them side by side."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from benchmarks.contenders import OURS, Factory
from torchgd.selftest.timing import Task, Timing, interleave
from torchgd.selftest.trial import Trial, Workload

Action = Callable[[Optimizer], Callable[[], object]]

# Relative errors of the update. One unit in the last place of a bf16 weight is a tenth of it.
TOLERANCE = 0.005
TOLERANCE_16_BIT = 0.15


def step(optimizer: Optimizer) -> Callable[[], object]:
    return optimizer.step


@dataclass(frozen=True)
class Result:
    """A timing for each contender, or the reason why it is out of the race."""

    timings: dict[str, Timing]
    excluded: dict[str, str]

    def speed_up(self, rivals: Collection[str] | None = None) -> float | None:
        """How many times faster torchgd is than the fastest of `rivals`, by default of all."""
        names = self.timings.keys() - {OURS} if rivals is None else self.timings.keys() & rivals
        times = [self.timings[name].median for name in names]
        return min(times) / self.timings[OURS].median if times else None

    def columns(self) -> dict[str, Any]:
        times = {OURS: self.timings[OURS], **self.timings, **self.excluded}
        return {"speed-up": self.speed_up(), **times}


class Race:
    """The first entry is the oracle. A rival that fails or departs from it is left out."""

    def __init__(
        self, entries: Mapping[str, tuple[Factory, Workload]], tolerance: float = TOLERANCE
    ) -> None:
        (oracle, entry), *others = entries.items()
        self.trials = {oracle: Trial(*entry)}
        self.excluded: dict[str, str] = {}
        expected = self.trials[oracle].update()
        self.device = expected.device.type
        for name, entry in others:
            try:
                trial = Trial(*entry)
            except Exception as error:
                if name == OURS:
                    raise
                self.excluded[name] = f"raises {type(error).__name__}"
                continue
            difference = ((trial.update() - expected).norm() / expected.norm()).item()
            if difference <= tolerance:
                self.trials[name] = trial
            elif name == OURS:
                raise RuntimeError(f"{OURS}'s update differs from {oracle}'s by {difference:.2%}")
            else:
                self.excluded[name] = "wrong update"

    @classmethod
    def on(
        cls, workload: Workload, contenders: Mapping[str, Factory], tolerance: float = TOLERANCE
    ) -> "Race":
        return cls({name: (make, workload) for name, make in contenders.items()}, tolerance)

    def tasks(self, action: Action = step) -> dict[str, Task]:
        return {
            name: Task(action(trial.optimizer), prepare=trial.fresh_gradients)
            for name, trial in self.trials.items()
        }

    def run(self, seconds: float, action: Action = step) -> Result:
        return Result(interleave(self.tasks(action), self.device, seconds), self.excluded)

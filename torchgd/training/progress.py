"""The progress line of ``fit``."""

import sys
import time

from torchgd.training.history import History


class Status:
    """A line of progress: rewritten in place on a terminal, and repeated sparingly in a log."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.in_place = enabled and sys.stderr.isatty()
        self.interval = 0.1 if self.in_place else 5.0
        self.due = time.monotonic() + self.interval

    def __enter__(self) -> "Status":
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
        for name, values in (history.validation_metrics or history.metrics).items():
            line += f"  {name} {values[-1]:.4g}"
        line += "  converged" if history.converged else ""
        sys.stderr.write(f"\r{line:<72}" if self.in_place else f"{line}\n")
        sys.stderr.flush()

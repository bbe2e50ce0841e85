"""What ``fit`` tells the user when training fails."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from torchgd.training.batches import Batches
from torchgd.training.history import History
from torchgd.training.weights import not_finite


def require_finite(model: nn.Module, never_finite: list[str], history: History) -> None:
    if spoilt := [name for name in not_finite(model) if name not in never_finite]:
        history.converged = False
        raise FloatingPointError(
            f"{spoilt[0]} holds NaN or inf after epoch {len(history.loss)}, though the loss was "
            "finite. Look for an infinite slope, such as a square root's at 0, lower the learning "
            "rate, or give the optimizer skip_nonfinite=True."
        )


@contextmanager
def naming_flaws(data: Batches) -> Iterator[None]:
    """Add to a FloatingPointError where the data is not finite."""
    try:
        yield
    except FloatingPointError as error:
        error.args = (f"{error}{data.first_flaw()}",)
        raise


@contextmanager
def handing_over(history: History) -> Iterator[None]:
    """Let any exception, Ctrl-C included, carry the history."""
    try:
        yield
    except BaseException as error:
        vars(error)["history"] = history
        if history.loss:
            error.add_note("The epochs so far are in this exception's attribute `history`.")
        raise

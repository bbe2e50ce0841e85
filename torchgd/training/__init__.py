"""One training loop for batch, stochastic and mini-batch gradient descent."""

from torchgd.training.history import History
from torchgd.training.loop import fit

__all__ = ["History", "fit"]

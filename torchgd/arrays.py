"""NumPy arrays and pandas tables as tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_tensor(values: Any) -> Tensor:
    """Shares memory where it can: torch takes neither read-only arrays nor negative strides."""
    if isinstance(values, Tensor):
        return values.detach()
    return torch.from_numpy(np.require(values, requirements=["C", "W", "E"]))

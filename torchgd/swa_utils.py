"""torch's weight averaging, so that `from torchgd.swa_utils import ...` works."""

from torch.optim.swa_utils import *  # noqa: F403
from torch.optim.swa_utils import __all__ as __all__

"""The ways to run stages. A backend is a subclass of `batch.Batch`, named here."""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from torchgd.backends.cpu import threads as threads  # it must hear of every fork from now on

if TYPE_CHECKING:
    from torchgd.backends.batch import Batch

BACKENDS = {
    "numba": "cpu.batch.NumbaBatch",
    "triton": "cuda.batch.TritonBatch",
    "eager": "eager.batch.EagerBatch",
}
# By type of device. Any other takes the eager backend.
PREFERRED = {"cpu": "numba", "cuda": "triton"}


@cache
def load(name: str) -> type["Batch"]:
    """Numba and Triton are slow to import, so each waits until a step needs it."""
    module, cls = BACKENDS[name].rsplit(".", 1)
    return getattr(import_module(f"{__name__}.{module}"), cls)

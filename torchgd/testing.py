"""Helpers for testing a rule on every backend."""

from collections.abc import Iterator
from contextlib import contextmanager

from torchgd import backends

__all__ = ["use_backend"]


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Send CPU tensors to "numba", "triton" or "eager", in all threads, for steps taken inside.

    Triton runs on the CPU only in its interpreter: set TRITON_INTERPRET=1 before importing it.
    """
    if name not in backends.BACKENDS:
        raise ValueError(f"the backends are {', '.join(backends.BACKENDS)}, not {name!r}")
    before, backends.PREFERRED["cpu"] = backends.PREFERRED["cpu"], name
    try:
        yield
    finally:
        backends.PREFERRED["cpu"] = before

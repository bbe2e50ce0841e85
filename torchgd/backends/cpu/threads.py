"""The threads that run a kernel: torch's own OpenMP team, or else a pool."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from torchgd import compat

FORKED_WITHOUT_EXEC = 0x40  # a flag of Linux's


class OpenMP(NamedTuple):
    """The addresses of its functions."""

    parallel: int
    thread_number: int


def _find_openmp() -> OpenMP | None:
    """torch's team is awake after a backward pass, and a second pool would fight it for cores."""
    if os.name != "posix" or _is_forked():
        return None
    # In the dynamic linker's order, so that a preloaded OpenMP wins here as it does in torch.
    for library in (None, compat.library()):
        with suppress(AttributeError):
            functions = (
                ctypes.CDLL(library)[name] for name in ("GOMP_parallel", "omp_get_thread_num")
            )
            return OpenMP(*map(compat.address_of, functions))
    return None


def _is_forked() -> bool:
    """For a fork that came before this module was imported."""
    with suppress(OSError):
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & FORKED_WITHOUT_EXEC)
    return False


def _forget_parents_threads() -> None:
    """A forked child inherits thread pools without their threads, and OpenMP's would hang it."""
    global openmp, pool
    openmp, pool = None, ThreadPoolExecutor(os.cpu_count(), "torchgd")


openmp, pool = _find_openmp(), ThreadPoolExecutor(os.cpu_count(), "torchgd")
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_threads)

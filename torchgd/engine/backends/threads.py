"""Runs one C function on several threads at once."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

# torch's own OpenMP team is already awake after a backward pass, and a second pool would fight
# it for the cores. Builds without GNU OpenMP's entry point get a pool all the same.
openmp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if openmp_parallel is not None:
    openmp_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    openmp_parallel.restype = None

pool = ThreadPoolExecutor(os.cpu_count(), "torchgd")


def run_on_threads(function: Any, argument: int, threads: int) -> None:
    """Call the ctypes `function` on at most this many threads, and wait for all of them."""
    if openmp_parallel is not None:
        openmp_parallel(function, argument, threads, 0)
        return
    helpers = [pool.submit(function, argument) for _ in range(threads - 1)]
    try:
        function(argument)
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()


def _forget_parents_threads() -> None:
    """A forked child inherits thread pools without their threads, and OpenMP's would hang it."""
    global openmp_parallel, pool
    openmp_parallel, pool = None, ThreadPoolExecutor(os.cpu_count(), "torchgd")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_threads)

"""Two gloo processes that stay up from one test to the next, and run each test's body."""

import inspect
import os
import traceback
from datetime import timedelta
from functools import wraps
from importlib import import_module
from multiprocessing import get_context
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from torchgd.testing import use_backend

TIMEOUT = 180  # seconds


def on_both_ranks(test):
    """Run a test in both processes. Its arguments are pickled."""

    @wraps(test)
    def relay(*, ranks, **arguments):
        ranks.run(test.__module__, test.__name__, arguments)

    signature = inspect.signature(test)
    fixture = inspect.Parameter("ranks", inspect.Parameter.KEYWORD_ONLY)
    relay.__signature__ = signature.replace(parameters=[*signature.parameters.values(), fixture])
    return relay


class Ranks:
    def __init__(self, folders):
        self._folders, self._processes, self._pipes = folders, [], []

    def run(self, *request):
        if not self._processes:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send(request)
            pending = self._pipes.copy()
            while pending:
                ready = wait(pending, TIMEOUT)
                assert ready, "a rank hangs"
                pending.remove(ready[0])
                if failure := ready[0].recv():
                    raise AssertionError(failure)
        except BaseException:
            self.stop()  # the other rank may be waiting in a collective
            raise

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join(TIMEOUT)
        self._processes, self._pipes = [], []

    def _start(self):
        context = get_context("spawn")
        rendezvous = (self._folders.mktemp("gloo") / "rendezvous").as_uri()
        for rank in range(2):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(rank, rendezvous, theirs), daemon=True)
            process.start()
            self._processes.append(process)
            self._pipes.append(ours)


def serve(rank, rendezvous, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rendezvous, timedelta(seconds=TIMEOUT), 2, rank)
    while True:
        module, name, arguments = pipe.recv()
        interpreted = "backend" in arguments and arguments["backend"].is_interpreted
        torch.manual_seed(0)
        try:
            with use_backend("triton" if interpreted else "numba"):
                getattr(import_module(module), name).__wrapped__(**arguments)
        except BaseException:  # pytest's own failures are not Exceptions
            pipe.send(f"on rank {rank}:\n{traceback.format_exc()}")
        else:
            pipe.send(None)

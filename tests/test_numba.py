"""What is particular to the CPU kernel: vector code, threads and the disk cache."""

import ctypes
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numba
import pytest
import torch
from support import EVERY_CLASS, assert_identical, give_gradients, label, pipeline_of, snapshot
from torch.nn import Parameter

import torchgd
from torchgd.backends.cpu import kernel, threads
from torchgd.compat import address_of


def optimised_llvm(sweep):
    function = kernel.specialise(sweep.kernel_code, bool(sweep.along))
    return numba.cfunc(numba.void(*[numba.int64] * 8), error_model="numpy")(function).inspect_llvm()


@pytest.mark.parametrize(
    ("row", "dtype"),
    [(row, torch.float32) for row in EVERY_CLASS] + [(("Adam", {}), torch.bfloat16)],
    ids=lambda value: label(value) if isinstance(value, tuple) else str(value),
)
def test_the_loop_is_vectorised_and_free_of_doubles(row, dtype):
    optimizer = getattr(torchgd, row[0])([Parameter(torch.ones(1, dtype=dtype))], **row[1])
    update = pipeline_of(optimizer).writes[-1]
    assert not any(i.per_element and i.dtype == torch.float64 for i in update.kernel_code.sweep)
    assert re.search(r"f(add|sub) <(vscale x )?\d+ x float>", optimised_llvm(update))


def test_the_norm_is_vectorised():
    norm, _ = pipeline_of(torchgd.NormalizedGD([torch.ones(1)], lr=1.0)).sweeps
    llvm = optimised_llvm(norm)
    assert re.search(r"fadd [a-z ]*<(vscale x )?\d+ x float>", llvm)


@pytest.mark.parametrize("pool", ["torch's", "our own"])
def test_results_do_not_depend_on_the_threads(pool, monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    if pool == "our own":
        monkeypatch.setattr(threads, "openmp", None)

    def run(count):
        torch.manual_seed(0)
        shapes = [(100_003, torch.float32), (7, torch.float32), (90_001, torch.bfloat16)]
        optimizer = torchgd.Adam(
            [Parameter(torch.randn(n).to(d)) for n, d in shapes], max_grad_norm=1.0
        )
        give_gradients(optimizer)
        torch.set_num_threads(count)
        for _ in range(3):
            optimizer.step()
        assert torch.get_num_threads() == count
        assert {row.backend for row in torchgd.explain(optimizer)} == {"numba"}
        return snapshot(optimizer), optimizer.grad_norm

    alone, norm = run(1)
    for count in (2, 5):
        together, shared_norm = run(count)
        assert_identical(together, alone)
        assert shared_norm == norm


def test_a_team_smaller_than_asked_still_does_everything(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    run = ctypes.CFUNCTYPE(None, ctypes.c_int64)
    alone = ctypes.CFUNCTYPE(None, run, ctypes.c_int64)(lambda function, job: function(job))
    first = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)
    monkeypatch.setattr(threads, "openmp", threads.OpenMP(*map(address_of, (alone, first))))
    p = Parameter(torch.zeros(200_000))
    p.grad = torch.ones_like(p)
    torchgd.SGD([p], lr=1.0).step()
    assert (p == -1).all()


SCRIPT = """
import sys, torch, torchgd
assert not {{"numba", "triton", "matplotlib"}} & sys.modules.keys()

class Mine(torchgd.FusedOptimizer):
    @staticmethod
    def rule(p, g, state, group):
        return p + {increment} * g

p = torch.zeros(1)
p.grad = torch.ones(1)
optimizer = Mine([p], {{}})
optimizer.step()
from torchgd.backends.cpu.kernel import compile_code
[sweep] = optimizer._stepper.plan.batches[0].pipeline.sweeps
print(p.item(), compile_code(sweep.kernel_code, False, None).cache_hits)
"""


def in_a_new_process(increment, **environment):
    command = [sys.executable, "-c", SCRIPT.format(increment=increment)]
    root = Path(torchgd.__file__).parents[1]
    return subprocess.Popen(
        command, env=os.environ | environment, cwd=root, stdout=subprocess.PIPE, text=True
    )


def answers(*processes):
    return [process.communicate(timeout=300)[0].split() for process in processes]


@pytest.mark.ecosystem
def test_the_disk_cache_survives_concurrent_writers_and_an_edited_rule(tmp_path):
    def start(increment):
        return in_a_new_process(increment, NUMBA_CACHE_DIR=str(tmp_path))

    assert [value for value, _ in answers(start(2), start(2))] == ["2.0", "2.0"]
    assert answers(start(2), start(3)) == [["2.0", "1"], ["3.0", "0"]]


def test_a_step_works_with_nowhere_to_cache(monkeypatch):
    def refuse(self):
        raise PermissionError

    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", refuse)
    kernel.compile_code.cache_clear()
    p = Parameter(torch.zeros(1))
    p.grad = torch.ones(1)
    torchgd.SGD([p], lr=1.0).step()
    assert p == -1


@pytest.mark.parametrize(("dtype", "kept"), [(torch.float32, 1e-36), (torch.float64, 1e-306)])
def test_a_decaying_average_reaches_zero_and_normal_numbers_stay(dtype, kept):
    p = Parameter(torch.ones(2, dtype=dtype))
    optimizer = torchgd.Adam([p])
    p.grad = torch.full_like(p, kept)
    optimizer.step()
    p.grad[0] = 0
    for _ in range(200):
        optimizer.step()
    average = optimizer.state[p]["exp_avg"].tolist()
    assert average == [0, pytest.approx(kept, rel=1e-5, abs=0)]
    assert torchgd.explain(optimizer)[0].backend == "numba"

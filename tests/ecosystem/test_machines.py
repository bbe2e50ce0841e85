"""Many cores, other OpenMP libraries, forks, old processors and damaged caches."""

import os
import shutil
import subprocess
import sys
from ctypes.util import find_library
from pathlib import Path

import pytest

import torchgd

pytestmark = pytest.mark.ecosystem
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and fork")

TIMEOUT = 120  # seconds

PRELUDE = """
import os, torch, torchgd

def threads():
    return set(os.listdir("/proc/self/task"))

def ones(*sizes, dtype=torch.float32):
    params = [torch.ones(size, dtype=dtype) for size in sizes]
    for p in params:
        p.grad = torch.ones_like(p)
    return params

def descend(params):
    optimizer = torchgd.SGD(params, lr=0.25)
    for _ in range(2):
        optimizer.step()
    assert all((p == 0.5).all() for p in params)
    return {row.backend for row in torchgd.explain(optimizer)}
"""


def output_of(script, **environment):
    result = subprocess.run(
        [sys.executable, "-c", PRELUDE + script],
        # Threads that spin would crawl on a machine with fewer cores than threads.
        env=os.environ | {"OMP_WAIT_POLICY": "passive"} | environment,
        cwd=Path(torchgd.__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=2 * TIMEOUT,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


TRAINING = """
torch.set_num_threads(16)
model = torch.nn.Sequential(torch.nn.Linear(784, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
optimizer, x, seen = torchgd.Adam(model.parameters()), torch.randn(64, 784), set()
for iteration in range(25):
    if iteration == 5:
        warm = seen.copy()
    optimizer.zero_grad()
    model(x).square().mean().backward()
    seen |= threads()
    optimizer.step()
    seen |= threads()
print(len(seen - warm), {row.backend for row in torchgd.explain(optimizer)})
"""


@linux_only
def test_training_on_16_threads_starts_no_new_ones():
    assert output_of(TRAINING) == "0 {'numba'}"


PRELOADED = """
torch.set_num_threads(2)
descend(ones(1))  # loading the compiler may start threads of its own
params = ones(1 << 20)  # filled by torch's team
team = threads()
backends = descend(params)
print(len(threads() - team), backends)
"""


@linux_only
@pytest.mark.parametrize("name", ["omp", "iomp5"], ids=["LLVM", "Intel"])
def test_a_preloaded_openmp_serves_the_step_too(name):
    if not (library := find_library(name)):
        pytest.skip(f"lib{name} is not installed")
    environment = {"LD_PRELOAD": library, "KMP_AFFINITY": "granularity=fine,compact,1,0"}
    assert output_of(PRELOADED, **environment) == "0 {'numba'}"


FORKED = f"""
import multiprocessing

torch.set_num_threads(2)
torch.ones(1 << 20).exp()  # starts the OpenMP threads, which a fork leaves behind
params = ones(*8 * [10_000])  # each too small for torch to ask for those threads
context = multiprocessing.get_context("fork")
child = context.Process(target=lambda: print(descend(params)), daemon=True)
child.start()
child.join({TIMEOUT})
assert child.exitcode is not None, "the child hangs"
"""


@linux_only
def test_a_forked_child_takes_the_first_step_ever():
    assert output_of(FORKED) == "{'numba'}"


HALF = "print(descend(ones(100, dtype=torch.float16)))"


@pytest.fixture(scope="module")
def filled_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    output_of(f"{HALF}; descend(ones(100))", NUMBA_CACHE_DIR=str(folder))
    return folder


@pytest.fixture
def cache(filled_cache, tmp_path):
    """A disk cache with this processor's kernels for float16 and float32."""
    return shutil.copytree(filled_cache, tmp_path / "cache")


def test_float16_when_numba_targets_a_generic_processor(cache):
    backends = output_of(HALF, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(cache))
    assert backends in ("{'numba'}", "{'eager'}")


@pytest.mark.parametrize(("pattern", "kept"), [("*.nbi", 0), ("*.nbc", 0.5)], ids=["index", "code"])
def test_a_cache_file_cut_short_is_compiled_again(cache, pattern, kept):
    files = list(cache.rglob(pattern))
    assert files
    for file in files:
        os.truncate(file, int(kept * file.stat().st_size))
    assert output_of("print(descend(ones(100)))", NUMBA_CACHE_DIR=str(cache)) == "{'numba'}"

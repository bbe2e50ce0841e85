"""Steps beside other processes and threads."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from support import Backend, Pair, assert_near
from torch.multiprocessing import get_context
from torch.utils.data import DataLoader

import torchgd

pytestmark = [
    pytest.mark.ecosystem,
    pytest.mark.filterwarnings("ignore:.*use of fork.. may lead to deadlocks"),
]

NUMBA = Backend("numba", "cpu")
LARGE = 1 << 17  # enough elements for a step to use several threads
TIMEOUT = 120  # seconds


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def run_here_and_in_a_child(method, function, *arguments):
    arguments += (get_context(method).Lock(),)
    child = get_context(method).Process(target=function, args=arguments)
    child.start()
    try:
        function(*arguments)
        child.join(TIMEOUT)
        assert child.exitcode == 0
    finally:
        child.kill()


def descend(start):
    """A dataset's own small optimization, as in making adversarial examples."""
    pair = Pair(NUMBA, "Adam", [torch.nn.Parameter(start.clone())])
    pair.step(times=2)
    pair.assert_agree()
    return start


def test_steps_beside_and_inside_dataloader_workers():
    pair = Pair(NUMBA, "AdamW", NUMBA.params(LARGE))
    pair.step()
    options = {"num_workers": 2, "timeout": TIMEOUT, "multiprocessing_context": "fork"}
    loader = DataLoader(torch.randn(4, LARGE), batch_size=None, collate_fn=descend, **options)
    for _ in range(2):  # each epoch forks anew
        for grad in loader:
            pair.step([grad])
    assert pair.ours.state[pair.params[0]]["step"] == 9
    pair.assert_agree()


def hogwild(optimizer, grads, turn):
    """Steps take turns, so that the result is known. Both processes give the same gradient."""
    for param, grad in zip(optimizer.param_groups[0]["params"], grads, strict=True):
        param.grad = grad
    for _ in range(3):
        assert turn.acquire(timeout=TIMEOUT)
        optimizer.step()
        turn.release()
    NUMBA.assert_serves(optimizer)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_hogwild_updates_shared_weights_and_state(method):
    pair = Pair(NUMBA, "AdamW", NUMBA.params(LARGE, (3, 4)))
    pair.step()  # wakes the OpenMP threads, which a fork leaves behind
    for param in pair.params:
        for tensor in param, *pair.ours.state[param].values():
            tensor.share_memory_()
    pair.step()
    run_here_and_in_a_child(method, hogwild, pair.ours, [p.grad for p in pair.params])
    for _ in range(6):
        pair.oracle.step()
    pair.step()
    pair.assert_agree()


def hogwild_with_own_optimizer(param, grad, turn):
    # No state: torch would fill it on OpenMP's threads, which hangs a forked child.
    hogwild(torchgd.SGD([param], lr=0.1), [grad], turn)


def test_hogwild_with_an_optimizer_made_after_the_fork():
    pair = Pair(NUMBA, "SGD", [p.share_memory_() for p in NUMBA.params(LARGE)], lr=0.1)
    pair.step()
    [param] = pair.params
    run_here_and_in_a_child("fork", hogwild_with_own_optimizer, param, param.grad)
    for _ in range(6):
        pair.oracle.step()
    assert_near(param, pair.copies[0])


@pytest.mark.parametrize("names", [("AdamW", "AdamW"), ("RMSprop", "Adamax")], ids="-".join)
@pytest.mark.parametrize("backend", [NUMBA, Backend("eager", "cpu")], ids=["numba", "eager"])
def test_two_optimizers_on_two_threads(backend, names):
    together = Barrier(2, timeout=TIMEOUT)

    def train(name, params, grads):
        together.wait()  # so that tracing and compiling overlap too
        pair = Pair(backend, name, params)
        for grad in grads:
            pair.set_gradients([grad, grad[:7]])
            together.wait()
            pair.ours.step()
            pair.oracle.step()
        return pair

    params = [backend.params(LARGE, 7) for _ in names]
    with ThreadPoolExecutor(2) as pool:
        for pair in pool.map(train, names, params, torch.randn(2, 10, LARGE), timeout=TIMEOUT):
            pair.assert_agree()

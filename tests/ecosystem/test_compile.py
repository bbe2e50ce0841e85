"""torch.compile around a step: the same results as torch.optim, and no recompilation."""

from functools import partial

import pytest
import torch
from support import Backend, assert_near
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import torchgd

pytestmark = pytest.mark.ecosystem


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


class Run:
    """Each way to put a step under `wrap` is a method that takes a batch and gives the loss."""

    def __init__(self, make, device, wrap=lambda function: function):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)).to(device)
        self.optimizer = make(self.model.parameters())
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.7)
        self.step = wrap(self.optimizer.step)
        self.whole, self.whole_with_closure = wrap(self.whole), wrap(self.whole_with_closure)

    def backward(self, x):
        self.optimizer.zero_grad()
        loss = (self.model(x) - x[:, :3]).square().mean()
        loss.backward()
        return loss.detach()

    def whole(self, x):
        loss = self.backward(x)
        self.optimizer.step()
        return loss

    def whole_with_closure(self, x):
        return self.optimizer.step(lambda: self.backward(x))

    def alone(self, x):
        loss = self.backward(x)
        self.step()
        return loss

    def alone_with_closure(self, x):
        return self.step(lambda: self.backward(x))


def assert_follows_torch(ours, oracle, way, device):
    for step, x in enumerate(torch.randn(6, 8, 6, device=device)):
        # The first step finds no gradients and no state, so the second may be traced anew.
        with torch.compiler.set_stance("default" if step < 2 else "fail_on_recompile"):
            assert_near(getattr(ours, way)(x), getattr(oracle, way)(x), "loss")
        ours.schedule.step()
        oracle.schedule.step()
    for p, q in zip(ours.model.parameters(), oracle.model.parameters(), strict=True):
        assert_near(p, q, "parameter")
        for key, value in oracle.optimizer.state[q].items():
            assert_near(ours.optimizer.state[p][key], value, key)


@pytest.mark.parametrize("lr", [float, torch.tensor], ids=["float", "tensor"])
@pytest.mark.parametrize("way", ["whole", "whole_with_closure", "alone", "alone_with_closure"])
def test_a_changing_learning_rate_recompiles_nothing(way, lr):
    compiler = CompileCounterWithBackend("aot_eager")
    make = partial(torchgd.AdamW, lr=lr(0.05))
    ours = Run(make, "cpu", torch.compile(backend=compiler))
    oracle = Run(partial(torch.optim.AdamW, lr=0.05, foreach=False), "cpu")
    assert_follows_torch(ours, oracle, way, "cpu")
    assert bool(compiler.frame_count) == (way != "alone")  # the model, and nothing of the step
    Backend("numba", "cpu").assert_serves(ours.optimizer)


def test_clipping_inside_a_compiled_step(backend):
    make = partial(backend.make, "SGD", lr=0.05, momentum=0.9, max_grad_norm=0.1)
    ours = Run(make, backend.device, torch.compile(backend="aot_eager"))
    oracle = Run(partial(torch.optim.SGD, lr=0.05, momentum=0.9, foreach=False), backend.device)
    norms = []
    oracle.optimizer.register_step_pre_hook(
        lambda *_: norms.append(nn.utils.clip_grad_norm_(oracle.model.parameters(), 0.1))
    )
    assert_follows_torch(ours, oracle, "whole", backend.device)

    # Reading the step's figures from compiled code, as a training step that logs them does.
    compiler, optimizer = CompileCounterWithBackend("aot_eager"), ours.optimizer
    read = torch.compile(lambda: (optimizer.grad_norm, optimizer.step_skipped), backend=compiler)
    norm, skipped = read()
    assert_near(norm.float(), norms[-1])
    assert not skipped
    assert compiler.frame_count == 0
    backend.assert_serves(ours.optimizer)

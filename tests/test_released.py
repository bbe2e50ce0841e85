"""Checkpoints of every release open forever.

`released/write.py` wrote `released/0.1.0` with the code of commit d06ebf8. Never rewrite those
files: if a test fails here, the code needs a migration.
"""

from pathlib import Path

import pytest
import torch
from support import EVERY_CLASS, assert_near, params_of
from torch.nn import Parameter

import torchgd

RELEASE = Path(__file__).parent / "released" / "0.1.0"
TOOLS = ("Newton", "ZScore", "MinMax")
UNRELEASED = {"Adafactor", "LAMB", "LARS", "AdamWScheduleFree", "Prodigy"}
PLAIN = torch.load(RELEASE / "plain.pt", weights_only=True)
FUSED = [label for label in PLAIN if label not in TOOLS]


def unpickle(label, device="cpu"):
    return torch.load(RELEASE / "pickled.pt", device, weights_only=False)[label]


def assert_whole_and_steps_on(backend, optimizer, case):
    [p] = params_of(optimizer)
    state = optimizer.state[p]
    assert {key: (str(t.dtype), t.tolist()) for key, t in state.items()} == case["state"]
    assert p.tolist() == case["weight"]
    assert optimizer.master_weight(p).tolist() == case["master"]

    p.grad = torch.tensor(case["gradient"]).to(p)
    optimizer.step()
    expected = torch.tensor(case["next_weight"])
    if p.dtype == torch.float32:
        assert_near(p, expected)
    else:  # rounding noise is no part of a checkpoint, so either neighbour will do
        last_place = torch.finfo(p.dtype).eps
        torch.testing.assert_close(p.detach().float().cpu(), expected, rtol=last_place, atol=0)
    backend.assert_serves(optimizer)


def test_every_class_is_there():
    assert {name for name, _ in EVERY_CLASS} - UNRELEASED <= set(FUSED)


@pytest.mark.parametrize("label", FUSED)
def test_a_state_dict(backend, label):
    case = PLAIN[label]
    p = Parameter(torch.tensor(case["weight"]).to(backend.device, getattr(torch, case["dtype"])))
    optimizer = backend.make(label.split("-")[0], [("w", p)], lr=1.0)
    optimizer.load_state_dict(case["saved"])
    [saved], [loaded] = case["saved"]["param_groups"], optimizer.state_dict()["param_groups"]
    assert all(loaded[key] == saved[key] for key in saved.keys() - {"fused"})
    assert_whole_and_steps_on(backend, optimizer, case)


@pytest.mark.parametrize("label", ["AdamW-clipped", "NAG", "Lion-bf16-master"])
def test_a_pickled_optimizer(backend, label):
    case = unpickle(label, backend.device)
    optimizer = case["saved"]
    assert type(optimizer) is getattr(torchgd, label.split("-")[0])
    if backend.name == "eager":
        optimizer.param_groups[0]["fused"] = False
    assert_whole_and_steps_on(backend, optimizer, case)
    if label == "AdamW-clipped":
        assert_near(optimizer.grad_norm.float(), torch.tensor(case["gradient"]).norm())


def test_a_pickled_nag_has_its_base_point():
    case = unpickle("NAG")
    velocity = torch.tensor(case["state"]["velocity"][1])
    with case["saved"].base_point():
        assert_near(params_of(case["saved"])[0], torch.tensor(case["weight"]) + 0.8 * velocity)


def test_newton():
    loaded = torchgd.Newton([torch.ones(1, requires_grad=True)])
    loaded.load_state_dict(PLAIN["Newton"])
    for optimizer in (loaded, unpickle("Newton")):
        [p] = params_of(optimizer)
        optimizer.step(lambda p=p: p.square().sum())
        assert_near(p, torch.tensor([1 - 0.5 * 2 / (2 + 3)]))


@pytest.mark.parametrize(("name", "expected"), [("ZScore", [3, -1]), ("MinMax", [2, 0])])
def test_a_fitted_scaler(name, expected):
    for scaler in (getattr(torchgd, name)(), unpickle(name)):
        if not scaler.offset.numel():
            scaler.load_state_dict(PLAIN[name])
        assert scaler(torch.tensor([5.0, 10.0])).tolist() == expected
    scaler.load_state_dict(getattr(torchgd, name)().fit(torch.eye(3)).state_dict())
    assert scaler.offset.shape == (3,)  # the hook that resizes was pickled too

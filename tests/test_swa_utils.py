"""Averages in a separate model."""

import pickle
from copy import deepcopy

import pytest
import torch
from support import assert_near
from torch import nn
from torch.optim import swa_utils as torchs

from torchgd import swa_utils as ours
from torchgd.testing import use_backend

FUNCTIONS = {
    "default": lambda module: {},
    "ema_multi": lambda module: {"multi_avg_fn": module.get_ema_multi_avg_fn(0.75)},
    "swa_multi": lambda module: {"multi_avg_fn": module.get_swa_multi_avg_fn()},
    "ema": lambda module: {"avg_fn": module.get_ema_avg_fn(0.75)},
    "swa": lambda module: {"avg_fn": module.get_swa_avg_fn()},
    "custom": lambda module: {"avg_fn": lambda average, new, count: average + new},
}
each_host = pytest.mark.parametrize("host", [ours, torchs], ids=["our_model", "torchs_model"])


@pytest.fixture
def served(backend):
    """The functions have no `fused=False`."""
    with use_backend(backend.name):
        yield backend


def pairings_of(function):
    return [
        {name for _, name in pairing._follower.plan.served.values()}
        for pairing in function._pairings
    ]


@each_host
@pytest.mark.parametrize("name", FUNCTIONS)
def test_averaged_models_agree_with_torchs(name, host):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2).double())
    averaged = host.AveragedModel(model, **FUNCTIONS[name](ours))
    oracle = torchs.AveragedModel(model, **FUNCTIONS[name](torchs))
    for turn in range(5):
        for tensor in model.state_dict().values():
            tensor.copy_(10 * torch.randn(tensor.shape))
        averaged = deepcopy(averaged) if turn == 3 else averaged
        averaged.update_parameters(model)
        oracle.update_parameters(model)
    assert averaged.state_dict().keys() == oracle.state_dict().keys()
    for key, expected in oracle.state_dict().items():
        if expected.is_floating_point():  # torch's weight 1 / (n + 1) is a float32
            assert_near(averaged.state_dict()[key].float(), expected.float(), key)
        else:
            assert torch.equal(averaged.state_dict()[key], expected)


def test_a_target_network_is_planned_once_and_its_gradients_are_left_alone(served):
    targets, sources = served.params((4, 3), 5, ()), served.params((3, 4), 5, ())
    sources[0] = sources[0].T
    expected, move = [t.detach().clone() for t in targets], ours.get_ema_multi_avg_fn(0.75)
    targets[0].grad = grad = torch.ones_like(targets[0])
    for turn in range(4):
        if turn == 2:
            targets[1].data = targets[1].data.clone()
        move([t.detach() for t in targets] if turn % 2 else targets, sources, None)
        for average, source, target in zip(expected, sources, targets, strict=True):
            assert_near(target, average.lerp_(source.detach(), 0.25))
    assert pairings_of(move) == [{served.name}]
    assert targets[0].grad is grad and grad.eq(1).all() and targets[1].grad is None


def test_a_wide_average_of_narrow_weights(served):
    [source], average = served.params(9, dtype=torch.bfloat16), torch.zeros(9, device=served.device)
    ours.get_swa_multi_avg_fn()([average], [source], torch.tensor(3, device=served.device))
    assert torch.equal(average, source.float() / 4)


@pytest.mark.parametrize(("host", "name"), [(ours, "multi"), (torchs, "multi"), (torchs, "one")])
def test_a_bfloat16_average_does_not_stick(host, name):
    model = nn.Linear(64, 64, bias=False, dtype=torch.bfloat16)
    nn.init.constant_(model.weight, 1)
    function = {"avg_fn": ours.get_ema_avg_fn(0.999)}
    if name == "multi":
        function = {"multi_avg_fn": ours.get_ema_multi_avg_fn(0.999)}
    averaged = host.AveragedModel(model, **function)
    averaged.update_parameters(model)
    nn.init.constant_(model.weight, 2)
    for _ in range(2000):
        averaged.update_parameters(model)
    average = averaged.module.weight.float()
    assert average.mean().item() == pytest.approx(2 - 0.999**2000, abs=0.005)
    assert average.std() < 0.04


@each_host
@pytest.mark.parametrize("name", ["ema_multi", "swa_multi", "ema", "swa"])
def test_integer_buffers_are_copied(name, host):
    model = nn.BatchNorm1d(2)
    model.register_buffer("positions", torch.arange(512))
    model.register_buffer("mask", torch.tensor([True, False]))
    function = getattr(ours, f"get_{name}_avg_fn")()
    keyword = "multi_avg_fn" if "multi" in name else "avg_fn"
    averaged = host.AveragedModel(model, use_buffers=True, **{keyword: function})
    for _ in range(3):
        model(torch.randn(4, 2))
        averaged.update_parameters(model)
    for key in ("positions", "mask", "num_batches_tracked"):
        assert torch.equal(averaged.module.get_buffer(key), model.get_buffer(key))
    assert not torch.equal(averaged.module.running_mean, model.running_mean)


def test_a_pickle_has_the_decay_and_no_tensor():
    move = ours.get_ema_multi_avg_fn(0.75)
    move([torch.zeros(10_000)], [torch.ones(10_000)], None)
    pickled = pickle.dumps(move)
    assert len(pickled) < 500
    pickle.loads(pickled)([average := torch.zeros(1)], [torch.ones(1)], None)
    assert average == 0.25


def test_bad_arguments_change_nothing():
    for make in (ours.get_ema_avg_fn, ours.get_ema_multi_avg_fn):
        with pytest.raises(ValueError, match="Invalid decay"):
            make(1.5)
    averages, move = [torch.zeros(2), torch.zeros(3)], ours.get_swa_multi_avg_fn()
    with pytest.raises(ValueError, match="2 averages for 1 tensors"):
        move(averages, [torch.ones(2)], 1)
    with pytest.raises(ValueError, match=r"average 1 has shape \(3,\)"):
        move(averages, [torch.ones(2), torch.ones(4)], 1)
    with pytest.raises(TypeError, match="number of models"):
        move(averages, [torch.ones(2), torch.ones(3)], None)
    assert not any(average.any() for average in averages)

"""The two modes of AdamWScheduleFree."""

from copy import deepcopy

import pytest
import torch
from rules import assert_within
from support import assert_identical, assert_near, params_of, snapshot
from test_checkpoints import through_a_file, train, twins_of
from torch import bfloat16, float32, nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import torchgd
from torchgd import AdamWScheduleFree

every_storage = pytest.mark.parametrize(
    ("dtype", "options"),
    [(float32, {}), (bfloat16, {}), (bfloat16, {"master_weights": True})],
    ids=str,
)


def trained(dtype=float32, **options):
    torch.manual_seed(0)
    p = nn.Parameter(torch.randn(300).to(dtype))
    return p, train(AdamWScheduleFree([p], lr=0.1, **options), 3)


@every_storage
@pytest.mark.parametrize("weights_first", [False, True])
def test_saved_and_loaded_in_eval_mode_it_resumes_as_if_never_evaluated(
    dtype, options, weights_first
):
    (_, unbroken), (p, saver) = trained(dtype, **options), trained(dtype, **options)
    saver.eval()
    saver.eval()
    q = nn.Parameter(p.detach().clone() if weights_first else torch.zeros_like(p))
    resumed = AdamWScheduleFree([q])
    resumed.eval()
    resumed.load_state_dict(through_a_file(saver.state_dict()))
    q.data.copy_(p)
    expected = snapshot(train(unbroken, 2, 1))
    for optimizer in (resumed, deepcopy(saver), saver):
        optimizer.train()
        optimizer.train()
        assert_identical(snapshot(train(optimizer, 2, 1)), expected)
        assert optimizer.state[params_of(optimizer)[0]]["z"].dtype == float32


def test_weights_loaded_in_eval_mode_survive_train():
    p, optimizer = trained()
    optimizer.eval()
    p.data.copy_(loaded := torch.randn(300))
    optimizer.train()
    assert_near(p, 0.9 * loaded + 0.1 * optimizer.state[p]["z"])
    optimizer.eval()
    assert_near(p, loaded)


def test_the_average_counts_the_low_bits_of_master_weights():
    p, optimizer = trained(bfloat16, master_weights=True)
    x = (optimizer.master_weight(p) - 0.1 * optimizer.state[p]["z"]) / 0.9
    optimizer.eval()
    assert_near(optimizer.master_weight(p), x)
    assert torch.equal(p, optimizer.master_weight(p).bfloat16())


def test_a_step_in_eval_mode_is_refused():
    _, optimizer = trained()
    optimizer.eval()
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"call the optimizer's train\(\)"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("in_eval_mode", [False, True])
def test_dcp_may_step_before_train_and_weights_loaded_then_are_the_start(in_eval_mode):
    model = nn.Linear(3, 2)
    optimizer = AdamWScheduleFree(model.parameters())
    if in_eval_mode:
        optimizer.eval()
    assert "y" in get_optimizer_state_dict(model, optimizer)["state"]["weight"]
    model.weight.data.fill_(5)
    optimizer.train()
    assert (model.weight == 5).all()
    train(optimizer, 2).eval()
    assert (model.weight - 5).abs().max() < 0.01


@pytest.mark.parametrize("power", [0, 2])
def test_a_first_step_at_rate_zero_is_finite(backend, power):
    [p] = backend.params(5)
    optimizer = backend.make(AdamWScheduleFree, [p], lr=0.0, weight_lr_power=power)
    [start] = twins_of(optimizer)
    assert torch.equal(params_of(train(optimizer, 1))[0], start)
    optimizer.param_groups[0]["lr"] = 0.1
    train(optimizer, 1).eval()
    assert p.isfinite().all() and (p != start).all()
    backend.assert_serves(optimizer)


def test_the_weights_of_the_average_still_add_up_late_in_a_run():
    p, optimizer = trained()
    optimizer.state[p]["weight_sum"].fill_(1e6)
    assert_within(train(optimizer, 1).state[p]["weight_sum"] - 1e6, 0.01, 1e-6)


def test_fit_validates_the_average_and_leaves_it_in_the_model():
    x = torch.randn(64, 3)
    data, model = (x, x.sum(1, keepdim=True)), nn.Linear(3, 1)
    optimizer = AdamWScheduleFree(model.parameters(), lr=0.2)
    for _ in range(2):
        history = torchgd.fit(
            model,
            nn.MSELoss(),
            data,
            optimizer,
            batch_size=8,
            epochs=5,
            validation=data,
            progress=False,
        )
        assert not optimizer.param_groups[0]["train_mode"]
        assert history.validation_loss[-1] == pytest.approx(
            nn.MSELoss()(model(x), data[1]).item(), rel=1e-4
        )
    assert history.validation_loss[-1] < 0.01


def test_minimize_records_the_average():
    path = torchgd.minimize(torch.sum, [0.0], lambda p: AdamWScheduleFree(p, lr=1.0), steps=3)
    assert path.points.flatten().tolist() == pytest.approx([0, -1, -1.5, -2])

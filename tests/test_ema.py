"""`ema_decay` and `averaged()`."""

import io
from copy import deepcopy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import assert_identical, assert_near, give_gradients, params_of, snapshot
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import torchgd

AVERAGE = "weight_average"


class Oracle:
    """Steps an optimizer, and keeps with `lerp_` what its averages should be."""

    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.averages = {
            p: optimizer.master_weight(p) for p in params_of(optimizer) if p.requires_grad
        }

    def step(self):
        self.optimizer.step()
        if not self.optimizer.step_skipped:
            for group in self.optimizer.param_groups:
                for p in filter(self.averages.__contains__, group["params"]):
                    share = 1 - float(group["ema_decay"])
                    self.averages[p].lerp_(self.optimizer.master_weight(p), share)
            for p, expected in self.averages.items():
                assert_near(self.optimizer.state[p][AVERAGE], expected)

    def train(self, steps=3, idle=()):
        for _ in range(steps):
            give_gradients(self.optimizer)
            for p in idle:
                p.grad = None
            self.step()
        return self


def adamw(params, **options):
    return torchgd.AdamW(params, lr=0.1, **{"ema_decay": 0.75, **options})


def weights(optimizer):
    return [p.detach().clone() for p in params_of(optimizer)]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def saved(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {}), (torch.bfloat16, {}), (torch.bfloat16, {"master_weights": True})],
    ids=["float32", "bfloat16", "master"],
)
def test_the_average_follows_the_weights_with_or_without_a_gradient(backend, dtype, options):
    params = _, pausing, late, frozen = backend.params((5, 3), 7, 4, 2, dtype=dtype)
    frozen.requires_grad_(False)
    optimizer = backend.make(adamw, params, **options)
    oracle = Oracle(optimizer).train(2, idle=[late, frozen])
    oracle.train(1, idle=[pausing, frozen]).train(1, idle=params).train(1, idle=[frozen])
    assert frozen not in optimizer.state
    assert optimizer.state[late][AVERAGE].dtype == torch.float32
    backend.assert_serves(optimizer)


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("SGD", torch.float16, {"momentum": 0.9, "dampening": 0.5}),
        ("AdamW", torch.float32, {}),
        ("Adagrad", torch.complex64, {}),
        ("Muon", torch.float32, {}),
    ],
)
def test_the_average_changes_no_bit_of_training(name, dtype, options):
    results = []
    for extra in ({}, {"ema_decay": 0.5}):
        torch.manual_seed(0)
        params = [nn.Parameter(torch.randn(6, 5, dtype=dtype)) for _ in range(2)]
        optimizer = getattr(torchgd, name)(params, lr=0.1, **options, **extra)
        step = Oracle(optimizer).step if extra else optimizer.step
        for turn in range(3):
            give_gradients(optimizer)
            if turn == 0:  # its average comes before the rule's state, which must still be new
                params[1].grad = None
            step()
        checkpoint = optimizer.torch_state_dict()
        results.append((weights(optimizer), checkpoint))
    assert_identical(*results)


@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad"])
def test_rows_that_a_sparse_gradient_leaves_out_are_averaged(backend, name):
    [table] = backend.params((6, 3))
    twin = nn.Parameter(table.detach().clone())
    oracle = Oracle(backend.make(name, [table], lr=0.1, ema_decay=0.5))
    plain = backend.make(name, [twin], lr=0.1)
    for row in (1, 4, 2):
        dense = torch.zeros_like(table)
        dense[row] = row
        table.grad = twin.grad = dense.to_sparse(1)
        oracle.step()
        plain.step()
    assert_equal(table, twin)


def test_a_skipped_step_moves_and_creates_no_average(backend):
    params = busy, idle = backend.params(3, 4)
    optimizer = backend.make(adamw, params, skip_nonfinite=True)
    oracle = Oracle(optimizer)
    for _ in range(2):
        busy.grad, idle.grad = torch.full_like(busy, torch.nan), None
        before = snapshot(optimizer)
        optimizer.step()
        assert_identical(snapshot(optimizer), before)
        oracle.train(2)


@pytest.mark.parametrize("is_tensor", [False, True])
def test_the_decay_may_change_on_every_step(backend, is_tensor):
    params = backend.params(3, 4)
    held = torch.tensor(0.5, device=backend.device)
    optimizer = backend.make(adamw, params, ema_decay=held if is_tensor else 0.5)
    oracle = Oracle(optimizer).train(1)
    for decay in (0.9, 0, 0.25, 1):
        optimizer.param_groups[0]["ema_decay"] = held.fill_(decay) if is_tensor else decay
        oracle.train(1, idle=params[1:] if decay else ())


@pytest.mark.parametrize("decay", [-0.1, 1.5, float("nan"), "0.9", True, (0.9, 0.99)])
def test_a_bad_decay_is_refused_at_once_or_later(decay):
    params = [nn.Parameter(torch.randn(3))]
    with pytest.raises(ValueError, match="ema_decay must be"):
        adamw(params, ema_decay=decay)
    optimizer = Oracle(adamw(params)).train().optimizer
    before = deepcopy((params, optimizer.state[params[0]]))
    optimizer.param_groups[0]["ema_decay"] = decay
    with pytest.raises(ValueError, match="ema_decay must be"):
        optimizer.step()
    assert_equal((params, optimizer.state[params[0]]), before)


def test_a_warm_up_from_zero_and_a_parameter_that_is_frozen_later():
    params = [nn.Parameter(torch.randn(3)) for _ in range(2)]
    oracle = Oracle(optimizer := adamw(params))
    for lr in (0.0, 0.0, 0.1):
        optimizer.param_groups[0]["lr"] = lr
        oracle.train(1)
    params[1].requires_grad_(False)
    oracle.train(idle=params[1:])


@pytest.mark.parametrize("name", ["AdamW", "AdamWScheduleFree"])
def test_a_resume_is_exact_even_where_the_average_is_all_the_state(name):
    params = [nn.Parameter(torch.randn(4)) for _ in range(2)]
    first = getattr(torchgd, name)(params, lr=0.1, ema_decay=0.75)
    Oracle(first).train(idle=params[1:])
    second = getattr(torchgd, name)(deepcopy(params))
    second.load_state_dict(saved(first))
    third = deepcopy(first)
    for optimizer in (first, second, third):
        torch.manual_seed(1)
        give_gradients(optimizer)
        optimizer.step()
    assert_identical(snapshot(second), snapshot(first))
    assert_identical(snapshot(third), snapshot(first))


def test_a_checkpoint_keeps_the_average_wide_and_still_shows_its_class():
    params = [nn.Parameter(torch.randn(4, dtype=torch.bfloat16))]
    first = Oracle(adamw(params)).train().optimizer
    (second := adamw(params)).load_state_dict(saved(first))
    assert_identical(snapshot(second), snapshot(first))
    with pytest.raises(ValueError, match="not a checkpoint of Lion"):
        torchgd.Lion(params, ema_decay=0.5).load_state_dict(saved(first))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("through_dcp", [False, True])
@pytest.mark.parametrize("name", ["AdamW", "Adagrad"])
def test_an_average_that_a_checkpoint_lacks_starts_from_its_weights(name, through_dcp, tmp_path):
    old_model, model = nn.Linear(3, 2), nn.Linear(3, 2)
    old = getattr(torch.optim, name)(old_model.parameters(), lr=0.1)
    give_gradients(old)
    old.step()
    optimizer = getattr(torchgd, name)(model.parameters(), ema_decay=0.75)
    if through_dcp:
        dcp.save(dict(enumerate(get_state_dict(old_model, old))), checkpoint_id=tmp_path)
        parts = dict(zip("01", get_state_dict(model, optimizer), strict=True))
        planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
        dcp.load(parts, checkpoint_id=tmp_path, planner=planner)
        set_state_dict(model, optimizer, model_state_dict=parts["0"], optim_state_dict=parts["1"])
    else:
        optimizer.load_state_dict(old.state_dict())
        model.load_state_dict(old_model.state_dict())
    with optimizer.averaged():
        assert_equal(weights(optimizer), weights(old))
    Oracle(optimizer).train(1, idle=[model.bias]).train()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_averaged_shows_the_average_and_restores_every_bit(dtype):
    params = [nn.Parameter(torch.randn(4, dtype=dtype)) for _ in range(2)]
    optimizer = Oracle(adamw(params, master_weights=dtype.itemsize == 2)).train().optimizer
    averages, before = [optimizer.state[p][AVERAGE] for p in params], snapshot(optimizer)
    with pytest.raises(KeyError), optimizer.averaged():
        with optimizer.averaged():
            pass
        assert_equal(weights(optimizer), [average.to(dtype) for average in averages])
        assert_equal(list(map(optimizer.master_weight, params)), averages)
        for action in (optimizer.step, lambda: optimizer.load_state_dict(before[1])):
            with pytest.raises(RuntimeError, match=r"inside averaged\(\)"):
                action()
        params[0].detach().zero_()
        raise KeyError
    assert_identical(snapshot(optimizer), before)
    optimizer.step()


def test_averaged_needs_a_decay():
    optimizer = torchgd.AdamW([nn.Parameter(torch.randn(3))])
    with pytest.raises(RuntimeError, match="ema_decay"), optimizer.averaged():
        pass


def test_a_combination_of_optimizers_that_swap_weights_themselves():
    params = [nn.Parameter(torch.randn(4)) for _ in range(3)]
    nag = torchgd.NAG(params[:1], lr=0.1, ema_decay=0.5)
    free = torchgd.AdamWScheduleFree(params[1:], lr=0.1)
    optimizer = torchgd.Combined(nag, free, ema_decay=0.75)
    Oracle(optimizer).train(idle=params[2:])
    averages, before = [optimizer.state[p][AVERAGE] for p in params], snapshot(optimizer)
    assert [group["ema_decay"] for group in optimizer.param_groups] == [0.5, 0.75]
    with nag.averaged():
        assert_equal(weights(optimizer), [averages[0], *before[0][1:]])
        for action in (optimizer.step, optimizer.eval, optimizer.base_point().__enter__):
            with pytest.raises(RuntimeError, match=r"inside averaged\(\)"):
                action()
    optimizer.eval()
    with optimizer.base_point(), optimizer.averaged():
        assert_equal(weights(optimizer), averages)
        assert_equal(list(map(optimizer.master_weight, params)), averages)
        with pytest.raises(RuntimeError, match=r"inside averaged\(\)"):
            optimizer.train()
    optimizer.train()
    optimizer.load_state_dict(saved(optimizer))
    assert_identical(snapshot(optimizer), before)


def test_copying_the_optimizer_inside_averaged_is_refused():
    p = torch.ones(2, requires_grad=True)
    optimizer, p.grad = torchgd.SGD([p], ema_decay=0.5), torch.ones(2)
    optimizer.step()
    with optimizer.averaged(), pytest.raises(RuntimeError, match="copying or pickling"):
        deepcopy(optimizer)

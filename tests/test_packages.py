"""LAMB, LARS, AdamWScheduleFree and Prodigy beside the packages that their users have."""

import inspect
from copy import deepcopy
from functools import partial

import pytest
import torch
from rules import assert_within, exact
from support import TOLERANCE, assert_identical, give_gradients, snapshot
from torch.nn import Parameter

import torchgd
from torchgd.optimizers.points import set_mode


def oracle(name):
    if name == "LAMB":
        lamb = pytest.importorskip("timm.optim").Lamb
        return partial(lamb, max_grad_norm=None, always_adapt=True)
    if name == "LARS":
        lars = pytest.importorskip("timm.optim").Lars
        return partial(lars, momentum=0.9, eps=0, always_adapt=True)
    return getattr(pytest.importorskip("prodigyopt" if name == "Prodigy" else "schedulefree"), name)


CASES = [
    ("LAMB", {}),
    ("LAMB", {"betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 0.3, "always_adapt": False}),
    ("LARS", {}),
    ("LARS", {"lr": 0.1, "momentum": 0, "weight_decay": 0.3, "always_adapt": False}),
    ("AdamWScheduleFree", {}),
    ("AdamWScheduleFree", {"weight_decay": 0.3, "warmup_steps": 4, "r": 0.5, "weight_lr_power": 1}),
    ("Prodigy", {"d0": 1e-3}),
    ("Prodigy", {"d0": 1e-3, "weight_decay": 0.3, "d_coef": 3, "use_bias_correction": True}),
    ("Prodigy", {"d0": 1e-3, "betas": (0, 0.9), "beta3": 0.5, "growth_rate": 1.1, "eps": 0.1}),
    ("Prodigy", {"d0": 1e-3, "weight_decay": 0.3, "decouple": False, "safeguard_warmup": True}),
]


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_a_scheduled_run_with_two_groups_follows_the_package(backend, name, options):
    def groups(params):
        return [{"params": params[:2]}, {"params": params[2:], "weight_decay": 0}]

    params = backend.params((7, 9), 5, 3, dtype=torch.float64)
    params[1].data.zero_()
    starts, copies = [exact(p) for p in params], deepcopy(params)
    ours, theirs = (
        backend.make(name, groups(params), **options),
        oracle(name)(groups(copies), **options),
    )
    set_mode(theirs, training=True)
    lr = ours.defaults["lr"]
    for factor in [0, 0.5, 1, 1, 1, 0, 1, 0.3]:
        for p, copy in zip(params, copies, strict=True):
            p.grad = 1 + torch.randn_like(p)
            copy.grad = p.grad.clone()
        for optimizer in (ours, theirs):
            for group in optimizer.param_groups:
                group["lr"] = factor * lr
            optimizer.step()

    tolerance = TOLERANCE[torch.float64]
    for training in (True, False):
        for optimizer in (ours, theirs):
            set_mode(optimizer, training=training)
        for p, copy, start in zip(params, copies, starts, strict=True):
            assert_within(exact(p) - start, exact(copy) - start, tolerance)
    if name == "Prodigy":
        assert theirs.param_groups[0]["d"] > options["d0"]
        for key in ("d", "d_max", "d_numerator", "k"):
            assert_within(ours.param_groups[0][key], theirs.param_groups[0][key], tolerance, key)
    backend.assert_serves(ours)


@pytest.mark.parametrize("name", ["AdamWScheduleFree", "Prodigy"])
def test_the_arguments_are_the_packages(name):
    def arguments(cls):
        listed = inspect.signature(cls).parameters.values()
        return [(p.name, p.default) for p in listed if p.name not in ("foreach", "options")]

    assert arguments(getattr(torchgd, name)) == arguments(oracle(name))


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("LAMB", "betas", (0.9, 1)),
        ("LAMB", "betas", 0.9),
        ("LAMB", "eps", -1),
        ("LARS", "trust_coefficient", -1),
        ("AdamWScheduleFree", "betas", (0, 0.9)),
        ("AdamWScheduleFree", "warmup_steps", -1),
        ("Prodigy", "d0", 0),
        ("Prodigy", "beta3", 2),
        ("Prodigy", "slice_p", 11),
    ],
)
def test_a_bad_argument_is_named(name, option, value):
    with pytest.raises(ValueError, match=option):
        getattr(torchgd, name)([Parameter(torch.ones(1))], **{option: value})


def test_prodigys_estimate_grows_on_bfloat16_weights(backend):
    [p] = backend.params(1000, dtype=torch.bfloat16)
    optimizer = backend.make("Prodigy", [p])
    assert optimizer.param_groups[0]["d"] == 1e-6
    for _ in range(20):
        p.grad = p.detach().clone()
        optimizer.step()
    assert 1e-4 < optimizer.param_groups[0]["d"] < 10
    backend.assert_serves(optimizer)


def test_16_bit_state_does_not_pass_for_distance_in_prodigy():
    def estimate(**options):
        p = Parameter(torch.linspace(1, 2, 1000))
        optimizer = torchgd.Prodigy([p], **options)
        for _ in range(4):
            p.grad = torch.ones_like(p)
            optimizer.step()
        return float(optimizer.param_groups[0]["d"])

    assert estimate(state_dtype=torch.bfloat16) == pytest.approx(estimate(), rel=0.01)


def test_a_frozen_group_has_no_say_in_prodigys_estimate():
    p, q, frozen = (Parameter(torch.ones(5)) for _ in range(3))
    alone = torchgd.Prodigy([p], safeguard_warmup=True)
    both = torchgd.Prodigy([{"params": [frozen], "lr": 0}, {"params": [q]}], safeguard_warmup=True)
    for _ in range(5):
        p.grad, q.grad, frozen.grad = torch.ones(3, 5)
        alone.step()
        both.step()
    assert torch.equal(p, q) and (frozen == 1).all() and not both.state[frozen]["exp_avg"].any()


def test_a_checkpoint_from_before_the_first_step_resets_prodigys_estimate():
    optimizer = torchgd.Prodigy([Parameter(torch.ones(5))])
    fresh = snapshot(optimizer)
    give_gradients(optimizer)
    optimizer.step()
    optimizer.load_state_dict(fresh[1])
    assert_identical(([], optimizer.state_dict()), ([], fresh[1]))

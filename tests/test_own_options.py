"""A class reads the options that it has, and no others."""

import inspect
import pickle

import pytest
import torch
from support import EVERY_CLASS, assert_near, give_gradients
from torch.nn import Parameter

import torchgd

OPTIONS = {"decoupled_weight_decay": True, "eps_inside_sqrt": True, "eps": 0.5, "amsgrad": True}
OPTIONS |= {"weight_decay": 0.5, "momentum": 0.5, "nesterov": True, "centered": True}
OPTIONS |= {"dampening": 0.5, "betas": (0.5, 0.5), "alpha": 0.5, "rho": 0.5, "lr_decay": 0.5}
NAMES = [name for name, _ in EVERY_CLASS]


def weights_after(backend, cls, keys, copy=lambda optimizer: optimizer, **options):
    torch.manual_seed(0)
    optimizer = copy(backend.make(cls, [{"params": backend.params(9), **keys}], lr=0.1, **options))
    for _ in range(2):
        give_gradients(optimizer)
        optimizer.step()
    backend.assert_serves(optimizer)
    return optimizer.param_groups[0]["params"][0]


def options_of(name):
    own = set(inspect.signature(getattr(torchgd, name)).parameters)
    return own | {"decoupled_weight_decay"} if name == "AdamW" else own


@pytest.mark.parametrize("name", NAMES)
def test_the_options_of_other_classes_are_ignored(backend, name):
    foreign = {key: value for key, value in OPTIONS.items() if key not in options_of(name)}
    decay = {"weight_decay": 0.5} if "weight_decay" in options_of(name) else {}
    plain, keyed = (weights_after(backend, name, keys, **decay) for keys in ({}, foreign))
    assert torch.equal(keyed, plain)


def test_adamax_decays_as_torchs_whatever_the_group_says(backend):
    p = Parameter(torch.ones(1, device=backend.device))
    p.grad = torch.ones_like(p)
    group = {"params": [p], "decoupled_weight_decay": True}
    backend.make("Adamax", [group], lr=0.1, weight_decay=0.5).step()
    assert_near(p, torch.tensor([0.9]))


@pytest.mark.parametrize(
    ("name", "option"),
    [(name, "decoupled_weight_decay") for name in ("Adam", "NAdam", "RAdam")]
    + [(name, "eps_inside_sqrt") for name in ("Adagrad", "RMSprop", "Adam", "AdamW")],
)
def test_a_groups_key_turns_on_an_option_of_the_class_in_a_pickle_too(backend, name, option):
    options = {"weight_decay": 0.5, "eps": 0.5}
    keyed = weights_after(
        backend, name, {option: True}, lambda o: pickle.loads(pickle.dumps(o)), **options
    )
    assert torch.equal(keyed, weights_after(backend, name, {}, **options, **{option: True}))
    assert not torch.equal(keyed, weights_after(backend, name, {}, **options))


@pytest.mark.parametrize("name", ["Momentum", "Adam"])
def test_a_borrowed_rule_reads_the_options_of_its_class(backend, name):
    options = {"weight_decay": 0.5} | ({"amsgrad": False, "eps": 0.5} if name == "Adam" else {})

    class Borrower(torchgd.FusedOptimizer):
        def __init__(self, params, lr, **extras):
            defaults = {"lr": lr, "momentum": 0.9, "betas": (0.9, 0.999)} | options
            super().__init__(params, defaults, **extras)

        @staticmethod
        def rule(p, g, state, group):
            return getattr(torchgd, name).rule(p, g, state, group)

    for keys in ({}, {"decoupled_weight_decay": True}):
        expected = weights_after(backend, name, keys, **options)
        assert_near(weights_after(backend, Borrower, keys), expected)


@pytest.mark.parametrize("spelling", ["torch.bfloat16", "bfloat16", torch.bfloat16], ids=repr)
def test_state_dtype_may_be_text(backend, spelling):
    [p] = backend.params(3)
    optimizer = backend.make("Adam", [p], state_dtype=spelling)
    give_gradients(optimizer)
    optimizer.step()
    assert optimizer.state[p]["exp_avg"].dtype == torch.bfloat16
    assert optimizer.state_dict()["param_groups"][0]["state_dtype"] == "bfloat16"


@pytest.mark.parametrize("wrong", ["torch.float16", "torch.", ["bfloat16"], torch.uint8], ids=repr)
def test_another_state_dtype_is_refused(wrong):
    with pytest.raises(ValueError, match="state_dtype must be"):
        torchgd.Adam([Parameter(torch.ones(1))], state_dtype=wrong)

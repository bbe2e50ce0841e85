import io
import pickle
from copy import deepcopy

import pytest
import torch
from support import (
    EVERY_CLASS,
    TWINS,
    Pair,
    assert_identical,
    assert_near,
    give_gradients,
    label,
    params_of,
    snapshot,
)
from torch import bfloat16, float16, float32
from torch.nn import Parameter

import torchgd
from torchgd.engine.eager_batch import EagerBatch
from torchgd.engine.kernel_batch import KernelBatch

MODES = [
    (bfloat16, {}),
    (float16, {}),
    (bfloat16, {"master_weights": True, "max_grad_norm": 1.0, "skip_nonfinite": True}),
    (float16, {"master_weights": True}),
    (bfloat16, {"state_dtype": float32}),
    (float32, {"state_dtype": bfloat16}),
]


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def train(optimizer, steps, seed=0):
    torch.manual_seed(seed)
    for _ in range(steps):
        give_gradients(optimizer)
        optimizer.step()
    return optimizer


def twins_of(optimizer):
    return [Parameter(p.detach().clone()) for p in params_of(optimizer)]


@pytest.mark.parametrize("row", dict(TWINS).items(), ids=label)
def test_checkpoints_go_both_ways(backend, row):
    pair = Pair(backend, row[0], backend.params((3, 4), 5), **row[1])
    pair.step(times=2)
    ours, theirs = (through_a_file(o.state_dict()) for o in (pair.ours, pair.oracle))
    ours["param_groups"][0].pop("fused", None)
    pair.ours.load_state_dict(theirs)
    pair.oracle.load_state_dict(ours)
    pair.step(times=2)
    pair.assert_agree()


def assert_resumes(backend, name, dtype, options, repeated):
    unbroken = train(backend.make(name, backend.params(70, 9, dtype=dtype), **options), 2)
    resumed = backend.make(name, twins_of(unbroken), **repeated)
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    assert_identical(snapshot(train(resumed, 2, 1)), snapshot(train(unbroken, 2, 1)))
    backend.assert_serves(resumed)


@pytest.mark.parametrize("row", EVERY_CLASS, ids=label)
def test_a_resumed_run_is_bit_identical(backend, row):
    assert_resumes(backend, row[0], float32, row[1], repeated={"lr": 1.0})


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
@pytest.mark.parametrize(("dtype", "options"), MODES, ids=str)
def test_a_resumed_16_bit_run_is_bit_identical(backend, name, dtype, options):
    assert_resumes(backend, name, dtype, options, repeated={})


@pytest.mark.parametrize(("dtype", "options"), MODES, ids=str)
def test_a_torch_checkpoint_loads_into_every_mode_and_back(dtype, options):
    theirs = train(torch.optim.AdamW([Parameter(torch.randn(50))], eps=1e-3), 3)
    [source] = params_of(theirs)
    p = Parameter(source.detach().to(dtype))
    ours = torchgd.AdamW([p], **options)
    ours.load_state_dict(theirs.state_dict())
    assert options.items() <= ours.param_groups[0].items()
    expected = theirs.state[source]["exp_avg"].to(options.get("state_dtype", float32))
    torch.testing.assert_close(ours.state[p]["exp_avg"], expected, rtol=0, atol=0)

    exported = through_a_file(train(ours, 1).torch_state_dict())
    assert exported["param_groups"] == theirs.state_dict()["param_groups"]
    assert exported["state"][0].keys() == theirs.state[source].keys()
    theirs.load_state_dict(exported)
    assert train(theirs, 1).state[source]["step"] == 5


def test_torchs_float16_moments_are_widened():
    p = Parameter(torch.ones(3, dtype=float16))
    ours = torchgd.Adam([p])
    ours.load_state_dict(train(torch.optim.Adam([p]), 1).state_dict())
    assert ours.state[p]["exp_avg_sq"].dtype == float32


def test_16_bit_sgd_exports_without_its_step():
    optimizer = train(torchgd.SGD([Parameter(torch.ones(3, dtype=bfloat16))]), 1)
    assert optimizer.state_dict()["state"][0].keys() == {"step"}
    assert optimizer.torch_state_dict()["state"] == {}


def test_loading_copies_and_follows_the_parameters_layout(backend):
    source = train(torch.optim.Adam(backend.params((2, 3, 4, 5)), foreach=False), 1)
    before = snapshot(source)
    p = Parameter(params_of(source)[0].detach().clone(memory_format=torch.channels_last))
    ours = backend.make("Adam", [p])
    ours.load_state_dict(source.state_dict())
    assert ours.state[p]["exp_avg"].stride() == p.stride()
    p.grad = params_of(source)[0].grad
    ours.step()
    assert_identical(snapshot(source), before)
    source.step()
    assert_near(p, params_of(source)[0])
    backend.assert_serves(ours)


def test_an_old_checkpoint_with_integer_steps_and_fewer_options(backend):
    pair = Pair(backend, "Adam", backend.params(4))
    pair.step(times=3)
    old = deepcopy(pair.oracle.state_dict())
    old["state"][0]["step"] = 3
    old["param_groups"] = [{k: old["param_groups"][0][k] for k in ("lr", "betas", "eps", "params")}]
    pair.ours.load_state_dict(old)
    pair.step()
    pair.assert_agree()


def other(name, **options):
    params = [Parameter(torch.ones(4)), Parameter(torch.ones(5))]
    return train(getattr(torch.optim, name)(params, **options), 1).state_dict()


def edited(edit):
    checkpoint = other("Adam", lr=0.5)
    edit(checkpoint)
    return checkpoint


WRONG = {
    "number of parameter groups": lambda: edited(lambda c: c["param_groups"].append({})),
    "size of optimizer's group": lambda: edited(lambda c: c["param_groups"][0]["params"].pop()),
    "has shape": lambda: edited(lambda c: c["state"][1].update(exp_avg=torch.ones(4))),
    "lacks ..exp_avg_sq": lambda: other("Adamax"),
    "lacks ..step": lambda: edited(lambda c: c["state"][1].pop("step")),
    "not a checkpoint of Adam": lambda: other("SGD"),
    "lr must be a number": lambda: edited(lambda c: c["param_groups"][0].update(lr="0.1")),
    "betas must hold 2": lambda: edited(lambda c: c["param_groups"][0].update(betas=0.9)),
    "has the keys 'state'": lambda: torch.nn.Linear(1, 1).state_dict(),
}


@pytest.mark.parametrize(("message", "checkpoint"), WRONG.items(), ids=WRONG)
def test_a_wrong_checkpoint_is_refused_and_changes_nothing(message, checkpoint):
    optimizer = train(torchgd.Adam([Parameter(torch.ones(4)), Parameter(torch.ones(5))]), 2)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint())
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("copy", [deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_a_copy_keeps_the_options_and_steps_its_own_tensors(backend, copy):
    options = {"max_grad_norm": 0.5, "master_weights": True, "eps_inside_sqrt": True}
    original = train(backend.make("Adam", backend.params(30, dtype=bfloat16), **options), 2)
    twin, before = copy(original), snapshot(original)
    train(twin, 2, 1)
    assert_identical(snapshot(original), before)
    assert_identical(snapshot(twin), snapshot(train(original, 2, 1)))
    twin.add_param_group({"params": backend.params(2)})
    backend.assert_serves(twin)


@pytest.mark.parametrize("row", EVERY_CLASS, ids=label)
@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
def test_a_step_with_no_rate_and_no_gradient_creates_all_state_and_moves_nothing(row, dtype):
    name, options = row
    p = Parameter(torch.randn(100).to(dtype))
    optimizer, before = getattr(torchgd, name)([p], **options | {"lr": 0.0}), p.detach().clone()
    p.grad = torch.zeros_like(p)
    optimizer.step()
    assert torch.equal(p, before)
    keys = set(optimizer.state[p])
    assert set(train(optimizer, 1).state[p]) == keys
    assert all(value._base is None for value in optimizer.state[p].values())


def test_load_hooks_run_once():
    optimizer, calls = torchgd.SGD([Parameter(torch.ones(1))]), []
    faster = torchgd.SGD([Parameter(torch.ones(1))], lr=3.0).state_dict()
    optimizer.register_load_state_dict_pre_hook(lambda *_: faster)
    optimizer.register_load_state_dict_post_hook(calls.append)
    optimizer.load_state_dict({})
    assert optimizer.param_groups[0]["lr"] == 3.0 and calls == [optimizer]


def test_the_layout_of_our_own_state_is_stable():
    """Released checkpoints hold these names and dtypes; changing one needs a migration."""
    layouts = {}
    for name in ("Momentum", "NAG", "NormalizedGD", "Lion"):
        p = Parameter(torch.ones(2, dtype=bfloat16))
        optimizer = getattr(torchgd, name)([p], 0.1, master_weights=True, state_dtype=bfloat16)
        saved = train(optimizer, 1).state_dict()
        assert saved["param_groups"][0]["state_dtype"] == "bfloat16"
        layouts[name] = {key: value.dtype for key, value in saved["state"][0].items()}
    common = {"low_bits": torch.int32, "step": float32}
    assert layouts == {
        "Momentum": common | {"velocity": bfloat16},
        "NAG": common | {"velocity": bfloat16, "look_ahead": float32},
        "NormalizedGD": {"low_bits": torch.int32},
        "Lion": common | {"exp_avg": bfloat16},
    }


@pytest.mark.parametrize(
    ("name", "option", "on"),
    [("SGD", "momentum", 0.9), ("RMSprop", "momentum", 0.9), ("Adam", "amsgrad", True)],
)
def test_a_checkpoint_from_just_after_an_option_is_switched_on_loads(name, option, on):
    optimizer = getattr(torchgd, name)([Parameter(torch.ones(9, dtype=bfloat16))], **{option: on})
    optimizer.param_groups[0][option] = type(on)(0)
    train(optimizer, 1).param_groups[0][option] = on
    before = snapshot(optimizer)
    optimizer.load_state_dict(before[1])
    assert_identical(snapshot(optimizer), before)


def test_loading_into_lazy_parameters_under_another_default_device():
    source = train(torch.optim.Adam(torch.nn.Linear(3, 2).parameters()), 2)
    lazy = torch.nn.LazyLinear(2)
    for optimizer in (torchgd.Adam(lazy.parameters()), torchgd.Adam(twins_of(source))):
        with torch.device("meta"):
            optimizer.load_state_dict(source.state_dict())
        torch.testing.assert_close(optimizer.state_dict()["state"], source.state_dict()["state"])


@pytest.mark.parametrize(
    ("saver", "loader", "options"),
    [
        ("Momentum", "SGD", {"momentum": 0.9}),
        ("SGD", "Momentum", {}),
        ("SGD", "NormalizedGD", {}),
        ("AdamW", "Lion", {}),
        ("NAdam", "Adam", {}),
        ("Adam", "RAdam", {}),
        ("Adam", "Newton", {}),
    ],
)
def test_a_near_relatives_checkpoint_is_refused(saver, loader, options):
    params = [Parameter(torch.ones(3))]
    saved = train(getattr(torchgd, saver)(params, 0.1), 1).state_dict()
    with pytest.raises(ValueError, match=loader):
        getattr(torchgd, loader)(params, 0.1, **options).load_state_dict(saved)


def test_a_file_name_is_not_a_checkpoint():
    with pytest.raises(TypeError, match="not str"):
        torchgd.SGD([Parameter(torch.ones(1))]).load_state_dict("checkpoint.pt")


def test_an_interrupted_first_step_leaves_no_state_behind(backend, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    pair = Pair(backend, "SGD", backend.params(4), lr=0.1, momentum=0.9, dampening=0.5)
    pair.set_gradients()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        for batch in (KernelBatch, EagerBatch):
            patch.setattr(batch, "update", interrupt)
        pair.ours.step()
    pair.step()
    pair.assert_agree()

"""The textbook forms against a direct float64 transcription, under a changing learning rate."""

import pickle
from collections import defaultdict
from copy import deepcopy

import pytest
import torch
from support import assert_near, give_gradients

import torchgd

EPS = 1e-3  # large enough that its place in the formula shows


def sgd(theta, gradient, s, eta, t):
    return theta - eta * gradient(theta)


def momentum(theta, gradient, s, eta, t):
    s["v"] = 0.9 * s["v"] + eta * gradient(theta)
    return theta - s["v"]


def nag(theta, gradient, s, eta, t):
    s["v"] = 0.9 * s["v"] + eta * gradient(theta - 0.9 * s["v"])
    return theta - s["v"]


def adagrad(theta, gradient, s, eta, t):
    g = gradient(theta)
    s["G"] += g**2
    return theta - eta * g / (s["G"] + EPS).sqrt()


def adagrad_by_rms(theta, gradient, s, eta, t):
    g = gradient(theta)
    s["mean"] += (g**2 - s["mean"]) / t
    return theta - eta / t**0.5 * g / s["mean"].sqrt()


def rmsprop(theta, gradient, s, eta, t):
    g = gradient(theta)
    s["E"] = 0.9 * s["E"] + 0.1 * g**2
    return theta - eta * g / (s["E"] + EPS).sqrt()


def adadelta(theta, gradient, s, eta, t):
    g = gradient(theta)
    s["E"] = 0.9 * s["E"] + 0.1 * g**2
    delta = (s["D"] + EPS) ** 0.5 / (s["E"] + EPS).sqrt() * g
    s["D"] = 0.9 * s["D"] + 0.1 * delta**2
    return theta - eta * delta


def adam(theta, gradient, s, eta, t):
    g = gradient(theta)
    s["m"], s["v"] = 0.9 * s["m"] + 0.1 * g, 0.999 * s["v"] + 0.001 * g**2
    return theta - eta * s["m"] / (1 - 0.9**t) / (s["v"] / (1 - 0.999**t) + EPS).sqrt()


def adamax(theta, gradient, s, eta, t):
    g = gradient(theta)
    s["m"], s["u"] = 0.9 * s["m"] + 0.1 * g, g.abs().clamp(min=0.999 * s["u"])
    return theta - eta * s["m"] / (1 - 0.9**t) / s["u"]


def normalized(theta, gradient, s, eta, t):
    return theta - eta * gradient(theta) / gradient(theta).norm()


def lion(theta, gradient, s, eta, t):
    g = gradient(theta)
    direction = (0.9 * s["m"] + 0.1 * g).sign()
    s["m"] = 0.99 * s["m"] + 0.01 * g
    return theta - eta * (direction + 0.1 * theta)


INSIDE = {"eps": EPS, "eps_inside_sqrt": True}
FORMS = [
    (sgd, "SGD", {}),
    (momentum, "Momentum", {}),
    (nag, "NAG", {}),
    (adagrad, "Adagrad", INSIDE),
    (adagrad_by_rms, "Adagrad", {"eps": 0}),
    (rmsprop, "RMSprop", {"alpha": 0.9, **INSIDE}),
    (adadelta, "Adadelta", {"eps": EPS}),
    (adam, "Adam", INSIDE),
    (adamax, "Adamax", {"eps": 0}),
    (normalized, "NormalizedGD", {}),
    (lion, "Lion", {"weight_decay": 0.1}),
]


@pytest.mark.parametrize(("form", "name", "options"), FORMS, ids=[f[0].__name__ for f in FORMS])
def test_textbook_form(backend, form, name, options):
    params = backend.params(3, 8, dtype=torch.float64)
    optimizer = backend.make(name, params, lr=1.0, **options)
    curvature = torch.rand(11, dtype=torch.float64, device=backend.device) + 0.1

    def gradient(theta):
        return curvature * theta + torch.sin(3 * theta) / 10

    theta, memory = torch.cat(params).detach(), defaultdict(float)
    for t in range(1, 31):
        eta = optimizer.param_groups[0]["lr"] = 0.05 / t**0.5
        theta = form(theta, gradient, memory, eta, t)
        grads = gradient(torch.cat(params).detach()).split([3, 8])
        for p, grad in zip(params, grads, strict=True):
            p.grad = grad
        optimizer.step()
    if name == "NAG":
        with optimizer.base_point():
            assert_near(torch.cat(params), theta)
    else:
        assert_near(torch.cat(params), theta)
    backend.assert_serves(optimizer)


@pytest.mark.parametrize(("name", "nesterov"), [("Momentum", False), ("NAG", True)])
def test_at_a_constant_rate_momentum_is_torchs(backend, name, nesterov):
    [p] = backend.params(50, dtype=torch.float64)
    copy = p.detach().clone().requires_grad_()
    options = {"lr": 0.01, "momentum": 0.8, "weight_decay": 0.1, "maximize": True}
    ours = backend.make(name, [p], **options)
    theirs = torch.optim.SGD([copy], nesterov=nesterov, **options)
    for _ in range(20):
        p.grad = copy.grad = torch.randn_like(p)
        ours.step()
        theirs.step()
    assert_near(p, copy)
    backend.assert_serves(ours)


def test_base_point_uses_the_momentum_that_was_applied(backend):
    [p] = backend.params(9, dtype=torch.float64)
    optimizer = backend.make("NAG", [p], lr=0.1)
    theta, v = p.detach().clone(), 0
    for gamma in (0.9, 0.5, 0.0, 0.7):
        optimizer.param_groups[0]["momentum"] = gamma
        give_gradients(optimizer)
        optimizer.step()
        v = gamma * v + 0.1 * p.grad
        theta = theta - v
    optimizer.param_groups[0]["momentum"] = 0.1
    ahead = p.detach().clone()
    assert_near(ahead, theta - 0.7 * v)
    with pytest.raises(RuntimeError, match="base_point"), optimizer.base_point():
        with optimizer.base_point():
            assert_near(p, theta)
        assert_near(p, theta)
        optimizer.step()
    assert torch.equal(p, ahead)
    backend.assert_serves(optimizer)


def trained_nag(backend, dtype=torch.float64, **options):
    model = torch.nn.Linear(200, 1, bias=False).to(backend.device, dtype)
    optimizer = backend.make("NAG", model.parameters(), lr=0.01, momentum=0.5, **options)
    for _ in range(3):
        give_gradients(optimizer)
        optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_base_point_counts_the_low_bits_of_master_weights(backend, dtype):
    model, optimizer = trained_nag(backend, dtype, master_weights=True)
    p = model.weight
    ahead = optimizer.master_weight(p)
    theta = ahead + 0.5 * optimizer.state[p]["velocity"].float()
    with optimizer.base_point():
        assert torch.equal(optimizer.master_weight(p), theta)
        assert torch.equal(p, theta.to(dtype))
    assert torch.equal(optimizer.master_weight(p), ahead)


def test_weights_saved_inside_base_point_resume_when_loaded_inside_it(backend):
    (model, optimizer), (twin, resumed) = trained_nag(backend), trained_nag(backend)
    with optimizer.base_point():
        theta = deepcopy(model.state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    with resumed.base_point():
        twin.load_state_dict(theta)
        assert torch.equal(resumed.master_weight(twin.weight), theta["weight"])
    assert_near(twin.weight, model.weight)


def test_base_point_restores_the_bits_of_what_was_not_changed_inside_it(backend):
    model, optimizer = trained_nag(backend, torch.bfloat16)
    p, velocity = model.weight.detach()[0], optimizer.state[model.weight]["velocity"][0]
    p[1], velocity[1] = torch.inf, -torch.inf
    expected = p.clone()
    expected[0] = 1 - 0.5 * velocity[0].float()
    with torch.inference_mode(), optimizer.base_point():
        theta = deepcopy(model.state_dict())
        p.zero_()
        model.load_state_dict(theta)
        model.weight.data[0, 0] = 1
    assert torch.equal(p, expected)


@pytest.mark.parametrize(
    "action",
    [
        lambda optimizer, _: optimizer.state_dict(),
        lambda optimizer, _: optimizer.torch_state_dict(),
        lambda optimizer, _: pickle.dumps(optimizer),
        lambda optimizer, _: deepcopy(optimizer),
        lambda optimizer, saved: optimizer.load_state_dict(saved),
    ],
    ids=["state_dict", "torch_state_dict", "pickle", "deepcopy", "load_state_dict"],
)
def test_the_optimizer_is_not_saved_or_loaded_inside_base_point(backend, action):
    model, optimizer = trained_nag(backend)
    ahead, saved = model.weight.detach().clone(), optimizer.state_dict()
    with pytest.raises(RuntimeError, match="inside base_point"), optimizer.base_point():
        action(optimizer, saved)
    assert torch.equal(model.weight, ahead)
    action(optimizer, saved)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float32, s) for s in (0, 1e-42, 1, 1e38)]
    + [(torch.float64, s) for s in (1e-310, 1e300)],
)
def test_a_normalized_step_has_length_lr_or_zero(backend, dtype, size):
    params = backend.params(3, 13, dtype=dtype)
    before = torch.cat(params).detach()
    for p in params:
        p.grad = torch.full_like(p, size)
    optimizer = backend.make(torchgd.NormalizedGD, params, lr=2.0)
    optimizer.step()
    assert_near(torch.cat(params), before - (0.5 if size else 0))
    backend.assert_serves(optimizer)

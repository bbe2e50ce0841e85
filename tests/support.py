"""The table of rules, and a pair of optimizers that take the same gradients."""

from collections import defaultdict
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import Parameter

import torchgd
from torchgd.compiler.wrappers import Setting

TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-10}

# Each class with its defaults, then with options that together reach every branch.
TWINS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.01, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.01, "momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.3}),
    ("Adadelta", {}),
    ("Adadelta", {"lr": 0.5, "rho": 0.7, "weight_decay": 0.1, "eps": 1e-3}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1, "eps": 1e-2}),
    ("Adam", {}),
    ("Adam", {"betas": (0.3, 0.9), "weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.01, "weight_decay": 0.3, "eps": 1e-2}),
    ("Adamax", {}),
    ("Adamax", {"betas": (0.8, 0.9), "weight_decay": 0.1, "eps": 1e-2}),
    ("NAdam", {}),
    ("NAdam", {"momentum_decay": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("RAdam", {}),
    ("RAdam", {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1, "eps": 1e-2}),
    ("ASGD", {}),
    ("ASGD", {"lambd": 0.1, "t0": 20, "weight_decay": 0.1}),
    ("Rprop", {}),
    ("Rprop", {"etas": (0.3, 1.5), "step_sizes": (1e-3, 0.03)}),
    ("Adafactor", {}),
    (
        "Adafactor",
        {"lr": 0.2, "beta2_decay": -0.5, "eps": (0.5, 2.0), "d": 1.2, "weight_decay": 0.1},
    ),
]
TWIN_NAMES = [name for name, options in TWINS if not options]
OWN = [(name, {"lr": 0.01}) for name in ("Momentum", "NAG", "NormalizedGD", "Lion")]
OWN += [
    ("LAMB", {"lr": 0.01}),
    ("LARS", {"weight_decay": 0.1}),
    ("AdamWScheduleFree", {"weight_decay": 0.1, "warmup_steps": 2}),
    ("Prodigy", {"d0": 1e-3, "growth_rate": 1.02, "weight_decay": 0.1}),
]
# One row a class, with as much state as it can have.
EVERY_CLASS = list(dict(TWINS + OWN).items())


def label(row):
    name, options = row
    return "-".join([name, *options])


class Backend(NamedTuple):
    name: str
    device: str

    @property
    def is_interpreted(self):
        return self == ("triton", "cpu")

    def params(self, *shapes, dtype=torch.float32):
        return [Parameter(torch.randn(shape, dtype=dtype, device=self.device)) for shape in shapes]

    def make(self, cls, params, **options):
        cls = getattr(torchgd, cls) if isinstance(cls, str) else cls
        return cls(params, **options, **({"fused": False} if self.name == "eager" else {}))

    def assert_serves(self, optimizer):
        assert {row.backend for row in torchgd.explain(optimizer)} == {self.name}


def pipeline_of(optimizer):
    """The stages of a step of the optimizer's first parameter."""
    engine, groups = optimizer._stepper, optimizer.param_groups
    _, schedule = engine.trace(groups, Setting.of(groups))
    return engine.tracers[0].pipeline(optimizer._survey()[0].program, schedule)


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def give_gradients(optimizer, scale=1.0):
    for p in params_of(optimizer):
        p.grad = scale * torch.randn_like(p)


def set_wide_gradient(p, values):
    """Assign a gradient of another dtype, in a way that torch allows without `grad_dtype` too."""
    p.grad = torch.zeros_like(p)
    p.grad.data = values


def assert_near(actual, expected, what=""):
    """Each element within the tolerance of the tensor's largest; NaN and inf where they were.

    Weights dwarf their update, so this alone says little of a step: see `Journey`.
    """
    actual, expected = actual.detach().to_dense().cpu(), expected.detach().to_dense().cpu()
    sizes = expected.abs()[expected.isfinite()]
    atol = TOLERANCE[expected.dtype.to_real()] * (sizes.max().item() if sizes.numel() else 0)
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=atol, equal_nan=True, msg=lambda m: f"{what}: {m}"
    )


def snapshot(optimizer):
    return deepcopy(([p.detach() for p in params_of(optimizer)], optimizer.state_dict()))


def assert_identical(actual, expected):
    """Compare two snapshots bit for bit."""
    (params, saved), (wanted_params, wanted) = actual, expected
    torch.testing.assert_close(
        (params, saved["state"]), (wanted_params, wanted["state"]), rtol=0, atol=0, equal_nan=True
    )
    assert saved["param_groups"] == wanted["param_groups"]


class Journey:
    """How many steps a parameter has taken, and the sum of their largest elements."""

    def __init__(self):
        self.steps, self.length = 0, 0.0

    def depart(self, param):
        self.last = param.detach().clone()

    def arrive(self, param):
        if param.grad is not None and param.numel():
            self.steps += 1
            self.length += (param.detach() - self.last).abs().nan_to_num(0, 0).max()

    def assert_same_change(self, actual, expected):
        """Both start from the same weights, so they differ by what their changes differ by.

        The change gets the usual tolerance. Besides, on each step either side may round a weight
        twice, after the decay and after the update, each time by up to half of `eps` times it.
        """
        actual, expected, length = (
            actual.detach().cpu(),
            expected.detach().cpu(),
            float(self.length),
        )
        real = expected.dtype.to_real()
        rounding = 2 * self.steps * torch.finfo(real).eps * (expected.abs() + length)
        excess = (actual - expected).abs() - (TOLERANCE[real] * length + rounding)
        wrong = excess > 0  # not where a weight is NaN or inf, which `assert_near` compares
        assert not wrong.any(), (
            f"parameter: the change of {wrong.sum()} elements is up to {excess[wrong].max():.3g} "
            f"further off than allowed, after {self.steps} steps of length {length:.3g} in all"
        )


def _record(event, journeys, optimizer, *_):
    for param in params_of(optimizer):
        event(journeys[param], param)


class Pair:
    """One of our optimizers, and torch's `foreach=False` path on copies of the parameters."""

    def __init__(self, backend, name, params, extras=None, **options):
        self.backend, self.params = backend, params
        self.copies = [Parameter(p.detach().clone()) for p in params]
        self.ours = backend.make(name, params, **options, **(extras or {}))
        self.oracle = getattr(torch.optim, name)(self.copies, foreach=False, **options)
        self.journeys = defaultdict(Journey)
        self.oracle.register_step_pre_hook(partial(_record, Journey.depart, self.journeys))
        self.oracle.register_step_post_hook(partial(_record, Journey.arrive, self.journeys))

    def set_gradients(self, grads=None):
        grads = grads or [torch.randn_like(p) for p in self.params]
        for p, copy, grad in zip(self.params, self.copies, grads, strict=True):
            p.grad = grad
            copy.grad = None if grad is None else grad.resolve_conj().clone()

    def step(self, grads=None, times=1):
        for _ in range(times):
            self.set_gradients(grads)
            self.ours.step()
            self.oracle.step()

    def assert_agree(self, served=True):
        for p, copy in zip(self.params, self.copies, strict=True):
            assert_near(p, copy, "parameter")
            self.journeys[copy].assert_same_change(p, copy)
            state, expected = self.ours.state.get(p, {}), self.oracle.state.get(copy, {})
            assert state.keys() == expected.keys()
            for key in expected:
                assert_near(state[key], expected[key], key)
        if served:
            self.backend.assert_serves(self.ours)

from functools import partial

import pytest
import torch

import torchgd
from torchgd import minimize, surfaces
from torchgd.lr_scheduler import ExponentialLR, InverseSqrtLR, ReduceLROnPlateau

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
SURFACES = [name for name in surfaces.__all__ if name != "Surface"]

halving = partial(torch.optim.SGD, lr=0.25)


def bowl(point):
    return point.square().sum()


@pytest.mark.parametrize("device", DEVICES)
def test_a_path_holds_the_start_and_every_step(device):
    start = torch.tensor([4.0, -8.0], device=device)
    path = minimize(bowl, start, halving, steps=2)
    assert path.points.tolist() == [[4, -8], [2, -4], [1, -2]]
    assert path.values.tolist() == [80, 20, 5]
    assert (path.name, path.diverged) == ("SGD", False)
    assert (path.points.dtype, path.points.device) == (start.dtype, start.device)
    assert not path.points.requires_grad
    assert start.tolist() == [4, -8]


@pytest.mark.parametrize("start", [4, (4,), torch.tensor([[4]])])
def test_numbers_become_float64_in_their_own_shape(start):
    path = minimize(bowl, start, halving, steps=1)
    assert path.points.dtype == torch.float64
    assert path.points.shape == (2, *torch.as_tensor(start).shape)
    assert path.values.tolist() == [16, 4]


def test_the_path_of_nag_is_theta_and_not_the_look_ahead():
    theta, velocity, expected = 1.0, 0.0, [1.0]
    for _ in range(10):
        velocity = 0.9 * velocity + 0.1 * 2 * (theta - 0.9 * velocity)
        theta -= velocity
        expected.append(theta)
    path = minimize(bowl, 1.0, partial(torchgd.NAG, lr=0.1), steps=10)
    assert path.points.tolist() == pytest.approx(expected, abs=1e-14)
    assert torch.equal(path.values, path.points.square())


def test_a_scheduler_advances_after_every_step():
    path = minimize(lambda p: p, 0.0, halving, steps=4, make_scheduler=InverseSqrtLR)
    assert (-path.points.diff()).tolist() == pytest.approx([0.25 / k**0.5 for k in (1, 2, 3, 4)])


def test_a_plateau_scheduler_watches_the_values():
    bouncing = partial(torch.optim.SGD, lr=1.0)
    halve = partial(ReduceLROnPlateau, factor=0.5, patience=0)
    path = minimize(bowl, 1.0, bouncing, steps=3, make_scheduler=halve)
    assert path.points.tolist() == [1, -1, 1, 0]


def test_an_overflow_ends_the_path_at_its_last_finite_point():
    path = minimize(bowl, 1.0, partial(torch.optim.SGD, lr=1.5), steps=1000)
    assert path.diverged
    assert path.points.tolist() == [(-2.0) ** k for k in range(512)]


@pytest.mark.parametrize("make_optimizer", [halving, torchgd.Newton])
def test_an_infinite_gradient_ends_the_path_for_newton_as_for_other_rules(make_optimizer):
    path = minimize(torch.sqrt, 0.0, make_optimizer, steps=3)
    assert (path.points.tolist(), path.diverged) == ([0], True)


def test_other_tensors_get_no_gradient():
    weight = torch.tensor(1.0, requires_grad=True)
    minimize(lambda p: weight * bowl(p), 1.0, halving, steps=1)
    assert weight.grad is None


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"steps": -1}, ValueError, "steps"),
        ({"fn": torch.square}, ValueError, "one number"),
        ({"start": (1.0, torch.nan)}, ValueError, "not finite"),
        ({"fn": surfaces.beale, "start": (1.0, 2.0, 3.0)}, ValueError, r"\(\.\.\., 2\)"),
        ({"make_optimizer": halving([torch.ones(1)])}, TypeError, "must build"),
        ({"make_optimizer": lambda _: halving([torch.ones(1)])}, ValueError, "it is given"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = {"fn": bowl, "start": (1.0, 2.0), "make_optimizer": halving, "steps": 1}
    with pytest.raises(error, match=message):
        minimize(**arguments | change)


# Rules that divide by the gradient's size keep their pace near the minimum, so their rate decays.
RIDGE_RUNS = {
    "SGD": ({"lr": 0.2}, False),
    "Momentum": ({"lr": 0.1}, False),
    "NAG": ({"lr": 0.1}, False),
    "Adagrad": ({"lr": 0.5}, False),
    "Adadelta": ({"lr": 1.0, "eps": 1e-2}, True),
    "RMSprop": ({"lr": 0.05}, True),
    "Adam": ({"lr": 0.1}, False),
    "AdamW": ({"lr": 0.1, "weight_decay": 0}, False),
    "Adamax": ({"lr": 0.1}, False),
    "NAdam": ({"lr": 0.05}, False),
    "RAdam": ({"lr": 0.3}, False),
    "ASGD": ({"lr": 0.2, "lambd": 0}, False),
    "Rprop": ({"lr": 0.1, "step_sizes": (1e-12, 1)}, False),
    "Lion": ({"lr": 0.1, "betas": (0.5, 0.9)}, True),
    "NormalizedGD": ({"lr": 0.2}, True),
    "Newton": ({}, False),
    "LBFGS": ({"tolerance_grad": 1e-12, "tolerance_change": 0}, False),
}


@pytest.mark.parametrize("name", RIDGE_RUNS)
def test_every_optimizer_reaches_the_ridge_solution(name):
    torch.manual_seed(0)
    x = torch.randn(40, 3, dtype=torch.float64)
    y = x @ torch.tensor([1.0, -0.5, 0.25]).double() + torch.randn(40, dtype=torch.float64)
    exact = torch.linalg.solve(x.T @ x + 2 * torch.eye(3), x.T @ y)

    options, decays = RIDGE_RUNS[name]
    path = minimize(
        lambda w: ((x @ w - y).square().sum() + 2 * w.square().sum()) / len(x),
        (0.0, 0.0, 0.0),
        partial(getattr(torch.optim if name == "LBFGS" else torchgd, name), **options),
        steps=400,
        make_scheduler=partial(ExponentialLR, gamma=0.96) if decays else None,
    )
    torch.testing.assert_close(path.points[-1], exact, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", SURFACES)
def test_listed_minima_are_minima_inside_the_frame_and_lowest_first(name):
    surface = getattr(surfaces, name)
    for minimum in torch.tensor(surface.minima, dtype=torch.float64):
        assert torch.func.grad(surface)(minimum).abs().max() < 1e-12
        assert torch.linalg.eigvalsh(torch.autograd.functional.hessian(surface, minimum)).min() > 0
    heights = [surface(minimum) for minimum in surface.minima]
    assert heights == sorted(heights)
    for point in (surface.start, *surface.minima):
        assert all(low < at < high for at, (low, high) in zip(point, surface.limits, strict=True))


def test_surfaces_take_many_points_and_have_their_known_heights():
    points = torch.tensor([[[0.0, 0.0], [1.0, 2.0]]], dtype=torch.float64)
    assert surfaces.beale(points).tolist() == [[14.203125, 126.453125]]
    assert surfaces.rosenbrock(points).tolist() == [[1, 100]]
    assert surfaces.saddle(points).tolist() == [[0, -3]]
    assert surfaces.ravine(points).tolist() == [[0, 100.5]]

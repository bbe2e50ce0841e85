import copy

import pytest
import torch
from torch import nn

from torchgd import Newton

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def parameter(*values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("device", DEVICES)
def test_one_undamped_step_solves_ridge_regression_across_tensors(device):
    torch.manual_seed(0)
    x = torch.randn(50, 4, dtype=torch.float64, device=device)
    y = torch.randn(50, dtype=torch.float64, device=device)
    model = nn.Linear(4, 1).to(device, torch.float64)

    def loss():
        penalty = sum(p.square().sum() for p in model.parameters())
        return (model(x)[:, 0] - y).square().sum() + 0.3 * penalty

    before = loss().detach()
    returned = Newton(model.parameters(), damping=0).step(loss)

    design = torch.cat([x, torch.ones_like(x[:, :1])], dim=1)
    identity = torch.eye(5, dtype=torch.float64, device=device)
    exact = torch.linalg.solve(design.T @ design + 0.3 * identity, design.T @ y)
    torch.testing.assert_close(torch.cat([model.weight[0], model.bias]), exact, rtol=0, atol=1e-13)
    assert returned == before
    assert model.weight.grad is None


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"damping": 0}, [0.0, 2.0]),
        ({"damping": 0, "maximize": True}, [2.0, 0.0]),
        ({"damping": 2}, [0.5, 1.75]),
        ({"damping": 0, "lr": 0.25}, [0.75, 1.25]),
        ({"damping": 0, "lr": torch.tensor(0.25)}, [0.75, 1.25]),
    ],
)
@pytest.mark.parametrize("diagonal", [False, True])
def test_it_steps_away_from_a_saddle(options, expected, diagonal):
    p = parameter(1, 1)
    Newton([p], diagonal=diagonal, **options).step(lambda: p[0] ** 2 - 3 * p[1] ** 2)
    assert p.tolist() == pytest.approx(expected, abs=1e-15)


def test_eigenvalues_are_made_positive_rather_than_entries():
    p = parameter(1, 2)
    Newton([p], damping=0).step(lambda: p[0] * p[1])  # |H| is the identity.
    assert p.tolist() == pytest.approx([-1, 1], abs=1e-14)


def test_the_diagonal_form_ignores_cross_terms():
    p = parameter(1, 2)
    Newton([p], damping=0, diagonal=True).step(lambda: p[0] ** 2 + p[0] * p[1] + 2 * p[1] ** 2)
    assert p.tolist() == [1 - 4 / 2, 2 - 9 / 4]


def test_a_singular_hessian_gives_the_shortest_step():
    p = parameter(0, 0, 0)
    row = torch.tensor([0.1, 0.2, 0.7], dtype=torch.float64)
    Newton([p], damping=0).step(lambda: (row @ p - 1) ** 2)
    torch.testing.assert_close(p, row / row.square().sum(), rtol=0, atol=1e-14)


@pytest.mark.parametrize("diagonal", [False, True])
def test_a_linear_loss_steps_by_the_damping_alone(diagonal):
    p = parameter(1, 1)
    Newton([p], damping=2, diagonal=diagonal).step(lambda: 3 * p.sum())
    assert p.tolist() == [-0.5, -0.5]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_groups_keep_their_rates_and_idle_parameters_stay(dtype):
    a, b, unused, frozen = (torch.ones(2, 3, dtype=dtype).T.requires_grad_() for _ in range(4))
    frozen.requires_grad_(False)
    groups = [{"params": [a, unused, frozen]}, {"params": [b], "lr": 0.5}]
    with torch.no_grad():
        Newton(groups, damping=0).step(lambda: (a**2 + b**2 + frozen**2).sum())
    assert [p.unique().tolist() for p in (a, b, unused, frozen)] == [[0], [0.5], [1], [1]]


def test_options_survive_a_checkpoint_and_a_copy():
    source = Newton([parameter(1)], lr=0.5, damping=3, diagonal=True)
    p = parameter(1)
    target = Newton([p])
    target.load_state_dict(copy.deepcopy(source).state_dict())
    target.step(lambda: p.square().sum())
    assert p.item() == 1 - 0.5 * 2 / 5


def test_a_large_model_is_refused_with_the_memory_it_would_need():
    large = torch.empty(100_000, device="meta", requires_grad=True)
    for diagonal in (False, True):
        with pytest.raises(ValueError, match=r"100,000.*80\.0 GB"):
            Newton([large], diagonal=diagonal)

    optimizer = Newton([parameter(1)])
    with pytest.raises(ValueError, match=r"5,001.*0\.2 GB"):
        optimizer.add_param_group({"params": torch.zeros(5000, requires_grad=True)})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"lr": -1}, "lr"),
        ({"damping": float("nan")}, "damping"),
        ({"diagonal": True}, "same diagonal"),
        ({"params": [torch.ones(1, dtype=torch.cfloat, requires_grad=True)]}, "complex"),
    ],
)
def test_bad_options_are_named(group, message):
    with pytest.raises(ValueError, match=message):
        Newton([{"params": [parameter(1)]}, {"params": [parameter(1)], **group}])


def with_backward(p):
    loss = p.square().sum()
    loss.backward()
    return loss


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (with_backward, RuntimeError, "without calling backward"),
        (lambda p: p.square(), ValueError, "one-element"),
        (lambda p: p.sum().item(), ValueError, "one-element"),
        (lambda p: p.log().sum(), FloatingPointError, "loss"),
        (lambda p: p.sqrt().sum(), FloatingPointError, "gradient"),
        (lambda p: p.pow(1.5).sum(), FloatingPointError, "Hessian"),
    ],
)
def test_a_bad_closure_is_named_and_moves_nothing(loss, error, message):
    p = parameter(0, 1)
    with pytest.raises(error, match=message):
        Newton([p]).step(lambda: loss(p))
    assert p.tolist() == [0, 1]


def test_a_closure_is_required():
    with pytest.raises(TypeError, match="closure"):
        Newton([parameter(1)]).step()


def test_attention_is_differentiated_twice():
    x = torch.randn(1, 1, 3, 2, requires_grad=True)

    def loss():
        return torch.nn.functional.scaled_dot_product_attention(x, x, x).square().sum()

    assert Newton([x], lr=0.1, damping=1).step(loss) > loss()

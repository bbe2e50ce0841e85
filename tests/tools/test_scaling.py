import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.data import ChainDataset, DataLoader, TensorDataset

from torchgd import MinMax, ZScore, minimize

REFERENCES = {ZScore: "StandardScaler", MinMax: "MinMaxScaler"}


def reference_for(scaler):
    return getattr(pytest.importorskip("sklearn.preprocessing"), REFERENCES[type(scaler)])()


@pytest.fixture(params=REFERENCES)
def scaler(request):
    return request.param()


@pytest.fixture
def x():
    """Columns that are ordinary, tiny, constant, and far from zero."""
    noise = torch.randn(103, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return noise * torch.tensor([1, 1e-6, 0, 1e3]) + torch.tensor([3, 0, 0.1, 1e6]).double()


@pytest.mark.parametrize(
    "present",
    [
        lambda x: x,
        lambda x: x.numpy()[::-1],
        lambda x: pytest.importorskip("pandas").DataFrame(x.numpy()),
        lambda x: (batch for batch in [x[:0], *x.split(10)]),
        lambda x: DataLoader(TensorDataset(x, torch.zeros(len(x))), batch_size=1),
    ],
    ids=["tensor", "array", "table", "batches", "loader"],
)
def test_it_agrees_with_scikit_learn_on_unseen_data(scaler, x, present):
    unseen = x[:7] + x.std(dim=0) + torch.tensor([0, 0, 2, 0])
    expected = reference_for(scaler).fit(x.numpy()).transform(unseen.numpy())
    assert scaler.fit(present(x)) is scaler
    torch.testing.assert_close(scaler(unseen), torch.from_numpy(expected), rtol=0, atol=1e-11)
    torch.testing.assert_close(scaler.inverse(scaler(unseen)), unseen, rtol=1e-13, atol=0)


@pytest.mark.parametrize(
    "column",
    [
        torch.tensor([0, 200, 255, 7], dtype=torch.uint8),
        torch.tensor([-128, 127, 0, 1], dtype=torch.int8),
        torch.tensor([True, False, False, False]),
        1_700_000_000 + torch.arange(4),
    ],
)
def test_integers_scale_to_floats_without_wrapping_or_rounding(scaler, column):
    expected = reference_for(scaler).fit_transform(column[:, None].double().numpy())
    expected = torch.from_numpy(expected).float()
    torch.testing.assert_close(scaler.fit(column[:, None])(column[:, None]), expected)
    torch.testing.assert_close(scaler.fit(column)(column), expected[:, 0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_images_keep_their_dtype_and_scale_by_pixel(dtype):
    images = torch.arange(8, dtype=dtype).view(2, 1, 2, 2)
    scaled = ZScore().fit(images)(images)
    assert scaled.dtype == dtype
    assert scaled.flatten().tolist() == [-1] * 4 + [1] * 4


def test_gradients_pass_through_but_not_into_the_statistics():
    x = torch.tensor([[0.0], [4.0]], requires_grad=True)
    MinMax().fit(x)(x).sum().backward()
    assert x.grad.tolist() == [[0.25], [0.25]]


def test_a_saved_model_loads_into_a_fresh_one(scaler, x):
    file = io.BytesIO()
    torch.save(nn.Sequential(scaler.fit(x)).state_dict(), file)
    file.seek(0)
    fresh = copy.deepcopy(nn.Sequential(type(scaler)()))
    fresh.load_state_dict(torch.load(file, weights_only=True))
    assert torch.equal(fresh(x), scaler(x))


@pytest.mark.cuda
def test_statistics_and_data_can_be_on_either_device(scaler, x):
    expected = type(scaler)().fit(x)(x)
    torch.testing.assert_close(scaler.fit(x.cuda())(x.cuda()), expected.cuda())
    torch.testing.assert_close(scaler(x), expected)
    assert scaler.cuda().fit(x).offset.is_cuda


def test_use_before_fit_is_an_error(scaler, x):
    for use in (scaler, scaler.inverse):
        with pytest.raises(RuntimeError, match="not fitted"):
            use(x)


def test_the_wrong_number_of_features_does_not_broadcast(scaler, x):
    with pytest.raises(ValueError, match=r"shape \(4,\), got \(103, 1\)"):
        scaler.fit(x)(x[:, :1])


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ([torch.ones(2, 2), torch.tensor([[1, torch.nan]])], ValueError, "NaN.*feature 1"),
        (torch.tensor([1, torch.inf]), ValueError, "inf"),
        (torch.tensor([-1e308, 1e308], dtype=torch.float64), ValueError, "overflows"),
        (torch.ones(0, 2), ValueError, "no data"),
        ([], ValueError, "no data"),
        ([torch.ones(2, 2), torch.ones(2, 1)], ValueError, "disagree"),
        ([{"x": 1.0}], TypeError, "tensor"),
        (list(torch.ones(3, 2)), ValueError, "looks like one sample"),
        ((torch.ones(3), torch.ones(3)), ValueError, "looks like one sample"),
        ([(torch.ones(1, 2, 2), 7)], ValueError, "looks like one sample"),
        ([(torch.ones(1, 2, 2), torch.tensor(7))], ValueError, "looks like one sample"),
        (ChainDataset([]), TypeError, "DataLoader"),
        (TensorDataset(torch.ones(2, 2)), TypeError, "DataLoader"),
    ],
)
def test_bad_data_is_named_and_keeps_the_earlier_fit(scaler, x, data, error, message):
    before = scaler.fit(x)(x)
    with pytest.raises(error, match=message):
        scaler.fit(data)
    assert torch.equal(scaler(x), before)


def test_scaling_cuts_the_steps_on_an_ill_conditioned_problem():
    def steps_to_solve(x):
        curvatures = torch.linalg.eigvalsh(x.T @ x / len(x))
        best_lr = 2 / (curvatures[0] + curvatures[-1]).item()
        path = minimize(
            lambda w: (x @ w).square().mean() / 2,
            (1.0, 1.0),
            lambda p: torch.optim.SGD(p, lr=best_lr),
            steps=400,
        )
        return int((path.points.norm(dim=1) > 1e-3).sum())

    x = torch.tensor([[1.0, 10], [1, -10], [-1, 10], [-1, -10]], dtype=torch.float64)
    # The error shrinks by 99/101 a step, and √2 (99/101)ᵏ first drops under 0.001 at k = 363.
    assert steps_to_solve(x) == 363
    assert steps_to_solve(ZScore().fit(x)(x)) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_casting_the_model_leaves_the_statistics_exact(scaler, x, dtype):
    expected = scaler.fit(x)(x)
    assert torch.equal(nn.Sequential(scaler).to(dtype)(x), expected)
    assert scaler.to("meta", dtype).offset.is_meta

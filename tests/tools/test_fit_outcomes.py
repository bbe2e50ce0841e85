"""What `fit` leaves in the model and in the history."""

import copy
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.testing import assert_close

import torchgd

fit = partial(torchgd.fit, progress=False)


@pytest.fixture
def data():
    return torch.randn(23, 3), torch.randn(23, 1)


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr=lr)


def test_a_nan_gradient_in_the_last_step_is_an_error(data):
    model = nn.Linear(3, 1)
    with pytest.raises(FloatingPointError, match="weight holds NaN"):
        fit(model, lambda out, _: (0 * out).sqrt().sum(), data, sgd(model), batch_size=23, epochs=1)


def test_a_buffer_that_overflows_is_an_error_but_a_mask_is_not(data):
    model = nn.Sequential(nn.BatchNorm1d(3), nn.LazyLinear(1))
    model.register_buffer("mask", torch.tensor(-math.inf))
    fit(model, mse_loss, data, sgd(model), batch_size=None, epochs=1)
    with pytest.raises(FloatingPointError, match=r"0\.running_var holds"):
        fit(model, mse_loss, (data[0] * 1e25, data[1]), sgd(model), batch_size=None, epochs=1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_skipped_batch_leaves_no_trace_in_batch_norm_or_the_metrics(data, device):
    def train(model, x, y):
        optimizer = torchgd.SGD(model.parameters(), lr=0.1, skip_nonfinite=True)
        loader = torch.utils.data.DataLoader(list(zip(x, y, strict=True)), 4)
        return fit(model, mse_loss, loader, optimizer, epochs=2, metrics=mse_loss)

    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)).to(device)
    twin = copy.deepcopy(model)
    data[0][1, 1] = math.nan
    assert train(model, *data) == train(twin, data[0][4:], data[1][4:])
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_nan_in_the_validation_data_is_an_error(data):
    model, x = nn.Linear(3, 1), data[0].clone()
    x[4, 2] = math.nan
    with pytest.raises(FloatingPointError, match=r"validation loss is nan.*inputs.*column 2"):
        fit(model, mse_loss, data, sgd(model), batch_size=5, epochs=9, validation=(x, data[1]))


@pytest.mark.parametrize("name", ["SGD", "NAG", "AdamWScheduleFree"])
def test_the_best_weights_are_restored(data, name):
    x, model = data[0], nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1))
    nn.init.zeros_(model[1].weight)
    optimizer = getattr(torchgd, name)(model.parameters(), lr=0.02)
    options = {"batch_size": 8, "epochs": 99, "patience": 3, "min_delta": 0.01}
    options |= {"validation": (x, x[:, :1]), "restore_best": True}
    history = fit(model, mse_loss, (x, 3 * x[:, :1]), optimizer, **options)
    best = history.validation_loss[history.best_epoch - 1]
    assert best == min(history.validation_loss) < history.validation_loss[-1]
    assert mse_loss(model.eval()(x), x[:, :1]).item() == pytest.approx(best, rel=1e-6)


def test_batch_descent_restores_the_weights_that_gave_the_best_training_loss(data):
    model = nn.Linear(3, 1)
    history = fit(
        model, mse_loss, data, sgd(model, 2), batch_size=None, epochs=3, restore_best=True
    )
    assert history.best_epoch == 1
    assert mse_loss(model(data[0]), data[1]).item() == history.loss[0]


@pytest.mark.parametrize("batch_size", [5, None])
@pytest.mark.parametrize("loss_fn", [cross_entropy, lambda *pair: cross_entropy(*pair)])
def test_metrics_are_those_of_the_whole_epoch(data, loss_fn, batch_size):
    model, x, y = nn.Linear(3, 3), data[0], torch.randint(3, (23,))
    y[0] = -100
    metrics = {"right": "accuracy", "median": lambda outputs, _: outputs.median()}
    options = {"batch_size": batch_size, "chunk_size": 5, "epochs": 2, "metrics": metrics}
    history = fit(model, loss_fn, (x, y), sgd(model, 0), validation=(x[:9], y[:9]), **options)
    for record, n in (history.metrics, 23), (history.validation_metrics, 9):
        assert record["right"] == [(model(x).argmax(1) == y)[:n].sum().item() / (n - 1)] * 2
        assert record["median"] == pytest.approx([model(x[:n]).median().item()] * 2, abs=1e-6)


@pytest.mark.parametrize(
    ("last", "loss_fn"), [(nn.Identity(), nn.BCEWithLogitsLoss()), (nn.Sigmoid(), nn.BCELoss())]
)
def test_binary_accuracy_knows_logits_from_probabilities(data, last, loss_fn):
    model = nn.Sequential(nn.Linear(3, 1), last)
    pair = data[0], model[0](data[0]) > 0
    history = fit(model, loss_fn, pair, sgd(model, 0), batch_size=5, epochs=1, metrics="accuracy")
    assert history.metrics == {"accuracy": [1]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": ["acuracy"]}, "got 'acuracy'"),
        ({"metrics": [lambda *_: 0, lambda *_: 1]}, "one name"),
        ({"metrics": "accuracy"}, "needs class scores"),
        ({"validate_averaged": True}, "needs validation"),
        ({"validate_averaged": True, "validation": ([[0, 0, 0]], [0])}, "ema_decay"),
    ],
)
def test_bad_options_change_nothing(data, options, message):
    model = nn.Linear(3, 1)
    before = model.weight.clone()
    with pytest.raises(ValueError, match=message):
        fit(model, lambda a, b: mse_loss(a, b), data, sgd(model), batch_size=5, epochs=1, **options)
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize("error", [KeyboardInterrupt, FloatingPointError])
def test_the_history_so_far_comes_with_the_exception(data, error):
    model, values = nn.Linear(3, 1), [math.nan, 2, 3]
    optimizer = torchgd.AdamWScheduleFree(model.parameters())

    def loss_fn(outputs, _):
        if len(values) == 1 and error is KeyboardInterrupt:
            raise KeyboardInterrupt
        return 0 * outputs.sum() + values.pop()

    with pytest.raises(error) as caught:
        fit(model, loss_fn, data, optimizer, batch_size=None, epochs=9)
    assert caught.value.history.loss == [3, 2]
    assert not optimizer.param_groups[0]["train_mode"]


@pytest.mark.parametrize("weight", [None, torch.tensor([1, 20, 0.1])])
def test_training_and_validation_average_alike_under_class_weights(data, weight):
    model, pair = nn.Linear(3, 3), (data[0], torch.randint(3, (23,)))
    pair[1][0] = -100
    loss_fn = nn.CrossEntropyLoss(weight)
    history = fit(model, loss_fn, pair, sgd(model, 0), batch_size=4, epochs=1, validation=pair)
    expected = loss_fn(model(pair[0]), pair[1]).item()
    assert history.loss + history.validation_loss == pytest.approx([expected] * 2, rel=1e-6)


@pytest.mark.parametrize("name", ["SGD", "NAG", "AdamWScheduleFree"])
def test_validation_on_the_averaged_weights_does_not_disturb_training(data, name):
    def train(model, **options):
        optimizer = getattr(torchgd, name)(model.parameters(), lr=0.02, ema_decay=0.9)
        history = fit(model, mse_loss, data, optimizer, batch_size=8, epochs=2, seed=0, **options)
        return optimizer, history

    model = nn.Linear(3, 1)
    twin, best = copy.deepcopy(model), copy.deepcopy(model)
    optimizer, history = train(model, validation=data, validate_averaged=True)
    _, plain = train(twin, validation=data)
    assert history.loss == plain.loss and history.validation_loss != plain.validation_loss
    with optimizer.averaged():
        assert mse_loss(model(data[0]), data[1]).item() == pytest.approx(
            history.validation_loss[-1]
        )
    train(best, validation=data, validate_averaged=True, restore_best=True)
    assert mse_loss(best(data[0]), data[1]).item() == pytest.approx(min(history.validation_loss))

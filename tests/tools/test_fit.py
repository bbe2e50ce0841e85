import copy
import itertools
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import torchgd
from torchgd.lr_scheduler import InverseSqrtLR, OneCycleLR, ReduceLROnPlateau

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
SAMPLES = 23

fit = partial(torchgd.fit, progress=False)
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=1e-13)


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


INDEXED_FORMS = {
    "tensors": lambda x, y: (x, y),
    "arrays": lambda x, y: [x.numpy(), y.numpy()],
    "tensor dataset": TensorDataset,
    "dataset": lambda x, y: Subset(TensorDataset(x, y), range(len(x))),
    "list": lambda x, y: list(zip(x, y, strict=True)),
}
FORMS = INDEXED_FORMS | {
    "loader": lambda x, y: DataLoader(TensorDataset(x, y), batch_size=5, shuffle=True),
    "stream": Stream,
}


@pytest.fixture
def data():
    torch.manual_seed(0)
    x = torch.randn(SAMPLES, 3, dtype=torch.float64)
    return x, x.sum(dim=1, keepdim=True) + 0.1 * torch.randn(SAMPLES, 1, dtype=torch.float64)


@pytest.fixture
def model(data):
    return nn.Linear(3, 1, bias=False, dtype=torch.float64)


def sgd(model, lr=0.1, **options):
    return torch.optim.SGD(model.parameters(), lr=lr, **options)


def inputs_seen_by(model):
    seen = []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    return seen


def one_shot_step(model, loss_fn, x, y):
    """Return the loss, and the weight after one step of plain descent."""
    loss = loss_fn(model(x), y)
    return loss.item(), model.weight.detach() - 0.1 * torch.autograd.grad(loss, model.weight)[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", FORMS)
def test_chunked_batch_descent_equals_the_one_shot_gradient(model, data, form, device):
    loss, weight = one_shot_step(model, mse_loss, *data)
    seen = inputs_seen_by(model.to(device))
    history = fit(
        model, mse_loss, FORMS[form](*data), sgd(model), batch_size=None, epochs=1, chunk_size=5
    )
    assert [len(chunk) for chunk in seen] == [5, 5, 5, 5, 3]
    assert_equal(model.weight.cpu(), weight)
    assert_equal(history.loss, [loss])


CLASS_WEIGHTS = torch.tensor([1.0, 5.0, 0.2], dtype=torch.float64)


class RootLoss(nn.CrossEntropyLoss):
    def forward(self, output, labels):
        return super().forward(output, labels).sqrt()


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda output, labels: cross_entropy(output, labels),
        lambda output, labels: cross_entropy(output, labels, CLASS_WEIGHTS),
        lambda output, labels: cross_entropy(output, labels, reduction="sum"),
        RootLoss(),
        cross_entropy,
        nn.CrossEntropyLoss(weight=CLASS_WEIGHTS),
        nn.NLLLoss(weight=CLASS_WEIGHTS),
        partial(cross_entropy, weight=CLASS_WEIGHTS),
        nn.CrossEntropyLoss(reduction="sum"),
        partial(cross_entropy, reduction="sum"),
    ],
)
def test_chunks_are_exact_for_losses_that_do_not_divide_by_the_batch_size(data, loss_fn):
    x, labels = data[0], torch.randint(3, (SAMPLES,))
    labels[:7] = -100  # Ignored: the whole first chunk, and part of the second.
    model = nn.Linear(3, 3, dtype=torch.float64)
    loss, weight = one_shot_step(model, loss_fn, x, labels)
    history = fit(model, loss_fn, (x, labels), sgd(model), batch_size=None, epochs=1, chunk_size=5)
    assert_equal(model.weight, weight)
    assert_equal(history.loss, [loss])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", FORMS)
def test_a_ridge_loss_is_exact_in_chunks_and_in_validation(model, data, form, device):
    def ridge(output, y):
        return (output - y).square().sum() + model.weight.square().sum()

    loss, weight = one_shot_step(model, ridge, *data)
    seen = inputs_seen_by(model.to(device))
    given = FORMS[form](*data)
    options = {"batch_size": None, "epochs": 1, "chunk_size": 5, "validation": given}
    history = fit(model, ridge, given, sgd(model), **options)
    assert max(len(chunk) for chunk in seen) == 5
    assert_equal(model.weight.cpu(), weight)
    after = ridge(model.cpu()(data[0]), data[1]).item()
    assert history.loss + history.validation_loss == pytest.approx([loss, after], rel=1e-14)


def test_default_chunks_are_exact_for_a_sum_with_one_sample_left_over(model):
    x, y = torch.randn(1025, 3, dtype=torch.float64), torch.randn(1025, dtype=torch.float64)
    model.register_forward_hook(lambda _, __, output: output.squeeze())

    def loss_fn(output, y):
        return (output - y).square().sum() / 1000

    _, weight = one_shot_step(model, loss_fn, x, y)
    fit(model, loss_fn, (x, y), sgd(model), batch_size=None, epochs=1)
    assert_equal(model.weight, weight)


@pytest.mark.parametrize("device", DEVICES)
def test_recomputed_chunks_keep_their_dropout(model, data, device):
    net = nn.Sequential(nn.Dropout(), model).to(device)
    before = model.weight.detach().clone()
    options = {"batch_size": None, "epochs": 1, "chunk_size": 5}
    history = fit(net, lambda output, _: output.sum(), data, sgd(net, 1), **options)
    # The loss is linear in the weight, so it equals gradient · weight if both saw the same masks.
    assert_equal(((before - model.weight) * before).sum().item(), history.loss[0])


@pytest.mark.parametrize("loss_fn", [mse_loss, lambda output, y: (output - y).norm()])
def test_batch_descent_holds_the_activations_of_one_chunk(data, loss_fn):
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    activations, alive = [], []

    def record(_, __, output):
        activations.append(weakref.ref(output.untyped_storage()))
        alive.append(sum(reference() is not None for reference in activations))

    net[1].register_forward_hook(record)
    fit(net, loss_fn, data, sgd(net), batch_size=None, epochs=1, chunk_size=5)
    assert max(alive) == 1


def test_batch_norm_sees_all_the_data_at_once():
    x, y = torch.randn(1100, 3, dtype=torch.float64), torch.randn(1100, 3, dtype=torch.float64)
    model = nn.BatchNorm1d(3, dtype=torch.float64)
    loss, weight = one_shot_step(model, mse_loss, x, y)
    history = fit(model, mse_loss, (x, y), sgd(model), batch_size=None, epochs=1)
    assert_equal(model.weight, weight)
    assert_equal(history.loss, [loss])


def test_batch_norm_in_chunks_that_were_asked_for_warns(data):
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)).double()
    with pytest.warns(UserWarning, match="BatchNorm"):
        fit(model, mse_loss, data, sgd(model), batch_size=None, epochs=1, chunk_size=5)


@pytest.mark.parametrize("form", INDEXED_FORMS)
@pytest.mark.parametrize(("size", "sizes"), [(1, [1] * 23), (10, [10, 10, 3]), (99, [23])])
def test_each_sample_is_seen_once_an_epoch_in_a_new_order(model, data, form, size, sizes):
    seen = inputs_seen_by(model)
    fit(model, mse_loss, FORMS[form](*data), sgd(model), batch_size=size, epochs=2)
    assert [len(batch) for batch in seen] == sizes * 2
    first, second = torch.cat(seen)[:, 0].view(2, SAMPLES).tolist()
    assert sorted(first) == sorted(second) == sorted(data[0][:, 0].tolist())
    assert first != second


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", INDEXED_FORMS)
def test_it_equals_a_hand_written_loop(model, data, form, device):
    x, y = (tensor.to(device) for tensor in data)
    twin = copy.deepcopy(model.to(device))
    optimizer, expected = sgd(twin), []
    torch.manual_seed(7)
    for _ in range(3):
        total = 0
        for batch in torch.randperm(SAMPLES).split(4):
            optimizer.zero_grad()
            loss = mse_loss(twin(x[batch]), y[batch])
            loss.backward()
            optimizer.step()
            total += loss.item() * len(batch)
        expected.append(total / SAMPLES)

    given = (x, y) if form == "tensors" else FORMS[form](*data)
    history = fit(model, mse_loss, given, sgd(model), batch_size=4, epochs=3, seed=7)
    assert torch.equal(model.weight, twin.weight)
    assert history.loss == expected
    assert not history.converged


def test_a_loader_keeps_its_own_batches(model, data):
    seen = inputs_seen_by(model)
    fit(model, mse_loss, FORMS["loader"](*data), sgd(model), epochs=1)
    assert [len(batch) for batch in seen] == [5, 5, 5, 5, 3]


def test_an_endless_stream_is_read_in_order_and_no_further_than_needed(model):
    numbers = itertools.count()
    stream = ((torch.full((3,), float(n)).double(), torch.zeros(1).double()) for n in numbers)
    seen = inputs_seen_by(model)
    history = fit(model, mse_loss, stream, sgd(model, 0), batch_size=2, epochs=3, steps_per_epoch=2)
    assert torch.cat(seen)[:, 0].tolist() == list(range(12))
    assert (len(history.loss), next(numbers)) == (3, 12)


@pytest.mark.parametrize(("form", "epochs", "steps"), [(zip, 3, 23), (Stream, 9, 90)])
def test_an_iterator_ends_training_but_other_data_starts_again(model, data, form, epochs, steps):
    seen = inputs_seen_by(model)
    history = fit(
        model, mse_loss, form(*data), sgd(model), batch_size=1, epochs=9, steps_per_epoch=10
    )
    assert (len(history.loss), len(seen)) == (epochs, steps)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", ["tensors", "loader"])
def test_a_seed_fixes_shuffling_and_dropout_and_spares_the_global_generator(
    model, data, form, device
):
    def losses(seed):
        net = nn.Sequential(nn.Dropout(), copy.deepcopy(model)).to(device)
        generator = torch.cuda if device == "cuda" else torch
        before = generator.get_rng_state()
        history = fit(
            net, mse_loss, FORMS[form](*data), sgd(net), batch_size=5, epochs=2, seed=seed
        )
        assert torch.equal(generator.get_rng_state(), before)
        torch.rand(1, device=device)
        return history.loss

    assert losses(0) == losses(0) != losses(1)


@pytest.mark.parametrize(
    "make_optimizer",
    [
        partial(torchgd.Newton, damping=0),
        partial(torch.optim.LBFGS, max_iter=50, tolerance_grad=1e-12, tolerance_change=0),
    ],
)
@pytest.mark.parametrize("loss_fn", [mse_loss, lambda output, y: (output - y).square().mean()])
def test_closure_optimizers_solve_least_squares_in_one_epoch(model, data, make_optimizer, loss_fn):
    x, y = data
    before = mse_loss(model(x), y).item()
    optimizer = make_optimizer(model.parameters())
    history = fit(model, loss_fn, data, optimizer, batch_size=None, epochs=1, chunk_size=5)
    exact = torch.linalg.solve(x.T @ x, x.T @ y)
    torch.testing.assert_close(model.weight.T, exact, rtol=0, atol=1e-6)
    assert_equal(history.loss, [before])


@pytest.mark.parametrize("form", FORMS)
def test_validation_runs_in_evaluation_mode_and_the_modes_are_restored(model, data, form):
    net = nn.Sequential(nn.Dropout(), model).eval()
    modes = []
    net.register_forward_pre_hook(lambda module, _: modes.append(module.training))
    history = fit(
        net, mse_loss, data, sgd(net), batch_size=5, epochs=2, validation=FORMS[form](*data)
    )
    assert modes == ([True] * 5 + [False] * 5) * 2
    assert not any(module.training for module in net.modules())
    assert_equal(history.validation_loss[-1], mse_loss(model(data[0]), data[1]).item())


def scripted(losses, **options):
    """Train on a loss that takes the given values in turn."""
    values, model = iter(losses), nn.Linear(1, 1)
    optimizer = sgd(model, maximize=options.pop("maximize", False))
    one = torch.ones(1, 1), torch.ones(1, 1)
    if options.pop("validate", False):
        options["validation"] = one

    def loss_fn(output, _):
        return 0 * output.sum() + next(values)

    return fit(model, loss_fn, one, optimizer, batch_size=1, epochs=6, **options)


@pytest.mark.parametrize(
    ("losses", "options", "epochs", "converged"),
    [
        ([9, 5, 5, 6], {}, 4, True),
        ([9, 5, 6, 4, 5, 3], {}, 6, False),
        ([9, 8.75, 8.5], {"min_delta": 1}, 3, True),
        ([1, 2, 3, 3, 3], {"maximize": True}, 5, True),
        ([9, 1, 8, 2, 7, 3], {"validate": True}, 3, True),
    ],
)
def test_patience_counts_epochs_without_a_new_best(losses, options, epochs, converged):
    history = scripted(losses, patience=2, **options)
    assert (len(history.loss), history.converged) == (epochs, converged)


@pytest.mark.parametrize("losses", [[1, 3, 2, 4], [9, 1, 2, 3, 4]])
def test_a_rising_loss_does_not_count_as_converged(losses):
    with pytest.warns(UserWarning, match="learning rate"):
        history = scripted(losses, patience=3)
    assert (history.loss, history.converged) == (losses, False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("lr", "batch_size"), [(2.0, None), (1e20, 1)])
def test_divergence_points_at_the_learning_rate(model, data, lr, batch_size, device):
    model.to(device)
    with pytest.raises(FloatingPointError, match=r"diverging.*Lower the learning rate"):
        fit(model, mse_loss, data, sgd(model, lr), batch_size=batch_size, epochs=30)


def test_a_blow_up_inside_the_first_epoch_is_divergence(model, data):
    with pytest.raises(FloatingPointError, match=r"diverging.*epoch 1\."):
        fit(model, mse_loss, data, sgd(model, 10), batch_size=1, epochs=1)


def test_one_bad_sample_does_not_reach_the_weights(model, data):
    data[0][10] = torch.nan
    with pytest.raises(FloatingPointError, match="check the data"):
        fit(model, mse_loss, Stream(*data), sgd(model), batch_size=1, epochs=1)
    assert model.weight.isfinite().all()


@pytest.mark.parametrize(("schedule_by", "counts"), [(None, [1, 2, 3]), ("step", [1, 4, 7])])
def test_a_scheduler_advances_by_epoch_or_by_step(model, data, schedule_by, counts):
    optimizer = sgd(model)
    options = {"scheduler": InverseSqrtLR(optimizer), "schedule_by": schedule_by}
    history = fit(model, mse_loss, data, optimizer, batch_size=10, epochs=3, **options)
    assert_equal(history.lr, [0.1 / count**0.5 for count in counts])


def test_one_cycle_advances_by_step_unasked(model, data):
    optimizer = sgd(model)
    scheduler = OneCycleLR(optimizer, 0.1, epochs=2, steps_per_epoch=3)
    fit(model, mse_loss, data, optimizer, batch_size=10, epochs=2, scheduler=scheduler)
    assert scheduler.last_epoch == 6


def test_a_plateau_scheduler_watches_the_validation_loss(model, data):
    optimizer = sgd(model)
    scheduler = ReduceLROnPlateau(optimizer)
    options = {"scheduler": scheduler, "validation": data}
    history = fit(model, mse_loss, data, optimizer, batch_size=10, epochs=1, **options)
    assert scheduler.best == history.validation_loss[0]


def test_progress_ends_with_the_outcome_and_can_be_turned_off(capsys):
    scripted([9, 1, 8, 2], patience=1, validate=True, progress=True)
    assert capsys.readouterr().err.endswith("epoch 2/6  loss 8  validation 2  converged\n")
    scripted(range(6))
    assert capsys.readouterr() == ("", "")


X, Y = torch.ones(4, 3, dtype=torch.float64), torch.ones(4, 1, dtype=torch.float64)
STRANGER = sgd(nn.Linear(1, 1))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"batch_size": "loader"}, TypeError, "Give batch_size"),
        ({"epochs": 1.5}, ValueError, "epochs"),
        ({"patience": 0}, ValueError, "patience"),
        ({"min_delta": -1}, ValueError, "min_delta"),
        ({"schedule_by": "batch"}, ValueError, "schedule_by"),
        ({"optimizer": STRANGER}, ValueError, "none of the model's parameters"),
        ({"scheduler": InverseSqrtLR(STRANGER)}, ValueError, "scheduler"),
        ({"loss_fn": nn.MSELoss(reduction="none")}, ValueError, "one number"),
        ({"data": X}, TypeError, "got Tensor"),
        ({"data": (X, Y, Y)}, TypeError, "pairs"),
        ({"data": (X, Y[:3])}, ValueError, "4 inputs but 3 targets"),
        ({"data": (X[:0], Y[:0])}, ValueError, "no samples"),
        ({"data": (X * torch.nan, Y)}, FloatingPointError, "before any step"),
        ({"data": iter([(X[0], Y[0])])}, ValueError, "only once"),
        ({"data": DataLoader(TensorDataset(X, Y), batch_size=3)}, ValueError, "DataLoader's is 3"),
        (
            {"data": DataLoader(TensorDataset(X, Y), 3, drop_last=True), "batch_size": None},
            ValueError,
            "drop_last",
        ),
        ({"validation": (X, Y[:3])}, ValueError, "4 inputs but 3 targets"),
        ({"validation": (X[:0], Y[:0])}, ValueError, "no samples"),
        ({"validation": iter([(X[0], Y[0])])}, ValueError, "only once"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(model, change, error, message):
    before = model.weight.clone()
    arguments = {"loss_fn": mse_loss, "data": (X, Y), "optimizer": sgd(model)}
    with pytest.raises(error, match=message):
        fit(model, **arguments | {"batch_size": 2, "epochs": 2} | change)
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize("penalty", [torch.square, torch.norm])
def test_an_output_that_is_not_per_sample_counts_once(model, data, penalty):
    model.register_forward_hook(lambda layer, _, output: (output, penalty(layer.weight)))

    def loss_fn(outputs, y):
        return mse_loss(outputs[0], y) + outputs[1].sum()

    loss, weight = one_shot_step(model, loss_fn, *data)
    history = fit(model, loss_fn, data, sgd(model), batch_size=None, epochs=1, chunk_size=5)
    assert_equal(model.weight, weight)
    assert_equal(history.loss, [loss])


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_normalisation_sees_all_the_data_at_once(norm):
    model = norm(nn.Linear(3, 3))
    seen, data = inputs_seen_by(model), (torch.randn(1100, 3), torch.randn(1100, 3))
    fit(model, mse_loss, data, sgd(model), batch_size=None, epochs=1)
    assert [len(inputs) for inputs in seen] == [1100]


def test_outputs_and_targets_that_would_be_compared_each_with_each(model, data):
    with pytest.raises(ValueError, match=r"\(5, 1\) and targets of shape \(5,\)"):
        fit(model, mse_loss, (data[0], data[1][:, 0]), sgd(model), batch_size=5, epochs=1)


def test_skipped_batches_are_left_out_of_the_loss(model, data):
    x, y = data
    expected = mse_loss(model(x[1:]), y[1:]).item()
    optimizer = torchgd.SGD(model.parameters(), lr=0, skip_nonfinite=True)
    x[0] = torch.nan
    assert_equal(fit(model, mse_loss, data, optimizer, batch_size=1, epochs=1).loss, [expected])
    with pytest.raises(FloatingPointError, match="check the data"):
        fit(model, mse_loss, (x * torch.nan, y), optimizer, batch_size=1, epochs=1)


def test_nag_is_validated_at_its_base_point(model, data):
    optimizer = torchgd.NAG(model.parameters(), lr=0.1)
    history = fit(model, mse_loss, data, optimizer, batch_size=None, epochs=2, validation=data)
    with optimizer.base_point():
        assert_equal(history.validation_loss[-1], mse_loss(model(data[0]), data[1]).item())


def test_tables_and_numpy_integers_train_a_float32_model(model, data):
    twin = copy.deepcopy(model.float())
    pd = pytest.importorskip("pandas")
    tables = [pd.DataFrame(part.numpy()) for part in data]
    fit(model, mse_loss, tables, sgd(model), batch_size=np.int64(5), epochs=2, seed=np.int64(1))
    fit(twin, mse_loss, [part.float() for part in data], sgd(twin), batch_size=5, epochs=2, seed=1)
    assert_equal(model.weight, twin.weight)
    with pytest.raises(TypeError, match="got DataFrame"):
        fit(model, mse_loss, tables[0], sgd(model), batch_size=5, epochs=1)


def test_a_loss_class_is_not_a_loss(model, data):
    with pytest.raises(TypeError, match=r"loss_fn is a class.*MSELoss\("):
        fit(model, nn.MSELoss, data, sgd(model), batch_size=5, epochs=1)

"""The global norm, clipping, skipped steps and loss scaling."""

import math

import pytest
import torch
from support import (
    EVERY_CLASS,
    Pair,
    assert_identical,
    assert_near,
    give_gradients,
    label,
    snapshot,
)
from torch.nn.utils import clip_grad_norm_

import torchgd


@pytest.mark.parametrize("row", EVERY_CLASS, ids=label)
def test_clipping_equals_clip_grad_norm_then_step(backend, row):
    name, options = row
    params = backend.params(1030, (3, 4))
    copies = [p.detach().clone().requires_grad_() for p in params]
    clipping = backend.make(name, [{"params": [p]} for p in params], max_grad_norm=5.0, **options)
    plain = getattr(torchgd, name)(copies, fused=False, **options)
    for scale in (1.0, 0.01, 30.0):
        give_gradients(clipping, scale)
        for p, copy in zip(params, copies, strict=True):
            copy.grad = p.grad.clone()
        norm = clip_grad_norm_(copies, 5.0)
        clipping.step()
        plain.step()
        assert clipping.grad_norm.item() == pytest.approx(norm.item(), rel=1e-6)
    for p, copy in zip(params, copies, strict=True):
        assert_near(p, copy)
        for key, expected in plain.state[copy].items():
            assert_near(clipping.state[p][key], expected, key)
    backend.assert_serves(clipping)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (torch.float16, 60000.0),
        (torch.bfloat16, 2.0**127),
        (torch.float32, 2.0**127),
        (torch.float32, 2.0**-140),
        (torch.float64, 1e300),
        (torch.float64, 1e-300),
    ],
)
def test_the_norm_neither_overflows_nor_underflows(backend, dtype, size):
    [p] = backend.params(1600, dtype=dtype)
    p.data.zero_()
    p.grad = torch.full_like(p, size)
    optimizer = backend.make("SGD", [p], lr=1.0, max_grad_norm=40.0, skip_nonfinite=True)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(40 * size, rel=1e-6, abs=0)
    assert not optimizer.step_skipped
    assert p.double().mean().item() == pytest.approx(-min(size, 1), rel=1e-3, abs=0)
    backend.assert_serves(optimizer)


def test_one_norm_spans_dtypes_backends_and_sparse_gradients(backend):
    dtypes = (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64)
    size = 1500 if backend.is_interpreted else 300_000
    params = [backend.params(size, dtype=dtype)[0] for dtype in dtypes]
    eager, table, idle = backend.params(5, (9, 2), 3)
    groups = [{"params": [*params, table, idle]}, {"params": [eager], "fused": False}]
    optimizer = backend.make("SGD", groups, max_grad_norm=1.0)
    assert optimizer.grad_norm is None
    give_gradients(optimizer)
    idle.grad = None
    twice = torch.sparse_coo_tensor([[1, 1]], torch.ones(2, 2), (9, 2), check_invariants=True)
    table.grad = twice.to(backend.device)
    optimizer.step()
    grads = [p.grad.to_dense().to(torch.complex128) for p in (*params, eager, table)]
    expected = math.sqrt(sum(grad.abs().square().sum() for grad in grads))
    assert optimizer.grad_norm.item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("value", [0.1, 1 / 3, 0.7, 1.0001, 3e-19])
def test_the_norm_of_millions_of_equal_values_is_good_to_1e_6(value):
    p = torch.zeros(2000**2, requires_grad=True)
    p.grad = torch.full_like(p, value)
    optimizer = torchgd.SGD([p], max_grad_norm=1.0)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(2000 * p.grad[0].item(), rel=1e-6, abs=0)
    assert torchgd.explain(optimizer)[0].backend == "numba"


@pytest.mark.parametrize("row", EVERY_CLASS, ids=label)
def test_a_skipped_step_changes_nothing_even_the_first(backend, row):
    params = backend.params(9, dtype=torch.bfloat16) + backend.params(5, dtype=torch.float64)
    optimizer = backend.make(row[0], params, skip_nonfinite=True, **row[1])
    for spoiled, poison in [(0, math.nan), (None, 0), (1, math.inf), (0, -math.inf)]:
        before = snapshot(optimizer)
        give_gradients(optimizer)
        if spoiled is not None:
            params[spoiled].grad[-1] = poison
        optimizer.step()
        assert optimizer.step_skipped == (spoiled is not None)
        if spoiled is None:
            assert not torch.equal(params[1], before[0][1])
        else:
            assert_identical(snapshot(optimizer), before)
    backend.assert_serves(optimizer)


def test_without_skipping_a_nan_norm_spreads_as_in_torch(backend):
    params = backend.params(3, 3)
    optimizer = backend.make("SGD", params, max_grad_norm=1.0)
    give_gradients(optimizer)
    params[0].grad[0] = math.nan
    optimizer.step()
    assert params[1].isnan().all() and not optimizer.step_skipped


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("fused", [None, True])
def test_grad_scaler(backend, fused, unscale_first):
    if fused and backend.name == "eager":
        pytest.skip("fused=True asks for a kernel")
    extras = {"max_grad_norm": 2.0} | ({"fused": True} if fused else {})
    pair = Pair(backend, "SGD", backend.params(20), extras, lr=0.1, momentum=0.9, dampening=0.5)
    assert getattr(pair.ours, "_step_supports_amp_scaling", False) == bool(fused)
    ours, theirs = (torch.amp.GradScaler(backend.device) for _ in range(2))
    for factor in (math.inf, 1.0, 0.01, math.nan, 3.0):
        weights = factor * torch.randn(20, device=backend.device)
        for scaler, optimizer, [p] in (
            (ours, pair.ours, pair.params),
            (theirs, pair.oracle, pair.copies),
        ):
            optimizer.zero_grad()
            scaler.scale((weights * p).sum()).backward()
            if unscale_first or scaler is theirs:
                scaler.unscale_(optimizer)
            if scaler is theirs:
                clip_grad_norm_(p, 2.0)
            scaler.step(optimizer)
            scaler.update()
        pair.assert_agree()
        assert ours.get_scale() == theirs.get_scale()


@pytest.mark.parametrize(
    "options",
    [{"max_grad_norm": 0}, {"max_grad_norm": "1"}, {"norm_group": 3}, {"state_dtype": torch.uint8}],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        torchgd.Adam([torch.zeros(1, requires_grad=True)], **options)


def test_a_tiny_norm_is_clipped_as_torch_clips_it(backend):
    p = torch.zeros(4, device=backend.device, requires_grad=True)
    p.grad = torch.full_like(p, 1e-6)
    optimizer = backend.make("SGD", [p], lr=1.0, max_grad_norm=1e-6)
    optimizer.step()
    backend.assert_serves(optimizer)
    torch.nn.utils.clip_grad_norm_(p, 1e-6)
    assert_near(p, -p.grad)

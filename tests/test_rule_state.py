"""The kinds of state that a rule may declare, and what it may know of its parameter."""

import io
import math
import pickle
from copy import deepcopy

import pytest
import torch
from rules import EveryState, assert_within, laid_out, optimizer_for
from support import assert_identical, give_gradients, params_of, snapshot
from torch.nn import Parameter

import torchgd
from torchgd import ops


def filled(backend, value, shape=(3,)):
    """A parameter of this value, with a gradient of ones."""
    p = Parameter(torch.full(shape, float(value), device=backend.device))
    p.grad = torch.ones_like(p)
    return p


def values(state):
    """The one value that fills each entry."""
    return {key: entry.unique().item() for key, entry in state.items()}


# Where state starts


def test_each_entry_starts_where_it_is_told_to(backend):
    def rule(p, g, state, group):
        starts = {"literal": 3, "option": group.first, "default": "first", "weight": p}
        for name, start in (starts | {"gradient": g, "expression": 2 * p}).items():
            setattr(state, name, state.buffer(name, start=start) + 10)
        state.number = state.scalar("number", start=4) + ops.sum(g)
        return p + 100

    early, late = filled(backend, 5), filled(backend, 6)
    groups = [{"params": [early, late], "first": 8.0}]
    optimizer = backend.make(optimizer_for(rule, first=7.0), groups)
    late.grad = None
    optimizer.step()
    late.grad = torch.full_like(late, 2)
    optimizer.step()
    names = ("literal", "option", "default", "weight", "gradient", "expression", "number", "step")
    for p, expected in [
        (early, (23, 28, 27, 25, 21, 30, 10, 2)),
        (late, (13, 18, 17, 16, 12, 22, 10, 1)),
    ]:
        assert values(optimizer.state[p]) == dict(zip(names, expected, strict=True))
    backend.assert_serves(optimizer)


def _with_start(state, name, start):
    return state.buffer(name, start=start)


def _with_is_new(state, name, start):
    return ops.where(state.is_new, start, getattr(state, name))


@pytest.mark.parametrize("read", [_with_start, _with_is_new], ids=["start", "is_new"])
def test_an_entry_that_appears_late_resets_no_other(backend, read):
    def rule(p, g, state, group):
        state.old = read(state, "old", 6) + 1
        if group.more:
            state.new = read(state, "new", p) + 1
        return p + g

    p = filled(backend, 20)
    optimizer = backend.make(optimizer_for(rule, more=False), [p])
    for _ in range(3):
        optimizer.step()
    optimizer.param_groups[0]["more"] = True
    optimizer.step()
    assert values(optimizer.state[p]) == {"old": 10, "new": 24, "step": 4}
    optimizer.step()
    assert values(optimizer.state[p]) == {"old": 11, "new": 25, "step": 5}
    del optimizer.state[p]["old"]
    optimizer.step()
    assert values(optimizer.state[p]) == {"old": 7, "new": 26, "step": 6}
    backend.assert_serves(optimizer)


def test_declared_state_may_be_only_read(backend):
    def rule(p, g, state, group):
        origin, mask = state.buffer("origin", start=p), state.buffer("mask", start=1)
        rate = state.scalar("rate", start=2) * state.shared("boost", start=3)
        return p + mask * (rate * g + p - origin)

    plain, masked = filled(backend, 5), filled(backend, 5)
    optimizer = backend.make(optimizer_for(rule), [plain, masked])
    optimizer.state[masked]["mask"] = torch.tensor([1.0, 0, 1], device=backend.device)
    for _ in range(2):
        optimizer.step()
    assert (plain.tolist(), masked.tolist()) == ([23, 23, 23], [23, 5, 23])
    assert values(optimizer.state[plain]) == {"origin": 5, "mask": 1, "rate": 2, "step": 2}
    assert optimizer.param_groups[0]["boost"] == 3
    optimizer.state[masked]["mask"].copy_(torch.tensor([0.0, 1, 0]))
    optimizer.step()
    assert masked.tolist() == [23, 11, 23]
    backend.assert_serves(optimizer)


# State for each row, each column and the whole optimizer


def trained(backend, dtype=torch.float32, steps=2):
    params = [laid_out(backend, (5, 7), None, dtype)]
    params += [laid_out(backend, (4, 2, 3, 6), (0, 2, 3, 1), dtype)]
    return train(backend.make(EveryState, [{"params": [p]} for p in params]), steps)


def train(optimizer, steps=2):
    torch.manual_seed(steps)
    for _ in range(steps):
        give_gradients(optimizer)
        optimizer.step()
    return optimizer


def test_the_shapes_and_dtypes_of_state(backend):
    optimizer = trained(backend, torch.bfloat16, steps=1)
    state = optimizer.state[params_of(optimizer)[1]]
    assert {key: (tuple(entry.shape), entry.dtype) for key, entry in state.items()} == {
        "anchor": ((4, 2, 3, 6), torch.bfloat16),
        "rows": ((4, 2, 3, 1), torch.float32),
        "columns": ((4, 2, 1, 6), torch.float32),
        "length": ((), torch.float32),
        "step": ((), torch.float32),
    }
    travel = optimizer.param_groups[0]["travel"]
    assert (travel.shape, travel.dtype) == ((), torch.float64)
    norm = torch.cat([p.grad.flatten() for p in params_of(optimizer)]).double().norm()
    assert_within(travel, 2 + norm, 1e-6)
    backend.assert_serves(optimizer)


def _through_a_file(backend, optimizer, steps=0):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    file.seek(0)
    resumed = trained(backend, params_of(optimizer)[0].dtype, steps)
    for p, saved in zip(params_of(resumed), params_of(optimizer), strict=True):
        p.data.copy_(saved)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    return resumed


RESUMES = {
    "a new optimizer": _through_a_file,
    "one that has stepped": lambda backend, optimizer: _through_a_file(backend, optimizer, 1),
    "pickle": lambda backend, optimizer: pickle.loads(pickle.dumps(optimizer)),
    "deepcopy": lambda backend, optimizer: deepcopy(optimizer),
}


@pytest.mark.parametrize(
    ("how", "dtype"),
    [(how, torch.float32) for how in RESUMES] + [("a new optimizer", torch.bfloat16)],
    ids=str,
)
def test_every_kind_of_state_resumes_bit_for_bit(backend, how, dtype):
    unbroken = trained(backend, dtype)
    resumed = RESUMES[how](backend, unbroken)
    assert_identical(snapshot(resumed), snapshot(unbroken))
    assert_identical(snapshot(train(resumed)), snapshot(train(unbroken)))
    backend.assert_serves(resumed)


def test_loaded_shared_state_is_a_copy(backend):
    source, target = trained(backend, steps=1), trained(backend, steps=0)
    before = snapshot(source)
    target.load_state_dict(source.state_dict())
    assert train(target, 1).param_groups[0]["travel"] > source.param_groups[0]["travel"]
    assert_identical(snapshot(source), before)
    backend.assert_serves(target)


@pytest.mark.parametrize("shape", [(1, 7), (5, 7), (4, 1)], ids=str)
def test_row_state_of_another_shape_is_refused(backend, shape):
    optimizer = trained(backend, steps=1)
    backend.assert_serves(optimizer)
    before, saved = snapshot(optimizer), deepcopy(optimizer.state_dict())
    saved["state"][0]["rows"] = wrong = torch.ones(shape, device=backend.device)
    with pytest.raises((ValueError, RuntimeError), match="rows"):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)
    optimizer.state[params_of(optimizer)[0]]["rows"] = wrong
    before = snapshot(optimizer)
    with pytest.raises((ValueError, RuntimeError), match="rows"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_shared_state_moves_once_a_step_by_the_first_groups_options(backend):
    def rule(p, g, state, group):
        state.d = state.shared("d", start=group.d0) + group.gain * ops.total(g)
        return g * state.d

    a, b, c = (filled(backend, 0) for _ in range(3))
    groups = [{"params": [a, b]}, {"params": [c], "d0": 50.0, "gain": 70.0}]
    optimizer = backend.make(optimizer_for(rule, d0=1.0, gain=2.0), groups)
    optimizer.step()
    assert optimizer.param_groups[0]["d"] == 19
    assert a.tolist() == b.tolist() == c.tolist() == [19] * 3
    a.grad = b.grad = None
    optimizer.step()
    assert optimizer.param_groups[0]["d"] == 25
    assert (a.tolist(), c.tolist()) == ([19] * 3, [25] * 3)
    backend.assert_serves(optimizer)


@pytest.mark.parametrize(
    ("declare", "value"),
    [
        (lambda state: state.shared("kept", start=0), lambda g, state: g),
        (lambda state: state.shared("kept", start=0), lambda g, state: ops.sum(g)),
        (lambda state: state.shared("kept", start=0), lambda g, state: state.step),
        (lambda state: state.scalar("kept"), lambda g, state: ops.sum(g, dim=-1)),
        (lambda state: state.buffer("kept", dim=-1), lambda g, state: g),
        (lambda state: state.buffer("kept", dim=-1), lambda g, state: ops.sum(g, dim=-2)),
    ],
)
def test_state_cannot_hold_a_value_that_varies_more(declare, value):
    def rule(p, g, state, group):
        declare(state)
        state.kept = value(g, state)
        return p

    with pytest.raises(torchgd.RuleError, match=r"state\.kept (?!=)"):
        optimizer_for(rule)([Parameter(torch.ones(2, 3))])


# The parameter's shape


def test_ndim_numel_and_shape(backend):
    def rule(p, g, state, group):
        assert type(p.ndim) is int and len(p.shape) == p.ndim
        state.ndim, state.called, state.uncalled = p.ndim, p.numel(), p.numel + 0
        for dim, size in enumerate(p.shape):
            setattr(state, f"size{dim}", size)
        return p

    layouts = [((), None), ((3, 5), None), ((7, 2), (1, 0)), ((4, 2, 3, 1), (0, 2, 3, 1))]
    params = [laid_out(backend, *layout) for layout in layouts]
    optimizer = backend.make(optimizer_for(rule), params)
    give_gradients(optimizer)
    optimizer.step()
    for p in params:
        expected = {"ndim": p.ndim, "called": p.numel(), "uncalled": p.numel(), "step": 1}
        sizes = {f"size{dim}": size for dim, size in enumerate(p.shape)}
        assert values(optimizer.state[p]) == expected | sizes
    backend.assert_serves(optimizer)


def test_an_if_may_compare_sizes_with_literals(backend):
    def rule(p, g, state, group):
        if p.numel() < 10:
            return g
        return 2 * g if p.shape[-1] == 5 else 3 * g

    params = [filled(backend, 0, shape) for shape in [(2, 5), (3, 3), (5, 2), (4, 5), (1, 5)]]
    optimizer = backend.make(optimizer_for(rule), params)
    optimizer.step()
    assert [p.unique().item() for p in params] == [2, 1, 3, 2, 1]
    backend.assert_serves(optimizer)


@pytest.mark.parametrize(
    ("expression", "shape", "dtype"),
    [
        (lambda p, g: ops.sum(g, dim=-2), (3,), torch.float32),
        (lambda p, g: ops.sum(g, dim=-2), (), torch.float32),
        (lambda p, g: ops.sum(g, dim=-1), (2, 3), torch.complex64),
        (lambda p, g: p.shape[0], (2, 3), torch.complex64),
        (lambda p, g: ops.matrix(torch.clone, g), (2, 3), torch.complex64),
    ],
)
def test_a_parameter_that_a_rule_cannot_serve_is_named(backend, expression, shape, dtype):
    good, [bad] = filled(backend, 5, (2, 3)), backend.params(shape, dtype=dtype)
    bad.grad = torch.ones_like(bad)
    mine = optimizer_for(lambda p, g, state, group: p - expression(p, g))
    with pytest.raises((ValueError, TypeError, RuntimeError), match=r"head\.odd"):
        backend.make(mine, [("body.weight", good), ("head.odd", bad)]).step()
    assert (good == 5).all()


@pytest.mark.parametrize("dim", [0, 1, -3, (-2, -1)], ids=str)
def test_other_dims_are_refused(dim):
    mine = optimizer_for(lambda p, g, state, group: p - ops.sum(g, dim=dim))
    with pytest.raises(torchgd.RuleError, match="-1"):
        mine([Parameter(torch.ones(2, 3, 4))])


# atan2


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-14)])
def test_atan2_in_every_quadrant_and_at_zeros_and_infinities(backend, dtype, tolerance):
    def rule(p, g, state, group):
        state.scalar("once")
        state.once = ops.atan2(group.y, -2)
        return ops.atan2(p, g)

    sizes = torch.tensor([0, 1e-15, 0.3, 0.42, 0.9, 1, 2.5, 1e15, math.inf, math.nan], dtype=dtype)
    y, x = torch.cartesian_prod(*2 * [torch.cat([sizes, -sizes])]).T.contiguous()
    p = Parameter(y.to(backend.device, copy=True))
    p.grad = x.to(backend.device)
    optimizer = backend.make(optimizer_for(rule, y=-0.5), [p])
    optimizer.step()
    actual, expected = p.detach().cpu().double(), torch.atan2(y.double(), x.double())
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=0, equal_nan=True)
    assert torch.equal(actual[expected == 0].signbit(), expected[expected == 0].signbit())
    assert_within(optimizer.state[p]["once"], math.atan2(-0.5, -2), tolerance)
    backend.assert_serves(optimizer)


def test_a_checkpoint_from_before_shared_state_began_takes_it_away():
    optimizer = EveryState([Parameter(torch.ones(2, 2))])
    fresh = optimizer.state_dict()
    give_gradients(optimizer)
    optimizer.step()
    optimizer.load_state_dict(fresh)
    assert "travel" not in optimizer.param_groups[0]

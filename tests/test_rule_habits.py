"""A rule written with torch's habits gets torch's meaning, or an error with the right spelling."""

import pytest
import torch
from rules import optimizer_for
from torch.nn import Parameter

import torchgd
from torchgd import ops


def ones(device="cpu"):
    p = Parameter(torch.ones(3, device=device))
    p.grad = torch.ones_like(p)
    return p


def _guarded_by_hasattr(p, g, state, group):
    if not hasattr(state, "z"):
        state.z = p
    state.z = state.z - g
    return state.z


def _guarded_by_none(p, g, state, group):
    if state.z is None:
        state.z = p
    state.z = state.z - g
    return state.z


@pytest.mark.parametrize("rule", [_guarded_by_hasattr, _guarded_by_none])
def test_a_guard_for_the_first_step_is_shown_how_state_starts(rule):
    with pytest.raises(torchgd.RuleError, match=r'state\.buffer\("z", start=p\)'):
        optimizer_for(rule)([ones()])


def _decay(p):
    p *= 0.9


def _changes_p_in_a_helper(p, g, state, group):
    _decay(p)
    return p - g


def _reads_the_entry_again(p, g, state, group):
    z = state.z
    z -= g
    state.z = 0.9 * state.z
    return p + z


def _changes_what_it_has_stored(p, g, state, group):
    z = state.z = 0.9 * state.z
    z -= g
    return p + z


def _never_stores_the_change(p, g, state, group):
    z = state.buffer("z", start=p)
    z -= g
    return z


def _keeps_another_name(p, g, state, group):
    before = p
    p -= g
    return p + (p - before)


@pytest.mark.parametrize(
    "rule",
    [
        _changes_p_in_a_helper,
        _reads_the_entry_again,
        _changes_what_it_has_stored,
        _never_stores_the_change,
        _keeps_another_name,
    ],
)
def test_a_change_in_place_that_would_be_lost_is_shown_its_spelling(rule):
    with pytest.raises(torchgd.RuleError, match=r"\b(\w+) = \1 [-*] "):
        optimizer_for(rule)([ones()])


def test_changes_in_place_that_lose_nothing_keep_their_meaning(backend):
    def rule(p, g, state, group):
        state.a -= g
        b = state.b
        b += 2 * g
        b *= 2
        state.b = b
        lr = group.lr  # in torch a float, which `*=` does not change for others
        lr *= 4
        g += p
        p -= (lr + group.lr) * g
        return p

    p = ones(backend.device)
    optimizer = backend.make(optimizer_for(rule, lr=0.5), [p])
    for expected in [(-4, -1, 4), (3.5, -2, 12)]:
        optimizer.step()
        assert (p[0], optimizer.state[p]["a"][0], optimizer.state[p]["b"][0]) == expected
    assert (p.grad == 1).all()
    backend.assert_serves(optimizer)


def _scale_by_getattr(p, g, state, group):
    return getattr(group, "scale", 1.0) * g


def _scale_by_hasattr(p, g, state, group):
    return (group.scale if hasattr(group, "scale") else 1.0) * g


@pytest.mark.parametrize("rule", [_scale_by_getattr, _scale_by_hasattr])
def test_an_option_that_only_some_groups_have(backend, rule):
    a, b = ones(backend.device), ones(backend.device)
    optimizer = backend.make(optimizer_for(rule), [{"params": [a]}, {"params": [b], "scale": 3.0}])
    optimizer.step()
    assert (a[0], b[0]) == (1, 3)
    optimizer.param_groups[0]["scale"] = 5.0
    del optimizer.param_groups[1]["scale"]
    optimizer.step()
    assert (a[0], b[0]) == (5, 1)
    backend.assert_serves(optimizer)


def test_a_dict_option_edited_in_place(backend):
    def rule(p, g, state, group):
        return group.settings["inner"]["scale"] * g

    p = ones(backend.device)
    optimizer = backend.make(optimizer_for(rule, settings={"inner": {"scale": 2.0}}), [p])
    optimizer.step()
    assert p[0] == 2
    optimizer.param_groups[0]["settings"]["inner"]["scale"] = 3.0
    optimizer.step()
    assert p[0] == 3
    backend.assert_serves(optimizer)


@pytest.mark.parametrize(("dtype", "k"), [(torch.float32, 41), (torch.float64, 49)])
def test_exact_multiples_divide_exactly(backend, dtype, k):
    def rule(p, g, state, group):
        state.remainder, state.by_a_literal = g % group.k, ops.floor(g / k)
        return ops.floor(g / group.k)

    [p] = backend.params(1000, dtype=dtype)
    multiples = torch.arange(1, 1001, dtype=dtype, device=backend.device)
    p.grad = k * multiples
    optimizer = backend.make(optimizer_for(rule, k=k), [p])
    optimizer.step()
    assert torch.equal(p, multiples)
    assert torch.equal(optimizer.state[p]["by_a_literal"], multiples)
    assert not optimizer.state[p]["remainder"].any()
    backend.assert_serves(optimizer)


def test_a_read_that_only_a_flag_uses_is_no_test_for_state():
    def rule(p, g, state, group):
        previous = state.m
        state.m = 0.5 * state.m + g
        return p - (previous if group.delayed else state.m)

    p = torch.zeros(1)
    p.grad = torch.ones(1)
    optimizer_for(rule, delayed=False)([p]).step()
    assert p == -1

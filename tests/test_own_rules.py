"""Rules written by users."""

import math

import pytest
import torch
from support import assert_near, give_gradients
from torch.nn import Parameter

import torchgd
from torchgd import ops


def optimizer_for(rule, **defaults):
    def init(self, params, **options):
        torchgd.FusedOptimizer.__init__(self, params, defaults, **options)

    return type("Mine", (torchgd.FusedOptimizer,), {"rule": staticmethod(rule), "__init__": init})


def on_tensors(function):
    return lambda *args: function(*(torch.as_tensor(arg, dtype=torch.float64) for arg in args))


class TorchOps:
    sqrt, exp, log, sign = map(on_tensors, (torch.sqrt, torch.exp, torch.log, torch.sign))
    maximum, minimum = map(on_tensors, (torch.maximum, torch.minimum))
    clamp, lerp = map(on_tensors, (torch.clamp, torch.lerp))
    where = torch.where


# Each is run with x an element and k an option, and again with both an option.
EXPRESSIONS = {
    "arithmetic": lambda f, x, k: (1 - x) / k + 2 / x - -x * 0.1 + k / x,
    "roots": lambda f, x, k: f.sqrt(x) + abs(x) ** 0.5,
    "whole powers": lambda f, x, k: x**2 + x**3 + x**-1 + x**7 + x**0,
    "powers": lambda f, x, k: x**k + k**x + 2**x,
    "exp and log": lambda f, x, k: f.exp(x) + f.log(abs(x)) + f.log(k),
    "extremes": lambda f, x, k: f.maximum(x, k) + 3 * f.minimum(0.5, x) + f.clamp(x, -k, 1),
    "sign": lambda f, x, k: f.sign(x) + f.sign(k),
    "lerp": lambda f, x, k: f.lerp(x, 1, k) + f.lerp(k, x, 0.2) + f.lerp(1, 2, x),
    "logic": lambda f, x, k: f.where(((x > 0) & (k <= 1)) | ~(x != -2), x, k),
    "masks": lambda f, x, k: (x >= k) * x + (x < 0) * 2.0 + (k == 0.75) * x,
    "infinity": lambda f, x, k: f.minimum(x, math.inf) + f.where(x > -math.inf, 1, x),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("expression", EXPRESSIONS.values(), ids=EXPRESSIONS)
def test_the_vocabulary_means_what_it_does_in_torch(backend, expression, dtype):
    def rule(p, g, state, group):
        state.once = expression(ops, group.x, group.k)
        return expression(ops, g, group.k)

    [p] = backend.params(6, dtype=dtype)
    x = torch.tensor([-2, -0.3, 0.75, 1, 2.5, math.nan], dtype=dtype)
    p.grad = x.to(backend.device)
    optimizer = backend.make(optimizer_for(rule, k=0.75, x=1.3), [p])
    optimizer.step()
    k, option = torch.tensor([0.75, 1.3], dtype=torch.float64)
    assert_near(p, expression(TorchOps, x.double(), k).to(dtype))
    assert_near(optimizer.state[p]["once"], expression(TorchOps, option, k).to(dtype).expand(6))
    backend.assert_serves(optimizer)


def test_state_can_trade_places_and_start_anywhere(backend):
    def rule(p, g, state, group):
        state.buffer("a", start=group.first)
        state.scalar("total", start=10)
        state.a, state.b = state.b, state.a
        state.total = state.total + state.step
        return p + state.total

    [p] = backend.params(3)
    expected = p.detach() + 11 + 13 + 16
    optimizer = backend.make(optimizer_for(rule, first=2.0), [p])
    for _ in range(3):
        give_gradients(optimizer)
        optimizer.step()
    state = {key: value.flatten()[0].item() for key, value in optimizer.state[p].items()}
    assert state == {"a": 0, "b": 2, "total": 16, "step": 3}
    assert_near(p, expected)


def test_a_rule_without_a_source_file_gets_every_feature(backend):
    namespace = {"ops": ops}
    exec("def rule(p, g, state, group): return p - (g if group.mode == 'plain' else 0)", namespace)
    [p] = backend.params(4, dtype=torch.bfloat16)
    expected = p.detach().float() - 1e-3
    mine = optimizer_for(namespace["rule"], mode="plain")
    optimizer = backend.make(mine, [p], max_grad_norm=2e-3, master_weights=True)
    p.grad = torch.ones_like(p)
    optimizer.step()
    assert_near(optimizer.master_weight(p), expected)
    backend.assert_serves(optimizer)


def _with_math(p, g, state, group):
    return p - math.sqrt(g)


def _with_torch(p, g, state, group):
    return p - torch.tanh(g)


def _with_a_method(p, g, state, group):
    return p - g.mean()


def _with_an_if(p, g, state, group):
    return p - g if g > 0 else p


def _with_max(p, g, state, group):
    return p - g / max(state.step, 10)


def _with_an_unknown_option(p, g, state, group):
    return p - group.rate * g


def _with_a_tensor(p, g, state, group):
    return p - g * torch.ones(3)


def _with_the_step_assigned(p, g, state, group):
    state.step += 1


@pytest.mark.parametrize(
    "rule", [rule for name, rule in dict(globals()).items() if name.startswith("_with_")]
)
def test_a_rule_outside_the_vocabulary_gets_its_line_named(rule):
    with pytest.raises(torchgd.RuleError) as error:
        optimizer_for(rule)([Parameter(torch.ones(1))])
    assert f"test_own_rules.py, line {rule.__code__.co_firstlineno + 1}:" in str(error.value)
    assert len(str(error.value).splitlines()) == 4


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda p, g, state, group: None, "must return the new parameter"),
        (lambda p, g, state, group: p - state.typo, "reads state.typo but never assigns it"),
    ],
)
def test_a_rule_that_forgets_something_is_told_what(rule, message):
    with pytest.raises(torchgd.RuleError, match=message):
        optimizer_for(rule)([Parameter(torch.ones(1))])


def test_is_new_for_a_rule_with_only_scalars(backend):
    def rule(p, g, state, group):
        state.scalar("age")
        state.age = ops.where(state.is_new, 7, state.age + 1)
        return p

    [p] = backend.params(2)
    optimizer = backend.make(optimizer_for(rule), [p])
    for expected in (7, 8):
        give_gradients(optimizer)
        optimizer.step()
        assert optimizer.state[p]["age"] == expected


def test_tuples_of_different_lengths(backend):
    params = backend.params(1, 1)
    groups = [{"params": [p], "terms": (1.0,) * n} for p, n in zip(params, (2, 3), strict=True)]
    optimizer = backend.make(
        optimizer_for(lambda p, g, s, group: sum(group.terms) * g, terms=None), groups
    )
    for p in params:
        p.grad = torch.ones_like(p)
    optimizer.step()
    assert [p.item() for p in params] == [2, 3]


class Lookahead(torchgd.FusedOptimizer):
    flushes_state = True

    def __init__(self, params, **options):
        super().__init__(params, {"lr": 0.5, "k": 3, "eps": (1e-30, 1e-3)}, **options)

    @staticmethod
    def rule(p, g, state, group):
        slow, fast = ops.where(state.is_new, p, state.slow), p - group.lr * g
        syncs = state.step % group.k == 0
        state.slow = ops.where(syncs, ops.lerp(slow, fast, group.get("alpha", 0.5)), slow)
        return ops.where(syncs, state.slow, fast)


def test_state_can_start_at_the_parameter_and_act_every_few_steps(backend):
    p = torch.full((3,), 5.0, device=backend.device, requires_grad=True)
    p.grad, optimizer, seen = torch.ones_like(p), backend.make(Lookahead, [p]), []
    for _ in range(6):
        optimizer.step()
        seen.append(p[0].item())
    assert seen == [4.5, 4, 4.25, 3.75, 3.25, 3.5]
    backend.assert_serves(optimizer)


def test_floor_and_remainder_follow_python(backend):
    class Wrap(torchgd.SGD):
        @staticmethod
        def rule(p, g, state, group):
            return 10 * ops.floor(p) + p % 3

    values = [-4.5, -3.0, 0.25, 7.5]
    p = torch.tensor(values, device=backend.device, requires_grad=True)
    p.grad = torch.zeros_like(p)
    optimizer = backend.make(Wrap, [p])
    optimizer.step()
    backend.assert_serves(optimizer)
    assert p.tolist() == [10 * (x // 1) + x % 3 for x in values]
    assert not Wrap.flushes_state and not Wrap.takes_sparse  # SGD's promises are about its own rule
    assert torchgd.AdamW.flushes_state


def test_a_static_rule_that_takes_self_is_told_its_signature():
    class Mistaken(Lookahead):
        @staticmethod
        def rule(self, p, g, state, group):
            return p

    with pytest.raises(TypeError, match=r"@staticmethod rule\(p, g, state, group\)"):
        Mistaken([torch.ones(1)])

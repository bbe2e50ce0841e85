"""Combined, beside its members' twins stepped one after another."""

import gc
import io
import pickle
import weakref
from copy import deepcopy
from functools import partial

import pytest
import torch
from support import (
    Backend,
    assert_identical,
    assert_near,
    give_gradients,
    params_of,
    snapshot,
)
from torch.nn import Parameter
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, StepLR

import torchgd
from torchgd import SGD, AdamW, Combined, FusedOptimizer
from torchgd.ops import total

NUMBA = Backend("numba", "cpu")
ARGUMENTS = {"SGD": {"lr": 0.1, "momentum": 0.9}, "AdamW": {"lr": 0.1}}


def members(backend=NUMBA, **options):
    torch.manual_seed(0)
    return [
        backend.make(name, backend.params((3, 4), 5), **arguments, **options)
        for name, arguments in ARGUMENTS.items()
    ]


def combined(backend=NUMBA, **options):
    return Combined(*members(backend), **options)


def train(optimizer, steps=2, seed=1):
    torch.manual_seed(seed)
    for _ in range(steps):
        give_gradients(optimizer)
        optimizer.step()
    return optimizer


def saved_and_read(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def copy_weights(target, source):
    for p, q in zip(params_of(target), params_of(source), strict=True):
        p.detach().copy_(q)


class Twins:
    """torch's optimizers on copies of a Combined's parameters, clipped together."""

    def __init__(self, ours, limit=None):
        self.ours, self.limit, self.optimizers = ours, limit, []
        for member, (name, arguments) in zip(ours.members, ARGUMENTS.items(), strict=True):
            copies = [Parameter(p.detach().clone()) for p in params_of(member)]
            self.optimizers.append(getattr(torch.optim, name)(copies, foreach=False, **arguments))

    def pairs(self):
        for member, twin in zip(self.ours.members, self.optimizers, strict=True):
            for p, copy in zip(params_of(member), params_of(twin), strict=True):
                yield p, copy, twin

    def follow(self, scale=1):
        for p, copy, _ in self.pairs():
            copy.grad = None if p.grad is None else p.grad / scale
        if self.limit:
            self.norm = clip_grad_norm_([copy for _, copy, _ in self.pairs()], self.limit)
        for optimizer in self.optimizers:
            optimizer.step()

    def step(self):
        give_gradients(self.ours)
        self.follow()
        self.ours.step()

    def assert_agree(self):
        for p, copy, twin in self.pairs():
            assert_near(p, copy)
            assert self.ours.state[p].keys() == twin.state[copy].keys()
            for key, value in twin.state[copy].items():
                assert_near(self.ours.state[p][key], value, key)


class Summing(FusedOptimizer):
    def __init__(self, params, lr, **options):
        super().__init__(params, {"lr": lr}, **options)

    @staticmethod
    def rule(p, g, state, group):
        state.distance = state.shared("distance") + group.lr * total(abs(g))
        return p - g / state.distance


class Counting(Summing):
    @staticmethod
    def rule(p, g, state, group):
        state.elapsed = state.shared("elapsed") + group.lr
        return p - state.elapsed * g


class TestStep:
    def test_members_are_clipped_by_one_norm(self, backend):
        ours = combined(backend, max_grad_norm=1.0, skip_nonfinite=True)
        twins = Twins(ours, 1.0)
        for _ in range(3):
            twins.step()
        twins.assert_agree()
        assert_near(ours.grad_norm.float(), twins.norm)
        assert all(member.grad_norm == ours.grad_norm for member in ours.members)
        assert not ours.step_skipped
        backend.assert_serves(ours)

    def test_a_nan_in_one_member_stops_all(self, backend):
        ours = combined(backend, max_grad_norm=1.0, skip_nonfinite=True)
        for spoilt in params_of(ours)[0], params_of(ours)[-1]:  # without state, then with it
            before = snapshot(ours)
            give_gradients(ours)
            spoilt.grad[0] = torch.nan
            ours.step()
            assert ours.step_skipped
            assert_identical(snapshot(ours), before)
            train(ours, 1)

    def test_one_members_skip_nonfinite_is_everyones(self):
        ours = Combined(members()[0], members(skip_nonfinite=True)[1])
        give_gradients(ours)
        params_of(ours)[0].grad[0] = torch.inf
        before = snapshot(ours)
        ours.step()
        assert_identical(snapshot(ours), before)

    def test_a_fault_in_the_last_member_leaves_the_first_unwritten(self):
        ours = train(combined())
        ours.state[params_of(ours)[-1]]["exp_avg"] = torch.zeros(2)
        before = snapshot(ours)
        with pytest.raises((ValueError, RuntimeError), match="exp_avg"):
            ours.step()
        assert_identical(snapshot(ours), before)

    def test_a_member_may_have_no_gradient(self):
        twins = Twins(ours := combined(max_grad_norm=1.0), 1.0)
        for idle in *ours.members, ours:
            give_gradients(ours)
            idle.zero_grad()
            twins.follow()
            ours.step()
        twins.assert_agree()

    def test_the_closure_runs_once_with_gradients_on(self):
        ours, calls = combined(), []
        with torch.no_grad():
            assert ours.step(lambda: calls.append(torch.is_grad_enabled()) or 7) == 7
        assert calls == [True]

    @pytest.mark.parametrize("fused", [None, True])
    def test_grad_scaler(self, fused):
        twins = Twins(ours := combined(max_grad_norm=1.0, fused=fused), 1.0)
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
        for overflows in True, False, True, False:
            ours.zero_grad()
            scaler.scale(sum((p * p).sum() for p in params_of(ours))).backward()
            if overflows:
                params_of(ours)[-1].grad[0] = torch.inf
            else:
                twins.follow(scaler.get_scale())
            scaler.step(ours)
            scaler.update()
            assert ours.step_skipped == bool(overflows and fused)
        twins.assert_agree()
        assert scaler.get_scale() == 2

    def test_shared_state_is_each_members_own(self, backend):
        def make():
            torch.manual_seed(0)
            classes = ("SGD", 0.1), (Summing, 0.5), (Counting, 0.25)
            return [backend.make(cls, backend.params(3), lr=lr) for cls, lr in classes]

        ours, apart = Combined(*make()), make()
        for idle in None, 2, None:
            for position, (member, alone) in enumerate(zip(ours.members, apart, strict=True)):
                [p], [q] = params_of(member), params_of(alone)
                p.grad = q.grad = None if position == idle else torch.randn_like(p)
                alone.step()
            ours.step()
        for position, (member, alone) in enumerate(zip(ours.members, apart, strict=True)):
            del (saved := snapshot(member))[1]["param_groups"][0]["member"]
            assert_identical(saved, snapshot(alone))
            assert ours.param_groups[position] is member.param_groups[0]
        assert ours.param_groups[2]["elapsed"] == 0.5

    def test_derivatives_pass_through_the_common_norm(self):
        def step(x):
            u, v = x.clone(), x.clone()
            u.grad, v.grad = 2 * x, x * x
            both = (SGD([p], lr=0.1, differentiable=True) for p in (u, v))
            Combined(*both, max_grad_norm=0.1).step()
            return u, v

        assert torch.autograd.gradcheck(step, torch.randn(2).double().requires_grad_())

    def test_it_is_freed_without_the_collector(self):
        ours = train(combined())
        gc.collect()
        gc.disable()
        try:
            references = [weakref.ref(ours), *map(weakref.ref, ours.members)]
            del ours
            assert not any(reference() for reference in references)
        finally:
            gc.enable()


class OwnStep(SGD):
    def step(self, closure=None):
        return super().step(closure)


class TestConstruction:
    @pytest.mark.parametrize(
        ("second", "error", "match"),
        [
            (lambda old, new: AdamW([*new, old[1]]), ValueError, "1 of member 1 .* also in member"),
            (lambda old, new: AdamW(new, max_grad_norm=1), ValueError, "max_grad_norm of its own"),
            (lambda old, new: AdamW([{"params": new, "max_grad_norm": 1}]), ValueError, "its own"),
            (lambda old, new: AdamW([{"params": new, "member": "a"}]), ValueError, "'member'"),
            (lambda old, new: AdamW(new, differentiable=True), ValueError, "differentiable"),
            (lambda old, new: torch.optim.AdamW(new), TypeError, "not torch.optim"),
            (lambda old, new: [AdamW(new)], TypeError, "each as an argument, not list"),
            (lambda old, new: OwnStep(new), TypeError, "step.. of its own"),
            (lambda old, new: Combined(AdamW(new)).members[0], ValueError, "already a member"),
            (lambda old, new: Summing(new, 1), ValueError, "shared state 'distance'"),
        ],
    )
    def test_a_refusal_leaves_the_members_as_they_were(self, second, error, match):
        first = Summing(NUMBA.params(2, 3), 1)
        before = snapshot(first), dict(first.defaults)
        with pytest.raises(error, match=match):
            Combined(first, second(params_of(first), NUMBA.params(2)), max_grad_norm=1.0)
        assert_identical(snapshot(first), before[0])
        assert first.defaults == before[1]
        first.step()

    @pytest.mark.parametrize(
        ("options", "error", "match"),
        [
            ({"lr": 0.1}, TypeError, "'lr'.*go to its member"),
            ({"max_grad_norm": -1}, ValueError, "positive"),
            ({"skip_nonfinite": "false"}, TypeError, "string"),
            ({"norm_group": 2}, ValueError, "process group"),
        ],
    )
    def test_bad_options(self, options, error, match):
        with pytest.raises(error, match=match):
            combined(**options)

    def test_no_member_or_one_twice(self):
        with pytest.raises(ValueError, match="at least one"):
            Combined()
        with pytest.raises(ValueError, match="only one"):
            Combined(*[members()[0]] * 2)

    def test_options_hold_where_a_member_or_group_is_silent(self):
        a, b, c = NUMBA.params(2, 2, 2)
        first = SGD([{"params": [a]}, {"params": [b], "master_weights": False}], fused=False)
        second = AdamW([c], state_dtype=torch.float32)
        options = {"master_weights": True, "state_dtype": torch.bfloat16, "fused": True}
        groups = Combined(first, second, **options).param_groups
        assert [tuple(map(group.get, options)) for group in groups] == [
            (True, torch.bfloat16, False),
            (False, torch.bfloat16, False),
            (True, torch.float32, True),
        ]

    def test_members_bring_their_state(self):
        used = [train(member) for member in members()]
        before = list(map(deepcopy, (member.state_dict()["state"] for member in used)))
        ours = Combined(*used)
        assert len(ours.state) == 4
        torch.testing.assert_close([m.state_dict()["state"] for m in used], before, rtol=0, atol=0)

    def test_explain_names_the_members(self):
        a, b, c = NUMBA.params(2, 2, 2)
        ours = Combined(SGD([("a.0", a), ("a.1", b)]), AdamW([("c", c)]))
        assert [row.member for row in torchgd.explain(ours)] == ["SGD", "SGD", "AdamW"]
        assert [
            line.split("  numba")[0] for line in str(torchgd.explain(ours)).split("\n")[1:]
        ] == [
            "a.0 and 1 more  SGD   ",
            "c               AdamW ",
        ]


class TestGroups:
    def test_an_added_group_comes_last_and_follows_its_member(self):
        twins = Twins(ours := combined(max_grad_norm=1.0), 1.0)
        twins.step()
        [late] = NUMBA.params(4)
        ours.add_param_group({"params": [late], "member": 0, "lr": 0.3})
        twins.optimizers[0].add_param_group({"params": [Parameter(late.data.clone())], "lr": 0.3})
        twins.step()
        twins.assert_agree()
        assert [group["member"] for group in ours.param_groups] == [0, 1, 0]

        resumed = combined(max_grad_norm=1.0)
        resumed.add_param_group({"params": [Parameter(late.data.clone())], "member": 0})
        resumed.load_state_dict(ours.state_dict())
        copy_weights(resumed, ours)
        assert_identical(snapshot(train(resumed)), snapshot(train(ours)))

    def test_a_bad_group_is_refused(self):
        ours, new = combined(), NUMBA.params(2)
        before = snapshot(ours)
        for group, match in [
            ({"params": new}, "'member' .0 for SGD, 1 for AdamW"),
            ({"params": new, "member": 2}, "it has 2"),
            ({"params": new, "member": 0, "max_grad_norm": 2}, "of its own"),
            ({"params": params_of(ours)[:1], "member": 1}, "only one"),
            ({"params": params_of(ours)[:1], "member": 0}, "more than one"),
        ]:
            with pytest.raises(ValueError, match=match):
                ours.add_param_group(group)
        assert_identical(snapshot(ours), before)

    def test_groups_and_state_may_be_replaced(self):
        ours, expected = train(combined()), combined()
        copy_weights(expected, ours)
        ours.param_groups = list(map(dict, ours.param_groups))
        ours.state = type(ours.state)(dict)
        assert_identical(snapshot(train(ours)), snapshot(train(expected)))

    @pytest.mark.parametrize(
        "schedule",
        [
            partial(StepLR, step_size=1, gamma=0.5),
            partial(OneCycleLR, max_lr=0.1, total_steps=8),
            partial(CyclicLR, base_lr=0.01, max_lr=0.1, step_size_up=3),
        ],
        ids=lambda schedule: schedule.func.__name__,
    )
    def test_a_scheduler_drives_each_members_rate_and_momentum(self, schedule):
        twins = Twins(ours := combined())
        schedulers = list(map(schedule, [ours, *twins.optimizers]))
        for _ in range(5):
            twins.step()
            for scheduler in schedulers:
                scheduler.step()
            ours.load_state_dict(saved_and_read(ours.state_dict()))
        twins.assert_agree()

    def test_warming_up_momentum_by_hand_leaves_betas_alone(self):
        ours = combined()
        for group in ours.param_groups:
            group["momentum"] = 0.5
        assert train(ours).param_groups[1]["betas"] == (0.9, 0.999)


class TestCheckpoints:
    @pytest.mark.parametrize("capturable", [False, True])
    def test_a_resumed_run_is_identical(self, capturable):
        ours = train(combined(max_grad_norm=1.0, capturable=capturable))
        resumed = train(combined(capturable=capturable), seed=5)
        ours.state["note"] = {"epoch": 3}
        resumed.load_state_dict(saved_and_read(ours.state_dict()))
        copy_weights(resumed, ours)
        assert_identical(snapshot(train(resumed)), snapshot(train(ours)))
        assert resumed.members[1].param_groups[0] is resumed.param_groups[1]

    def test_the_layout_is_torchs(self):
        ours = train(combined())
        assert_identical(([], ours.state_dict()), ([], torch.optim.Optimizer.state_dict(ours)))

    @pytest.mark.parametrize("capturable", [False, True])
    def test_a_wrong_checkpoint_changes_nothing(self, capturable):
        ours = train(combined(capturable=capturable))
        before, spoilt = snapshot(ours), train(combined(), seed=5).state_dict()
        spoilt["state"][3]["exp_avg"] = torch.zeros(2)
        for wrong, match in [
            (spoilt, "exp_avg"),
            (members()[0].state_dict(), "not a checkpoint of Combined"),
            (Combined(members()[0]).state_dict(), r"members \[0\], not \[0, 1\]"),
            (Combined(*reversed(members())).state_dict(), "not a checkpoint of SGD"),
            ({"state": {}}, "has the keys"),
        ]:
            with pytest.raises((ValueError, RuntimeError), match=match):
                ours.load_state_dict(wrong)
            assert_identical(snapshot(ours), before)

    @pytest.mark.parametrize("copy", [deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
    def test_a_copy_goes_its_own_way(self, copy):
        ours = train(combined(max_grad_norm=1.0, fused=True))
        twin, before = copy(ours), snapshot(ours)
        train(twin)
        assert_identical(snapshot(ours), before)
        assert_identical(snapshot(twin), snapshot(train(ours)))
        assert twin.members[0].param_groups[0] is twin.param_groups[0]
        assert twin._step_supports_amp_scaling
        assert len(train(copy(ours.members[1])).state) == 2

    def test_hooks_run_once(self):
        ours, calls = combined(), []
        for event in "step", "state_dict", "load_state_dict":
            for name in f"{event}_pre", f"{event}_post":
                getattr(ours, f"register_{name}_hook")(lambda *_, name=name: calls.append(name))
        ours.members[1].register_state_dict_post_hook(lambda _, saved: saved | {"note": 3})
        ours.members[1].register_load_state_dict_pre_hook(lambda _, s: calls.append(s["note"]))
        ours.load_state_dict(train(ours, 1).state_dict())
        assert calls == [
            *("step_pre", "step_post", "state_dict_pre", "state_dict_post"),
            *("load_state_dict_pre", 3, "load_state_dict_post"),
        ]


class TestMembers:
    def test_a_member_refuses_to_act_alone(self):
        ours = train(combined())
        member, before = ours.members[1], snapshot(ours)
        for action in (
            member.step,
            partial(member.load_state_dict, member.state_dict()),
            partial(member.add_param_group, {"params": NUMBA.params(2)}),
        ):
            with pytest.raises(RuntimeError, match=r"AdamW is a member .* on the Combined"):
                action()
        assert_identical(snapshot(ours), before)

    def test_a_members_checkpoint_loads_in_torch(self):
        twins = Twins(ours := train(combined(max_grad_norm=1.0)))
        for member, twin in zip(ours.members, twins.optimizers, strict=True):
            saved = member.torch_state_dict()
            assert saved["param_groups"][0].keys() == twin.param_groups[0].keys()
            twin.load_state_dict(saved)
        twins.assert_agree()

    def test_base_point_is_forwarded_with_its_guards(self):
        [p] = NUMBA.params(3)
        ours = train(Combined(members()[1], nag := torchgd.NAG([p], lr=0.1)))
        before = snapshot(ours)
        with nag.base_point():
            base = p.detach().clone()
        with ours.base_point():
            assert torch.equal(p, base)
            assert torch.equal(ours.master_weight(p), base)
            for action in ours.step, ours.state_dict, partial(ours.load_state_dict, before[1]):
                with pytest.raises(RuntimeError, match="inside base_point"):
                    action()
        assert_identical(snapshot(ours), before)

    def test_train_and_eval_are_forwarded_and_a_checkpoint_keeps_the_mode(self):
        def make():
            return Combined(members()[0], torchgd.AdamWScheduleFree(NUMBA.params(3), lr=0.1))

        ours, resumed = train(make(), 3), make()
        before = snapshot(ours)
        ours.eval()
        assert not torch.equal(params_of(ours)[-1], before[0][-1])
        with pytest.raises(RuntimeError, match="eval mode"):
            ours.step()
        resumed.load_state_dict(saved_and_read(ours.state_dict()))
        copy_weights(resumed, ours)
        for optimizer in ours, resumed:
            optimizer.train()
            assert_identical(snapshot(optimizer), before)

    def test_prodigy_estimates_from_its_own_parameters(self):
        [p] = NUMBA.params(5)
        alone = torchgd.Prodigy([q := deepcopy(p)])
        ours = Combined(members()[0], torchgd.Prodigy([p]))
        for _ in range(5):
            give_gradients(ours)
            p.grad, q.grad = p.detach().clone(), q.detach().clone()
            ours.step()
            alone.step()
        assert ours.param_groups[1]["d"] == alone.param_groups[0]["d"] > 1e-6
        assert "d" not in ours.param_groups[0]

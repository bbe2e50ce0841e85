"""state_dtype=torch.int8."""

import io
from copy import deepcopy
from math import inf, nan

import pytest
import torch
from support import EVERY_CLASS, assert_identical, give_gradients, label, snapshot
from torch.nn import Parameter

import torchgd
from torchgd import ops
from torchgd.backends.eager import pieces
from torchgd.runtime.coded import decoded
from torchgd.testing import use_backend

INT8 = {"state_dtype": torch.int8}


class Rule(torchgd.FusedOptimizer):
    def __init__(self, params, lr=0.1, **options):
        super().__init__(params, {"lr": lr}, **options)


class Keep(Rule):
    @staticmethod
    def rule(p, g, state, group):
        state.kept = g
        return p * 1


class Lookahead(Rule):
    @staticmethod
    def rule(p, g, state, group):
        state.m = 0.9 * state.m + (g + 0.01 * p) / ops.norm(p)
        fast = p - group.lr * state.m
        state.echo = state.buffer("slow", start=p) * 1
        state.slow = ops.where(state.step % 5 == 0, ops.lerp(state.slow, fast, 0.5), state.slow)
        state.average = 0.9 * state.average + 0.1 * p
        state.ahead = -group.lr * g + 0.99 * p
        return fast


class ByAxes(Rule):
    @staticmethod
    def rule(p, g, state, group):
        m = state.m = 0.5 * state.buffer("m", start=0.25) + g
        return p - group.lr * m / (ops.amax(abs(m), dim=-1) + ops.amax(abs(m), dim=-2))


def train(optimizer, steps, seed=0):
    torch.manual_seed(seed)
    for _ in range(steps):
        for p in (p for group in optimizer.param_groups for p in group["params"]):
            p.grad = torch.empty_like(p).copy_(torch.randn(p.shape))
        optimizer.step()
    return optimizer


def kept(backend, values):
    [p] = backend.params(len(values))
    p.grad, optimizer = values.to(p.device), backend.make(Keep, [p], **INT8)
    optimizer.step()
    backend.assert_serves(optimizer)
    return decoded(optimizer.state[p], "kept").cpu()


def adam_moves(gradients, **options):
    p = Parameter(torch.zeros(8192))
    optimizer = torchgd.Adam([p], lr=1, **options)
    for p.grad in gradients:
        p.detach().zero_()
        optimizer.step()
        yield p.detach().abs()


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def test_every_code_keeps_its_value_and_special_values_keep_to_themselves(backend):
    levels = ((torch.arange(253, dtype=torch.int32) + 900) << 20).view(torch.float32)
    values = torch.zeros(4100)
    values[:256] = torch.cat([levels, torch.tensor([0, inf, nan])])
    values[256:510] = torch.cat([levels[:125], -levels[:125], torch.tensor([0, inf, -inf, -nan])])
    values[-4:] = torch.tensor([2.0**-126, 0, -(2.0**-120), nan])
    torch.testing.assert_close(kept(backend, values), values, rtol=0, atol=0, equal_nan=True)


def test_the_ends_of_a_blocks_range(backend):
    values = torch.zeros(4096)
    values[[0, 1, 256, 257, 512, 768]] = torch.tensor(
        [1, 1e-20, -1, 1e-20, 1.875 * 2.0**127, 1e-40]
    )
    expected = [1, 1.5 * 2.0**-32, -1, 0, 1.875 * 2.0**127, 0]
    assert kept(backend, values)[[0, 1, 256, 257, 512, 768]].tolist() == expected


def test_rounding_keeps_the_mean(backend):
    values = kept(backend, torch.full((8192,), 1.03))
    assert set(values.tolist()) == {1, 1.125}
    assert abs(values.mean() - 1.03) < 0.002


@pytest.mark.parametrize("signs", [torch.clone, torch.abs])
def test_no_move_is_large_beside_a_large_neighbour(signs):
    sizes = (4 * torch.randn(8192)).exp()
    gradients = [sizes * signs(torch.randn(8192)) for _ in range(300)]
    ours, wide = (max(m.max() for m in adam_moves(gradients, **o)) for o in (INT8, {}))
    assert ours <= 3 * wide


def test_moves_recover_after_gradients_fade():
    def gradients():
        generator, fade = torch.Generator().manual_seed(0), torch.tensor([1, 0.1]).repeat(4096)
        for step in range(5000):
            yield torch.randn(8192, generator=generator) * (fade if step >= 500 else 1)

    (*_, ours), (*_, wide) = (
        (move[1::2].mean() for move in adam_moves(gradients(), **options)) for options in (INT8, {})
    )
    assert abs(ours / wide - 1) < 0.15


def test_a_zero_gradient_moves_nothing_and_a_nan_stays_in_its_element(backend):
    [p] = backend.params(4096)
    start, optimizer = p.detach().clone(), backend.make("Adam", [p], **INT8)
    for _ in range(3):
        give_gradients(optimizer)
        p.grad[::2], p.grad[1], p.grad[301] = 0, nan, inf
        optimizer.step()
    assert torch.equal(p[::2], start[::2])
    assert (~p.isfinite()).nonzero().flatten().tolist() == [1, 301]


@pytest.mark.parametrize("row", [*EVERY_CLASS, ("Muon", {})], ids=label)
def test_every_class_follows_its_float32_run_in_a_byte_an_element(row):
    name, options = row
    start = torch.randn(4200) if name == "Adafactor" else torch.randn(60, 70)
    p, q = Parameter(start.clone()), Parameter(start.clone())
    optimizer = train(getattr(torchgd, name)([p], **options, **INT8, fused=False), 8)
    train(getattr(torchgd, name)([q], **options, fused=False), 8)
    assert relative_error(p - start, q - start) < 0.15
    state = optimizer.state[p]
    wide = {key for key, t in state.items() if t.shape == p.shape and t.dtype != torch.int8}
    expected = {"ASGD": {"ax"}, "AdamWScheduleFree": {"z"}, "Prodigy": {"p0"}}
    assert wide == (expected | {"RMSprop": {"square_avg", "grad_avg"}}).get(name, set())
    for key in (key for key in state if state[key].dtype == torch.int8):
        assert state[key].nbytes + state[f"{key}_scales"].nbytes <= 1.07 * p.numel()


def test_a_users_state_that_holds_weights_stays_wide():
    p = Parameter(torch.randn(4096))
    state = train(Lookahead([p], fused=False, **INT8), 1).state[p]
    assert state["m"].dtype == torch.int8
    assert {state[key].dtype for key in ("slow", "echo", "average", "ahead")} == {torch.float32}


def several(dtype=torch.float32, device="cpu"):
    torch.manual_seed(1)
    tensors = [torch.randn(4097), torch.randn(70, 67).T, torch.randn(5), torch.randn(4400)]
    tensors = [tensor.to(device, dtype) for tensor in tensors]
    return [Parameter(tensor) for tensor in (*tensors[:-1], tensors[-1][1:])]


@pytest.mark.parametrize(
    ("cls", "dtype", "options"),
    [("Adamax", torch.bfloat16, {"skip_nonfinite": True}), (ByAxes, torch.float32, {})],
)
def test_the_kernels_give_the_same_bits(backend, cls, dtype, options):
    if backend.name != "triton":
        pytest.skip("compares Triton with Numba")

    def run(device):
        params = [p for p in several(dtype, device) if cls != ByAxes or p.ndim == 2]
        optimizer = train(backend.make(cls, params, **options, **INT8), 3)
        return [[t.cpu() for t in (p, *optimizer.state[p].values())] for p in params]

    with use_backend("numba"):
        expected = run("cpu")
    torch.testing.assert_close(run(backend.device), expected, rtol=0, atol=0)


@pytest.mark.parametrize("packed", [False, True])
def test_eager_pieces_give_the_kernels_bits(packed, monkeypatch):
    monkeypatch.setattr(pieces, "CPU_PORTION", 3000)
    monkeypatch.setattr(pieces, "launches_are_dear", lambda _: packed)
    ours, kernel = (train(Keep(several(), fused=f, **INT8), 2) for f in (False, None))
    torch.testing.assert_close(
        snapshot(ours)[1]["state"], snapshot(kernel)[1]["state"], rtol=0, atol=0
    )


def test_reductions_along_axes_read_8_bit_state(backend):
    start = torch.randn(70, 67, device=backend.device).T
    p, q = Parameter(start.clone()), Parameter(start.clone())
    backend.assert_serves(train(backend.make(ByAxes, [p], **INT8), 3))
    train(ByAxes([q], fused=False), 3)
    assert relative_error(p - start, q - start) < 0.03


def test_a_skipped_step_changes_nothing(backend):
    params = several(torch.bfloat16, backend.device)
    optimizer = train(backend.make("Adamax", params, skip_nonfinite=True, **INT8), 1)
    before, params[0].grad[0] = snapshot(optimizer), nan
    optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_a_resume_is_exact(backend):
    unbroken = train(backend.make("Adam", several(device=backend.device), state_dtype="int8"), 2)
    torch.save(unbroken.state_dict(), file := io.BytesIO())
    resumed = backend.make("Adam", deepcopy(unbroken.param_groups[0]["params"]))
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_identical(snapshot(train(resumed, 2, seed=1)), snapshot(train(unbroken, 2, seed=1)))


def test_checkpoints_come_from_torch_and_go_back():
    theirs, ours = train(torch.optim.Adam(several()), 3), torchgd.Adam(several(), **INT8)
    ours.load_state_dict(theirs.state_dict())
    assert ours.state_dict()["state"][1]["exp_avg"].dtype == torch.int8
    back = torch.optim.Adam(several())
    back.load_state_dict(ours.torch_state_dict())
    actual, expected = back.state_dict()["state"], theirs.state_dict()["state"]
    torch.testing.assert_close(actual, expected, rtol=1 / 16, atol=1e-4)
    assert "state_dtype" not in train(back, 1).param_groups[0]


@pytest.mark.parametrize("through_checkpoint", [False, True])
def test_state_follows_into_another_memory_order(through_checkpoint):
    p = Parameter(torch.randn(16, 32, 3, 3).to(memory_format=torch.channels_last))
    optimizer = train(torchgd.Adam([p], **INT8), 2)
    before = decoded(optimizer.state[p], "exp_avg_sq")
    p.data = p.data.contiguous()
    if through_checkpoint:
        saved = deepcopy(optimizer.state_dict())
        saved["state"][0] = {key: t.contiguous() for key, t in saved["state"][0].items()}
        optimizer.load_state_dict(saved)
    optimizer.param_groups[0]["betas"], p.grad = (0.9, 1 - 1e-12), torch.zeros_like(p)
    optimizer.step()
    assert optimizer.state[p]["block_layout"].tolist() == [0, 1, 2, 3, 1, 1, 1, 1]
    assert torch.equal(decoded(optimizer.state[p], "exp_avg_sq"), before)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("exp_avg_scales", None, "lacks .'exp_avg_scales'"),
        ("exp_avg_scales", torch.zeros(3, dtype=torch.int32), "'exp_avg_scales' .* has shape"),
        ("exp_avg_scales", torch.zeros(17), "scales are torch.int32"),
        ("block_layout", torch.tensor([0, 2]), "number of ranks"),
        ("block_layout", torch.tensor([5, 1]), "is not for shape"),
    ],
)
def test_a_damaged_checkpoint_is_refused(key, value, message):
    optimizer = train(torchgd.Adam(several(), **INT8), 1)
    before, saved = snapshot(optimizer), deepcopy(optimizer.state_dict())
    saved["state"][0][key] = value
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)


def test_the_format_can_change_between_steps():
    start = torch.randn(4096)
    p, q = Parameter(start.clone()), Parameter(start.clone())
    ours, wide = torchgd.Adam([p]), torchgd.Adam([q])
    for seed, dtype in enumerate([torch.float32, torch.int8, torch.float32, torch.int8]):
        ours.param_groups[0]["state_dtype"] = dtype
        assert train(ours, 2, seed).state[p]["exp_avg"].dtype == dtype
        saved = ours.state_dict()["state"][0]
        assert len(saved) == (6 if dtype == torch.int8 else 3)
        train(wide, 2, seed)
    assert relative_error(p - start, q - start) < 0.05


def test_sparse_gradients_keep_wide_state_through_a_checkpoint():
    p = Parameter(torch.randn(64, 64))
    optimizer, p.grad = torchgd.Adagrad([p], fused=False, **INT8), torch.randn(64, 64).to_sparse(1)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert torch.equal(optimizer.state[p]["sum"], p.grad.to_dense() ** 2)


def test_nags_base_point_reads_8_bit_velocity():
    p = Parameter(torch.zeros(4096))
    optimizer = train(torchgd.NAG([p], lr=0.1, fused=False, **INT8), 1)
    with optimizer.base_point():
        assert relative_error(p, -0.1 * p.grad) < 0.06


def test_combined_resumes_exactly():
    def make(params):
        members = torchgd.Muon(params[1:2], **INT8), torchgd.Adam(params[:1], **INT8)
        return torchgd.Combined(*members)

    unbroken = train(make(params := several()), 2)
    resumed = make(deepcopy(params))
    resumed.load_state_dict(unbroken.state_dict())
    assert unbroken.state[params[1]]["momentum_buffer"].dtype == torch.int8
    assert_identical(snapshot(train(resumed, 2, seed=1)), snapshot(train(unbroken, 2, seed=1)))


def test_stepping_in_backward_and_averaging_leave_the_bits_alone():
    def run(**options):
        params = several(torch.bfloat16)[:2]
        optimizer = torchgd.Adam(params, **INT8, **options)
        for step in range(4):
            optimizer.zero_grad()
            sum(p.square().sum() for p in params[: 1 if step == 2 else 2]).backward()
            optimizer.step()
        return params, [optimizer.state[p]["exp_avg"] for p in params], optimizer.state[params[0]]

    *actual, state = run(step_in_backward=True, ema_decay=0.9)
    torch.testing.assert_close(actual, run()[:2], rtol=0, atol=0)
    assert (state["exp_avg"].dtype, state["weight_average"].dtype) == (torch.int8, torch.float32)


def test_a_parameter_that_has_only_its_average_resumes():
    stepped, idle = (torch.randn(64, 64, requires_grad=True) for _ in range(2))
    optimizer = torchgd.AdamW([stepped, idle], ema_decay=0.9, state_dtype="int8")
    stepped.grad = torch.ones_like(stepped)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    idle.grad = stepped.grad
    optimizer.step()
    assert [optimizer.state[p]["step"] for p in (stepped, idle)] == [2, 1]


def test_codes_that_arithmetic_has_made_floats_are_refused():
    p = torch.randn(64, 64, requires_grad=True)
    optimizer, p.grad = torchgd.AdamW([p], state_dtype="int8"), torch.ones_like(p)
    optimizer.step()
    state, before = optimizer.state[p], p.detach().clone()
    state["exp_avg"] = state["exp_avg"] * torch.ones_like(p)
    with pytest.raises(ValueError, match="held 8-bit codes"):
        optimizer.step()
    assert torch.equal(p, before)

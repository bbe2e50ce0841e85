"""16-bit weights and state, and every conversion over all 16-bit patterns."""

import pytest
import torch
from support import EVERY_CLASS, Backend, assert_near, give_gradients, label, set_wide_gradient
from torch import bfloat16, float16, float32, int16, int32
from torch.nn import Parameter

import torchgd

halves = pytest.mark.parametrize("dtype", [bfloat16, float16], ids=str)


class Assign(torchgd.FusedOptimizer):
    """Stores the gradient as the weight and as state, which lays the conversions bare."""

    def __init__(self, params, **options):
        super().__init__(params, {}, **options)

    @staticmethod
    def rule(p, g, state, group):
        state.before, state.assigned = p, g
        return g


def every_pattern(dtype, device):
    return torch.arange(-(2**15), 2**15, device=device).to(int16).view(dtype)


def assign(optimizer, values):
    [p] = optimizer.param_groups[0]["params"]
    set_wide_gradient(p, values)
    optimizer.step()
    return optimizer.state[p]


def assert_same(actual, expected):
    torch.testing.assert_close(actual.detach(), expected, rtol=0, atol=0, equal_nan=True)


def filled(backend, value, dtype, size=2000):
    return Parameter(torch.full((size,), value, dtype=dtype, device=backend.device))


@halves
def test_every_pattern_is_read_and_written_exactly(backend, dtype):
    patterns = every_pattern(dtype, backend.device)
    p = Parameter(patterns.flip(0))
    optimizer = backend.make(Assign, [p], state_dtype=float32)
    assert_same(assign(optimizer, patterns)["before"], patterns.flip(0).float())
    assert_same(p, patterns)
    assert torch.equal(p.signbit()[~p.isnan()], patterns.signbit()[~p.isnan()])
    backend.assert_serves(optimizer)


@halves
def test_rounding_picks_a_neighbour_without_bias(backend, dtype):
    patterns = every_pattern(dtype, backend.device)
    beyond = (patterns.view(int16) + 1).view(dtype)
    usable = patterns.isfinite() & beyond.isfinite()
    near, far = patterns[usable], beyond[usable]
    p = Parameter(torch.zeros_like(near))
    optimizer = backend.make(Assign, [p])
    assign(optimizer, (0.75 * near.double() + 0.25 * far.double()).float())
    assert ((p == near) | (p == far)).all()
    assert (p == far).float().mean().item() == pytest.approx(0.25, abs=0.01)
    subnormal = near.abs() < torch.finfo(dtype).tiny
    assert (p == far)[subnormal].float().mean().item() == pytest.approx(0.25, abs=0.08)
    backend.assert_serves(optimizer)


@halves
@pytest.mark.parametrize("master_weights", [False, True])
def test_nan_stays_nan_whatever_its_payload(backend, dtype, master_weights):
    bits = torch.tensor([0x7FFFFFFF, -1, 0x7F800001, 0x7FFF8000] * 16, dtype=int32)
    p = filled(backend, 0, dtype, 64)
    optimizer = backend.make(Assign, [p], master_weights=master_weights, state_dtype=bfloat16)
    state = assign(optimizer, bits.view(float32).to(backend.device))
    assert p.isnan().all() and state["assigned"].isnan().all()
    assert optimizer.master_weight(p).isnan().all()


@halves
def test_master_weights_hold_float32_exactly(backend, dtype):
    patterns = every_pattern(dtype, backend.device).float()
    spare = 16 if dtype == bfloat16 else 13
    low = torch.randint(2**spare, patterns.shape, dtype=int32, device=backend.device)
    values = (patterns.view(int32) | low * patterns.isfinite()).view(float32)
    p = filled(backend, 0, dtype, len(values))
    optimizer = backend.make(Assign, [p], master_weights=True, state_dtype=float32)
    assign(optimizer, values)
    not_a_tie = low != 2 ** (spare - 1)
    assert_same(p[not_a_tie], values.to(dtype)[not_a_tie])
    kept, read = optimizer.master_weight(p), assign(optimizer, values)["before"]
    assert_same(kept, read)
    # fp16's subnormals keep 15 more bits, not all; beyond its largest number it is inf.
    in_range = p.isfinite()
    atol = 0 if dtype == bfloat16 else 2.0**-39
    torch.testing.assert_close(kept[in_range], values[in_range], rtol=0, atol=atol)
    assert optimizer.state[p]["low_bits"].dtype == int16
    backend.assert_serves(optimizer)


@halves
def test_a_write_from_outside_wins_over_old_low_bits(backend, dtype):
    patterns = every_pattern(dtype, backend.device)
    p = filled(backend, 0, dtype, len(patterns))
    optimizer = backend.make("SGD", [p], lr=1.0, master_weights=True)
    p.grad = torch.zeros_like(p)
    optimizer.step()
    optimizer.state[p]["low_bits"].random_(-(2**15), 2**15)
    p.data.copy_(patterns)
    optimizer.step()
    assert_same(p, patterns)


def test_bfloat16_weight_decay_is_not_lost(backend):
    steps, lr = (50, 2e-2) if backend.is_interpreted else (1000, 1e-3)
    p = filled(backend, 1.0, bfloat16)
    p.grad = torch.zeros_like(p)
    optimizer = backend.make("AdamW", [p], lr=lr, weight_decay=0.1)
    for _ in range(steps):
        optimizer.step()
    assert p.float().mean().item() == pytest.approx(0.905, abs=0.002)
    backend.assert_serves(optimizer)


def test_noise_differs_by_step_and_parameter_but_not_by_run(backend):
    def run():
        params = [filled(backend, 0, bfloat16) for _ in range(2)]
        optimizer = backend.make(Assign, params)
        outcomes = []
        for _ in range(2):
            for p in params:
                set_wide_gradient(p, torch.full((2000,), 1 + 2.0**-8, device=backend.device))
            optimizer.step()
            outcomes += [p.detach() > 1 for p in params]
        return torch.stack(outcomes)

    outcomes = run()
    assert torch.equal(outcomes, run())
    assert len(outcomes.unique(dim=0)) == 4


@halves
@pytest.mark.parametrize("row", EVERY_CLASS, ids=label)
def test_master_weights_follow_the_float32_trajectory(backend, row, dtype):
    [p] = backend.params(100, dtype=dtype)
    reference = Parameter(p.detach().float())
    optimizer = backend.make(row[0], [p], master_weights=True, state_dtype=float32, **row[1])
    in_float32 = getattr(torchgd, row[0])([reference], fused=False, **row[1])
    for _ in range(3 if backend.is_interpreted else 30):
        give_gradients(optimizer)
        reference.grad = p.grad.float()
        optimizer.step()
        in_float32.step()
    assert_near(optimizer.master_weight(p), reference)
    backend.assert_serves(optimizer)


@pytest.mark.parametrize("row", EVERY_CLASS, ids=label)
def test_every_rule_moves_bfloat16_weights_as_far_as_float32_on_average(row):
    moved = []
    for dtype in (float32, bfloat16):
        p = Parameter(torch.ones(20_000, dtype=dtype))
        optimizer = getattr(torchgd, row[0])([p], **row[1])
        p.grad = torch.full_like(p, 2.0**-4)
        for _ in range(100):
            optimizer.step()
        moved.append(p.double().mean().item() - 1)
    assert moved[1] == pytest.approx(moved[0], rel=0.03)
    assert torchgd.explain(optimizer)[0].backend == "numba"


def test_float16_adam_survives_small_gradients(backend):
    p = filled(backend, 1.0, float16)
    p.grad = torch.full_like(p, 1e-5)
    optimizer = backend.make("Adam", [p], lr=1e-4)
    for _ in range(10):
        optimizer.step()
    assert p.float().mean().item() == pytest.approx(0.999, abs=1e-4)
    backend.assert_serves(optimizer)


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        (float32, {}, 16),
        (float32, {"state_dtype": bfloat16}, 12),
        (bfloat16, {}, 8),
        (bfloat16, {"master_weights": True}, 10),
        (bfloat16, {"state_dtype": float32}, 12),
        (float16, {}, 12),
    ],
)
def test_bytes_a_parameter(backend, dtype, options, expected):
    [p] = backend.params(10, dtype=dtype)
    optimizer = backend.make("AdamW", [p], **options)
    give_gradients(optimizer)
    optimizer.step()
    held = [p, p.grad, *(t for t in optimizer.state[p].values() if t.dim())]
    assert sum(t.nbytes for t in held) == 10 * expected


def test_the_step_counter_ignores_a_bfloat16_default_dtype():
    torch.set_default_dtype(bfloat16)
    try:
        p = Parameter(torch.ones(2))
        optimizer = torchgd.Adam([p])
        p.grad = torch.ones(2)
        for _ in range(300):
            optimizer.step()
    finally:
        torch.set_default_dtype(float32)
    assert optimizer.state[p]["step"].dtype == float32 and optimizer.state[p]["step"] == 300


def test_the_noise_does_not_repeat_from_block_to_block(backend):
    def rounded(on, size):
        [p] = on.params(size, dtype=bfloat16)
        optimizer = on.make(Assign, [p])
        assign(optimizer, torch.full((size,), 1 + 2.0**-8, device=on.device))
        on.assert_serves(optimizer)
        return p.cpu()

    size = 5000 if backend.is_interpreted else 300_000
    ups = rounded(backend, size)
    for block in (1 << 10, 1 << 14, 1 << 17):
        assert block > size or not torch.equal(ups[:1000], ups[block : block + 1000])
    assert torch.equal(ups, rounded(Backend("eager", "cpu"), size))

"""Rules that several test files share, and parameters in every memory order."""

import torch
from torch.nn import Parameter

import torchgd
from torchgd import ops

REDUCTIONS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "amax": torch.amax,
    "norm": torch.linalg.vector_norm,
}


def optimizer_for(rule, **defaults):
    def init(self, params, **options):
        torchgd.FusedOptimizer.__init__(self, params, defaults, **options)

    members = {"rule": staticmethod(rule), "__init__": init}
    return type("Mine", (torchgd.FusedOptimizer,), members)


def laid_out(backend, shape, order=None, dtype=torch.float32):
    """A random parameter whose dimensions lie in memory in this order, the slowest first."""
    order = tuple(range(len(shape))) if order is None else order
    values = torch.empty_permuted(shape, order, dtype=dtype, device=backend.device)
    return Parameter(values.copy_(torch.randn(shape)))


def exact(tensor):
    return tensor.detach().to("cpu", torch.float64, copy=True)


def assert_within(actual, expected, tolerance, what=""):
    """Each element within this fraction of the largest expected one, whatever the dtypes."""
    actual, expected = exact(actual), exact(torch.as_tensor(expected, dtype=torch.float64))
    sizes = expected.abs()[expected.isfinite()]
    atol = tolerance * (sizes.max().item() if sizes.numel() else 0)
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=atol, equal_nan=True, msg=lambda m: f"{what}: {m}"
    )


def declare(state, name, dim):
    """State of the shape that a reduction along `dim` leaves."""
    return state.scalar(name) if dim is None else state.buffer(name, dim=dim)


def recorder(dim):
    """A class that keeps each reduction of the gradient, and broadcasts two of them back."""

    def rule(p, g, state, group):
        for name in REDUCTIONS:
            declare(state, name, dim)
            setattr(state, name, getattr(ops, name)(g, dim=dim))
        return g * ops.mean(g, dim=dim) + ops.amax(g, dim=dim)

    return optimizer_for(rule)


class EveryState(torchgd.FusedOptimizer):
    """State for each element, row, column and tensor, and for the whole optimizer."""

    def __init__(self, params, **options):
        super().__init__(params, {"lr": 0.5, "head_start": 2.0}, skip_nonfinite=True, **options)

    @staticmethod
    def rule(p, g, state, group):
        anchor = state.buffer("anchor", start=p)
        state.rows = ops.lerp(state.buffer("rows", dim=-1), ops.mean(g * g, dim=-1), 0.5)
        state.columns = 0.9 * state.buffer("columns", dim=-2) + ops.amax(abs(g), dim=-2)
        state.length = state.scalar("length", start=1) + ops.norm(g)
        state.travel = state.shared("travel", start=group.head_start) + ops.sqrt(ops.total(g * g))
        update = g / (1 + ops.sqrt(state.rows) + state.columns) * (state.travel / state.length)
        return p - group.lr * (update + 0.1 * (p - anchor))


def newton_schulz(x, coefficients, rounds):
    a, b, c = coefficients
    x = x / torch.linalg.matrix_norm(x, keepdim=True)
    for _ in range(rounds):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def _muon(p, g, state, group):
    m = state.momentum = 0.9 * state.momentum + g
    if p.ndim != 2:
        return p - group.lr * m
    update = ops.matrix(newton_schulz, g + 0.9 * m, group.coefficients, group.rounds)
    return p - group.lr * ops.sqrt(ops.maximum(1, p.shape[0] / p.shape[1])) * update


SmallMuon = optimizer_for(_muon, lr=0.5, coefficients=(1.875, -1.25, 0.375), rounds=3)

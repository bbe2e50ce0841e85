"""Newton's method, with the exact Hessian."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.optimizer import Optimizer, ParamsT

from torchgd.checkpoint import with_plain_values

MAX_ELEMENTS = 5_000
MAX_DIAGONAL_ELEMENTS = 50_000

# One Hessian spans all groups, so only the learning rate can differ between them.
_SHARED_OPTIONS = ("damping", "diagonal", "maximize")


class Newton(Optimizer):
    """Newton's method: divide the gradient by the curvature.

    ::

        θ ← θ − lr · (|H| + damping · I)⁻¹ g
        θᵢ ← θᵢ − lr · gᵢ / (|Hᵢᵢ| + damping)        with diagonal=True

    |H| is the Hessian with its eigenvalues made positive, so the step points downhill near
    saddles and maxima too. Undamped, one step solves a convex quadratic, and a direction with
    no curvature gets no step; in float32, rounding gives such a direction a little. There is no
    line search: where the quadratic model is poor, raise ``damping`` or lower ``lr``.

    A step takes one backward pass for each trainable element. The limit is 5,000 elements, or
    50,000 with ``diagonal=True``, which never stores the matrix.

    Args:
        params: real parameters, or groups of them. Groups can differ only in ``lr``.
        lr: the fraction of the Newton step to take.
        damping: added to every curvature, so no step is longer than lr · ‖g‖ / damping.
        diagonal: use only the diagonal of the Hessian.
        maximize: climb instead of descending.

    Example:
        >>> optimizer = Newton(model.parameters(), damping=0)
        >>> optimizer.step(lambda: loss_fn(model(x), y))  # no backward()

    Reference: Dauphin et al., "Identifying and attacking the saddle point problem in
    high-dimensional non-convex optimization", 2014, for the absolute eigenvalues.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        damping: float = 1e-4,
        diagonal: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        defaults = {"lr": lr, "damping": damping, "diagonal": diagonal, "maximize": maximize}
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, unless its options or its size rule Newton's method out."""
        super().add_param_group(param_group)
        try:
            self._check_groups()
        except ValueError:
            self.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor:  # type: ignore[override]
        """Take one step, and return the loss before it. ``.grad`` is neither read nor written.

        Args:
            closure: returns the loss, without calling ``backward``.
        """
        if closure is None:
            raise TypeError("Newton.step needs a closure that returns the loss, without backward()")
        self._check_groups()
        trainable = self._trainable()
        params = [p for p, _ in trainable]
        options = self.param_groups[0]

        # The fused attention kernels have no second derivative.
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            loss = closure()
            gradient = _differentiable_gradient(loss, params)
            solve = _solve_diagonal if options["diagonal"] else _solve_full
            uphill = solve(gradient.detach(), _hessian_rows(gradient, params), options["damping"])

        moves = (uphill if options["maximize"] else -uphill).split([p.numel() for p in params])
        with torch.no_grad():
            for (p, group), move in zip(trainable, moves, strict=True):
                p.add_(move.view_as(p).to(p.device), alpha=float(group["lr"]))
        return loss.detach()

    def state_dict(self) -> dict[str, Any]:
        """The options, as plain values."""
        return with_plain_values(super().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the options. Newton's method has no other state."""
        if any("damping" not in group for group in state_dict["param_groups"]):
            raise ValueError("This is not a checkpoint of Newton: it lacks damping")
        with torch.inference_mode(False):  # a scheduler writes to a tensor lr
            super().load_state_dict(state_dict)

    def _trainable(self) -> list[tuple[Tensor, dict[str, Any]]]:
        return [
            (p, group) for group in self.param_groups for p in group["params"] if p.requires_grad
        ]

    def _check_groups(self) -> None:
        first = self.param_groups[0]
        for group in self.param_groups:
            for option in ("lr", "damping"):
                if not 0 <= group[option] < float("inf"):
                    raise ValueError(f"{option} must be finite and at least 0, got {group[option]}")
            for option in _SHARED_OPTIONS:
                if group[option] != first[option]:
                    raise ValueError(f"Newton needs the same {option} in every parameter group")
            if any(p.is_complex() for p in group["params"]):
                raise ValueError("Newton needs real parameters, got a complex one")
        _check_size(sum(p.numel() for p, _ in self._trainable()), first["diagonal"])


def _check_size(elements: int, diagonal: bool) -> None:
    if elements <= (MAX_DIAGONAL_ELEMENTS if diagonal else MAX_ELEMENTS):
        return
    raise ValueError(
        f"Newton takes at most {MAX_ELEMENTS:,} trainable elements, or {MAX_DIAGONAL_ELEMENTS:,} "
        f"with diagonal=True, got {elements:,}. Each step would take {elements:,} backward "
        f"passes, and the full Hessian would need {8 * elements**2 / 1e9:,.1f} GB of memory. "
        "Use torch.optim.LBFGS or a first-order optimizer."
    )


def _differentiable_gradient(loss: Tensor, params: list[Tensor]) -> Tensor:
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad and params):
        raise ValueError(
            "Newton's closure must return the loss as a one-element tensor that depends on "
            f"trainable parameters, got {loss!r}"
        )
    _require_finite(loss, "loss")
    try:
        gradient = _flat_gradient(loss, params, create_graph=True)
    except RuntimeError as error:
        if "second time" not in str(error):
            raise
        raise RuntimeError(
            "Newton's closure must compute the loss afresh and return it without calling backward()"
        ) from error
    return _require_finite(gradient, "gradient")


def _hessian_rows(gradient: Tensor, params: list[Tensor]) -> Iterator[Tensor]:
    """Yield one row at a time: batching them would multiply the activations' memory."""
    for index in range(len(gradient)):
        if gradient.requires_grad:
            yield _flat_gradient(gradient[index], params, create_graph=False)
        else:  # The loss is linear.
            yield torch.zeros_like(gradient)


def _flat_gradient(output: Tensor, params: list[Tensor], *, create_graph: bool) -> Tensor:
    parts = torch.autograd.grad(
        output, params, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )
    return torch.cat([part.to_dense().flatten().to(output.device, torch.float64) for part in parts])


def _solve_full(gradient: Tensor, rows: Iterator[Tensor], damping: float) -> Tensor:
    hessian = _require_finite(torch.stack(list(rows)), "Hessian")
    eigenvalues, axes = torch.linalg.eigh(hessian)
    curvature = eigenvalues.abs()
    # eigh returns a zero eigenvalue as rounding noise, which must not become a divisor.
    noise = curvature.max() * len(curvature) * torch.finfo(curvature.dtype).eps
    curvature = curvature.where(curvature > noise, 0)
    return axes @ _divide(axes.T @ gradient, curvature + damping)


def _solve_diagonal(gradient: Tensor, rows: Iterator[Tensor], damping: float) -> Tensor:
    diagonal = torch.empty_like(gradient)
    for index, row in enumerate(rows):
        diagonal[index] = row[index]
    return _divide(gradient, _require_finite(diagonal, "Hessian").abs() + damping)


def _divide(slope: Tensor, curvature: Tensor) -> Tensor:
    return torch.where(curvature > 0, slope / curvature, 0)


def _require_finite(tensor: Tensor, name: str) -> Tensor:
    if not tensor.isfinite().all():
        raise FloatingPointError(
            f"The {name} holds NaN or inf, so Newton took no step. If earlier steps diverged, "
            "lower the learning rate or raise damping."
        )
    return tensor

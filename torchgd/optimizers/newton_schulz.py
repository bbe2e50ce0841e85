"""The Newton–Schulz iteration, which brings the singular values of matrices near to 1.

    X ← P X,    P = a + Z,    Z = b R + c R²,    R = X Xᵀ

R is as small as the shorter side, and the next one is P R P. So an oblong X is touched only at the
two ends of a run of steps: to form R, and to apply the product of the run's factors P.
"""

from collections.abc import Iterator
from functools import cache
from itertools import repeat

import torch
from torch import Tensor

from torchgd import compat

Coefficients = tuple[float, float, float]

# The ratio of the sides above which a run takes fewer multiplications than its steps one by one.
OBLONG = 1.5
# Each step magnifies the rounding errors of R by a², so a run must end before they show.
# In bfloat16 these add the least error. A run of three doubles it, as further steps do after runs.
RUNS = {torch.bfloat16: (2, 1, 2), torch.float32: (5,)}
SHORTEST_SIDE_FOR_RUNS = 32  # below it they save nothing, and errors do not average out
SHORTEST_SIDE_TO_MIRROR = 512  # below it the extra calls cost what the quarter saves


def orthogonalise(matrices: Tensor, coefficients: Coefficients, steps: int, eps: float) -> Tensor:
    """Iterate on each of a stack of matrices, from X / max(‖X‖, eps)."""
    x = matrices.to(torch.bfloat16 if multiplies_bfloat16(matrices.device) else torch.float32)
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=eps)
    is_tall, (a, b, c) = x.shape[1] > x.shape[2], coefficients
    for run in _runs(x, steps):
        gram = _symmetric_product(x.mT, x) if is_tall else _symmetric_product(x, x.mT)
        if run == 1:  # P is not formed, which saves rounding it
            z = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            x = torch.baddbmm(x, x, z, beta=a) if is_tall else torch.baddbmm(x, z, x, beta=a)
        else:
            product = _product_of_factors(gram, coefficients, run)
            x = x.bmm(product.mT) if is_tall else product.bmm(x)
    return x


def multiplies_bfloat16(device: torch.device) -> bool:
    """Whether the hardware does. Emulated products are many times slower than float32's."""
    if device.type == "cpu":
        return bool(torch.backends.mkldnn.enabled) and compat.cpu_multiplies_bfloat16()
    return device.type != "cuda" or _has_bfloat16_units(device)


@cache
def _has_bfloat16_units(gpu: torch.device) -> bool:
    return torch.cuda.get_device_capability(gpu) >= (8, 0)


def _runs(x: Tensor, steps: int) -> Iterator[int]:
    short, long = sorted(x.shape[1:])
    has_runs = short >= SHORTEST_SIDE_FOR_RUNS and long > OBLONG * short
    runs = iter(RUNS[x.dtype]) if has_runs and steps <= sum(RUNS[x.dtype]) else repeat(1)
    while steps > 0:
        yield (run := min(next(runs), steps))
        steps -= run


def _product_of_factors(gram: Tensor, coefficients: Coefficients, steps: int) -> Tensor:
    product = factor = _factor(gram, *coefficients)
    for _ in range(steps - 1):
        gram = _symmetric_product(factor.bmm(gram), factor)
        factor = _factor(gram, *coefficients)
        product = factor.bmm(product)
    return product


def _factor(gram: Tensor, a: float, b: float, c: float) -> Tensor:
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    diagonal = factor.diagonal(dim1=1, dim2=2)
    diagonal.copy_(diagonal.float() + a)  # add_ would round a itself to bfloat16
    return factor


def _symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """On the CPU, the lower left quarter of a large one is copied from the upper right."""
    side = left.shape[1]
    if not left.is_cpu or side < SHORTEST_SIDE_TO_MIRROR:
        return left.bmm(right)
    half, product = side // 2, left.new_empty(len(left), side, side)
    for i in range(len(left)):  # bmm would copy the halves of a stack
        product[i, :half] = top = left[i, :half] @ right[i]
        product[i, half:, :half] = top[:, half:].mT
        product[i, half:, half:] = left[i, half:] @ right[i, :, half:]
    return product

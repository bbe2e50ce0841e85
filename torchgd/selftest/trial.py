"""One optimizer stepping its own copy of some weights, on fresh gradients each time."""

import copy
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchgd.selftest.rules import Factory

# Each step scales the gradients by the next of these, so that signs flip and weights stay bounded.
# The first two share a sign: steps of fixed length would cancel and leave no update to check.
GRADIENT_SCALES = (1.0, 0.4, -0.7, 1.3, -2.0)
WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Workload:
    """Starting weights and gradients. If `intermittent`, a changing third of those is None."""

    weights: list[Tensor]
    gradients: list[Tensor]
    intermittent: bool = False

    @classmethod
    def random(cls, shapes: Sequence[Sequence[int]], device: str) -> "Workload":
        generator = torch.Generator(device).manual_seed(0)

        def normal(std: float) -> list[Tensor]:
            blank = (torch.empty(shape, device=device) for shape in shapes)
            return [tensor.normal_(std=std, generator=generator) for tensor in blank]

        return cls(normal(std=0.02), normal(std=0.01))

    def map(self, convert: Callable[[Tensor], Tensor]) -> "Workload":
        weights, gradients = list(map(convert, self.weights)), list(map(convert, self.gradients))
        return replace(self, weights=weights, gradients=gradients)

    def to(self, dtype: torch.dtype) -> "Workload":
        return self.map(lambda tensor: tensor.to(dtype))

    @property
    def elements(self) -> int:
        return sum(weight.numel() for weight in self.weights)


class Trial:
    """Builds the optimizer and takes the first steps, which create state and compile kernels."""

    def __init__(self, make: Factory, workload: Workload) -> None:
        self.workload = workload
        # Unlike clone, deepcopy keeps the strides of a tensor with gaps.
        self.params = [nn.Parameter(copy.deepcopy(weight)) for weight in workload.weights]
        self.optimizer: Optimizer = make(self.params)
        self._steps = itertools.count()
        for _ in range(WARM_UP_STEPS):
            self.fresh_gradients()
            self.optimizer.step()

    def fresh_gradients(self) -> None:
        """Free the gradients and allocate new ones, as `zero_grad()` and `backward()` do."""
        step = next(self._steps)
        scale = GRADIENT_SCALES[step % len(GRADIENT_SCALES)]
        for param in self.params:
            param.grad = None
        for index, gradient in enumerate(self.workload.gradients):
            if not self.workload.intermittent or (index + step) % 3:
                self.params[index].grad = gradient * scale

    def update(self) -> Tensor:
        """How far the weights have moved, at up to a thousand places in each tensor."""
        pairs = zip(self.params, self.workload.weights, strict=True)
        return torch.cat([_sample(param) - _sample(start) for param, start in pairs])


def _sample(tensor: Tensor) -> Tensor:
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    values = local.detach().flatten()[:: 1 + local.numel() // 1000]
    return (torch.view_as_real(values).flatten() if values.is_complex() else values).double()

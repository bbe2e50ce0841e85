"""Lion and normalized descent in torch operations, since torch.optim has neither."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchgd import compat


class _Reference(Optimizer):
    def __init__(self, params: Any, foreach: bool | None = None, **options: Any) -> None:
        super().__init__(params, {"foreach": foreach, **options})

    def batches(self) -> Iterator[tuple[dict[str, Any], list[Tensor], list[Any]]]:
        """Group, parameters and gradients; as in torch, foreach is the default on CUDA only."""
        for group in self.param_groups:
            params = group["params"]
            together = group["foreach"] or params[0].is_cuda
            for batch in [params] if together else [[param] for param in params]:
                yield group, batch, [param.grad for param in batch]


class Lion(_Reference):
    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group, params, grads in self.batches():
            for param in params:
                if not self.state[param]:
                    self.state[param]["exp_avg"] = torch.zeros_like(param)
            averages = [self.state[param]["exp_avg"] for param in params]
            beta1, beta2 = group["betas"]
            directions = compat.foreach("lerp")(averages, grads, 1 - beta1)
            compat.foreach("sign_")(directions)
            compat.foreach("add_")(params, directions, alpha=-group["lr"])
            compat.foreach("lerp_")(averages, grads, 1 - beta2)


class NormalizedGD(_Reference):
    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        batches = list(self.batches())
        norm = torch.nn.utils.get_total_norm([grad for *_, grads in batches for grad in grads])
        length = norm.item()
        for group, params, grads in batches:
            compat.foreach("add_")(params, grads, alpha=-group["lr"] / length)

from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.language import Group, State, Value
from torchgd.ops import lerp, norm, sqrt, where
from torchgd.optimizer import FusedOptimizer
from torchgd.optimizers.terms import adapts_to_layer, decay_weights, mean_square
from torchgd.options import Options, check_betas, check_non_negative


class LAMB(FusedOptimizer):
    """Adam's direction, with a length in proportion to each tensor's (You et al., 2020).

        u = m̂ / (√v̂ + ε) + λ θ, with Adam's m̂ and v̂
        θ ← θ − η u ‖θ‖ / ‖u‖

    The ratio is 1 where either norm is 0 and, with `always_adapt=False`, in groups without decay.
    """

    flushes_state = True

    @staticmethod
    def rule(p: Value, g: Value, state: State, group: Group) -> Value:
        (beta1, beta2), t = group.betas, state.step
        m = state.exp_avg = lerp(state.exp_avg, g, 1 - beta1)
        v = state.exp_avg_sq = mean_square(state.exp_avg_sq, g, beta2)
        root = sqrt(1 - beta2**t)  # v's correction, kept out of the arithmetic on elements
        direction = root / (1 - beta1**t) * m / (sqrt(v) + root * group.eps)
        p, update = decay_weights(p, direction, group)
        if not adapts_to_layer(group):
            return p - group.lr * update
        size, length = norm(p), norm(update)
        return p - group.lr * where((size > 0) & (length > 0), size / length, 1) * update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        always_adapt: bool = True,
        **options: Unpack[Options],
    ) -> None:
        numbers = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        check_non_negative(**numbers)
        check_betas(betas)
        defaults = numbers | {"betas": betas, "always_adapt": always_adapt}
        super().__init__(params, defaults, **options)

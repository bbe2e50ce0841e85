import math
from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchgd.language import Group, State, Value
from torchgd.ops import maximum, minimum, sqrt, total, where
from torchgd.optimizer import FusedOptimizer
from torchgd.optimizers.terms import decay_weights
from torchgd.options import Options, check_betas, check_non_negative, check_positive, refuse_text


class Prodigy(FusedOptimizer):
    """Adam that estimates its own step size d, so η stays at 1 (Mishchenko and Defazio, 2024).

        m ← β₁ m + (1 − β₁) d g           v ← β₂ v + (1 − β₂) d² g²
        s ← β₃ s + η d² g / d₀            r ← β₃ r + η d² ⟨g, θ₀ − θ⟩ / d₀
        d′ = max(d, d_coef · r / ‖s‖₁)
        θ ← (1 − η d λ) θ − η d m / (√v + d′ ε)

    The product and the norm span all parameters. The estimate is `param_groups[0]["d"]`.
    The arguments are those of the `prodigyopt` package.
    """

    @staticmethod
    def rule(p: Value, g: Value, state: State, group: Group) -> Value:
        d, k = state.shared("d", start=group.d0), state.shared("k")
        (beta1, beta2), rate = group.betas, d * group.lr
        beta3 = group.get("beta3", sqrt(beta2))
        if group.use_bias_correction:
            rate = rate * sqrt(1 - beta2 ** (k + 1)) / (1 - beta1 ** (k + 1))
        if not group.decouple:
            p, g = decay_weights(p, g, group)

        # A group whose rate is zero is frozen: its averages rest, and it has no say in d.
        moves = where(group.lr > 0, 1, 0)
        keep1, keep2, keep3 = (where(group.lr > 0, beta, 1) for beta in (beta1, beta2, beta3))
        if beta1 > 0:
            state.exp_avg = keep1 * state.exp_avg + (1 - keep1) * d * g
        v = state.exp_avg_sq = keep2 * state.exp_avg_sq + (1 - keep2) * d * d * g * g
        weight = d / group.d0 * (moves * d if group.safeguard_warmup else rate)
        s = state.s = keep3 * state.s + weight * g

        # Rounding θ₀ to 16 bits would pass for distance travelled.
        origin = state.buffer("p0", start=p, wide=True)
        gain, spread = total(d / group.d0 * rate * g * (origin - p)), total(moves * abs(s))
        learns = spread != 0  # until some gradient has counted, nothing moves
        r, d_max = state.shared("d_numerator"), state.shared("d_max", start=group.d0)
        r = state.d_numerator = where(learns, beta3 * r + gain, r)
        d_max = state.d_max = where(learns, maximum(d_max, group.d_coef * r / spread), d_max)
        limit = where(d == group.d0, math.inf, d * group.growth_rate)
        state.d = where(learns, minimum(d_max, limit), d)
        state.k = where(learns, k + 1, k)

        m = state.exp_avg if beta1 > 0 else state.d * g
        rate = where(learns, rate, 0)
        if group.decouple:
            p = (1 - rate * group.weight_decay) * p
        return p - rate * m / (sqrt(v) + state.d * group.eps)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        **options: Unpack[Options],
    ) -> None:
        check_non_negative(lr=lr, weight_decay=weight_decay)
        check_positive(eps=eps, d0=d0, d_coef=d_coef, growth_rate=growth_rate)
        check_betas(betas)
        refuse_text({"beta3": beta3, "fsdp_in_use": fsdp_in_use})
        if beta3 is not None and not 0 <= beta3 <= 1:
            raise ValueError(f"Invalid beta3: {beta3}; it is None or a number in [0, 1]")
        if slice_p != 1:
            raise ValueError(
                f"slice_p must be 1, not {slice_p!r}: the estimate uses every element. "
                "To save memory, pass state_dtype=torch.bfloat16"
            )
        if fsdp_in_use:
            options.setdefault("norm_group", "world")
        defaults = {
            "lr": lr,
            "betas": betas,
            "beta3": beta3,
            "eps": eps,
            "weight_decay": weight_decay,
            "decouple": decouple,
            "use_bias_correction": use_bias_correction,
            "safeguard_warmup": safeguard_warmup,
            "d0": d0,
            "d_coef": d_coef,
            "growth_rate": growth_rate,
        }
        super().__init__(params, defaults, **options)
        first = self.param_groups[0]
        first.setdefault("d", first["d0"])  # so that it can be read before the first step

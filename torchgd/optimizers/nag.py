from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from torchgd.language import Group, State, Value
from torchgd.optimizers.momentum import Momentum
from torchgd.optimizers.points import TrainingPoint, swapped
from torchgd.runtime.coded import decoded


def _look_ahead_point(param: Tensor, state: dict[str, Any]) -> TrainingPoint:
    def add_velocity(sign: int, point: Tensor) -> Tensor:
        velocity = decoded(state, "velocity").detach().to(point.device)
        return point.add_(velocity, alpha=sign * state["look_ahead"].item())

    weight = param.detach().clone()
    return TrainingPoint(weight, state, partial(add_velocity, 1), partial(add_velocity, -1))


class NAG(Momentum):
    """Nesterov's accelerated gradient: momentum that takes the gradient ahead (Nesterov, 1983).

        v ← γ v + η ∇J(θ − γ v)
        θ ← θ − v

    A training loop takes the gradient where the parameters are, so they hold the look-ahead
    point θ − γ v. Inside `base_point()` they hold θ. The arguments are those of `Momentum`.
    """

    flushes_state = True
    _ahead: dict[Tensor, TrainingPoint] | None = None  # a dict while inside base_point()

    @staticmethod
    def rule(p: Value, g: Value, state: State, group: Group) -> Value:
        state.scalar("look_ahead")  # the γ that was applied, which a scheduler may since change
        undo = state.look_ahead * state.velocity
        p = Momentum.rule(p, g, state, group)
        state.look_ahead = group.momentum
        return p + (undo - state.look_ahead * state.velocity)

    @contextmanager
    def base_point(self) -> Iterator[None]:
        """Let the parameters hold θ, to evaluate, save or load the model.

        On leaving they are restored bit for bit, except that a value written inside is the new θ.
        """
        if self._ahead is not None:
            yield
            return
        self._averages.check_outside("base_point()")
        params = (p for group in self.param_groups for p in group["params"])
        stepped = (p for p in params if "look_ahead" in self.state.get(p, ()))
        self._ahead = {}
        try:
            with swapped(stepped, lambda p: _look_ahead_point(p, dict(self.state[p])), self._ahead):
                yield
        finally:
            self._ahead = None

    def master_weight(self, param: Tensor) -> Tensor:
        """A float32 copy of a 16-bit parameter with its low bits: θ inside `base_point()`."""
        if not self._ahead or param not in self._ahead or param in self._averages.points:
            return super().master_weight(param)
        return self._ahead[param].master_weight(param)

    def state_dict(self) -> dict[str, Any]:
        """The state and options. They go with the weights as they are outside `base_point()`."""
        self._check_outside("state_dict()")
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in a checkpoint, outside `base_point()`."""
        self._check_outside("load_state_dict()")
        super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._check_outside("copying or pickling the optimizer")
        return super().__getstate__()

    def _fused_step(self) -> None:
        self._check_can_step()
        super()._fused_step()

    def _check_can_step(self) -> None:
        self._check_outside("step()")

    def _check_outside(self, action: str) -> None:
        if self._ahead is not None:
            raise RuntimeError(
                f"{action} is not allowed inside base_point(): the optimizer's state goes with "
                "the look-ahead weights, which the parameters hold only outside it"
            )

from collections.abc import Iterator
from contextlib import contextmanager

from torchgd.engine.graph import Value
from torchgd.engine.tracing import Group, State
from torchgd.optimizers.momentum import Momentum


class NAG(Momentum):
    """Nesterov's accelerated gradient: momentum that takes the gradient ahead (Nesterov, 1983).

        v ← γ v + η ∇J(θ − γ v)
        θ ← θ − v

    A training loop takes the gradient where the parameters are, so they hold the look-ahead
    point θ − γ v. Inside `base_point()` they hold θ. The arguments are those of `Momentum`.
    """

    flushes_state = True
    _at_base_point = False

    @staticmethod
    def rule(p: Value, g: Value, state: State, group: Group) -> Value:
        state.scalar("look_ahead")  # the γ that was applied, which a scheduler may since change
        undo = state.look_ahead * state.velocity
        p = Momentum.rule(p, g, state, group)
        state.look_ahead = group.momentum
        return p + (undo - state.look_ahead * state.velocity)

    @contextmanager
    def base_point(self) -> Iterator[None]:
        """Let the parameters hold θ, to evaluate or save. They are restored bit for bit."""
        nested = self._at_base_point
        params = {p for group in self.param_groups for p in group["params"]}
        moved = [p for p in params if not nested and "look_ahead" in self.state.get(p, ())]
        ahead = [p.detach().clone() for p in moved]
        self._at_base_point = True
        try:
            for p in moved:
                state = self.state[p]
                p.detach().add_(state["velocity"], alpha=state["look_ahead"].item())
            yield
        finally:
            for p, original in zip(moved, ahead, strict=True):
                p.detach().copy_(original)
            self._at_base_point = nested

    def _fused_step(self) -> None:
        if self._at_base_point:
            raise RuntimeError("step() inside base_point() would be undone on leaving it")
        super()._fused_step()

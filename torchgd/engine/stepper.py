"""One step from start to end: check, measure the gradients if asked, then write."""

import threading
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor

from torchgd.engine import sharding, signals
from torchgd.engine.backends.eager import evaluate
from torchgd.engine.batch import Stale, Work
from torchgd.engine.plan import Plan
from torchgd.engine.program import Programs
from torchgd.engine.slot import Context, Groups
from torchgd.engine.tracing import Rule


class Stepper:
    """Holds an optimizer's plan between steps."""

    def __init__(self, rule: Rule, norm_group: Any, partitioner: str | None) -> None:
        self._programs, self._last_gradients = Programs(rule), dict[int, Any]()
        self.norm_group, self.partitioner = norm_group, partitioner
        self._plan: Plan | None = None
        self._signals: Tensor | None = None
        self._guards, self._measured = signals.Guards(), False
        self._lock = threading.Lock()  # kernels run without the GIL, on tables that steps rewrite

    def step(
        self, groups: Groups, states: MutableMapping[Tensor, Any], grad_scale: Any, found_inf: Any
    ) -> None:
        loss_scaled = grad_scale is not None or found_inf is not None
        with self._lock:
            # The plan is put back only after a whole step, so an error leaves nothing half-read.
            plan, self._plan = self._plan, None
            try:
                if plan is None or plan.guards.loss_scaled != loss_scaled:
                    raise Stale
                works = plan.gather(groups, states)
            except Stale:
                works = None
            if plan is None or works is None:
                plan = Plan(groups, states, self.context(groups, loss_scaled))
                works = plan.gather(groups, states)
                self._guards, self._measured, self._signals = plan.guards, plan.needs_norm, None
            if plan.on_cuda and torch.cuda.is_current_stream_capturing():
                _check_capturable(plan)

            if plan.needs_norm or loss_scaled:
                self._signals = self._measure(plan, works, grad_scale, found_inf)
                # Only a step that would create state waits for the verdict.
                if plan.creates_state and self.skipped():
                    return
            for batch, work in zip(plan.batches, works, strict=True):
                batch.update(work, _on(batch.signals_device, self._signals))
                torch.autograd.graph.increment_version(work.stepped)
            # Last, so that an interrupt leaves no state that looks stepped and is not.
            plan.commit(states)
            self._plan = None if plan.is_single_use else plan

    def settings(self) -> tuple[str | None, str | None]:
        """All that a copy of the optimizer needs of this, as plain values."""
        return sharding.group_name(self.norm_group), self.partitioner

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (self.settings(),)  # for subclasses that pickle their whole __dict__

    def context(self, groups: Groups, loss_scaled: bool = False) -> Context:
        guards = signals.Guards(loss_scaled, any(group.get("skip_nonfinite") for group in groups))
        return Context(self._programs, guards, self._last_gradients)

    def grad_norm(self) -> Tensor | None:
        if self._signals is None or not self._measured:
            return None
        return evaluate(signals.gradient_norm(self._guards), self._signals)

    def skipped(self) -> Tensor:
        if self._signals is None:
            return torch.tensor(False)
        return evaluate(signals.skipped(self._guards), self._signals)

    def check_norm_is_global(self) -> None:
        if self.partitioner and self.norm_group is None:
            raise ValueError(
                f"{self.partitioner} shows this optimizer only one rank's gradients, so its norm "
                'would be local. Pass norm_group= the process group, or "world".'
            )

    def _measure(self, plan: Plan, works: list[Work], grad_scale: Any, found_inf: Any) -> Tensor:
        device = plan.batches[0].signals_device if plan.batches else torch.device("cpu")
        if not plan.batches and (self.norm_group is not None or any(plan.shard_groups)):
            device = sharding.collective_device(self.norm_group)
        sums: dict[sharding.ShardGroups, Tensor] = {}
        if plan.needs_norm:
            self.check_norm_is_global()
            for batch, work in zip(plan.batches, works, strict=True):
                part, key = _on(device, batch.sum_squares(work)), batch.shard_groups
                sums[key] = sums[key] + part if key in sums else part
        for key in plan.shard_groups - sums.keys():
            sums[key] = torch.zeros(signals.SIGNALS, dtype=torch.float64, device=device)
        figures = sharding.sum_over_processes(sums, self.norm_group if plan.needs_norm else None)
        if plan.guards.loss_scaled:
            _put(figures[signals.GRAD_SCALE], 1 if grad_scale is None else grad_scale)
            _put(figures[signals.FOUND_INF], 0 if found_inf is None else found_inf)
        return figures


def _on(device: torch.device, figures: Any) -> Any:
    return figures if figures is None or figures.device == device else figures.to(device)


def _put(cell: Tensor, figure: Tensor | float) -> None:
    cell.fill_(sharding.local(figure).reshape(()) if isinstance(figure, Tensor) else figure)


def _check_capturable(plan: Plan) -> None:
    if not plan.is_committed:
        raise RuntimeError(
            "a captured step cannot create optimizer state, which every replay would reset; "
            "take one ordinary step first"
        )
    for batch in plan.batches:
        if batch.slots[0].backend == "triton" and torch.__version__ < "2.11":
            raise RuntimeError(
                "capturing the kernels needs torch 2.11, which can pin memory during a capture; "
                "upgrade, or pass fused=False"
            )
        counts = any(not entry.per_element for entry in batch.program.entries)
        if counts and not all(group.get("capturable") for group in batch.groups):
            raise RuntimeError(
                "Attempting CUDA graph capture of step(), but param_groups' capturable is False."
            )

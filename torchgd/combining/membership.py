"""What a member has in place of its own state and engine."""

from collections import defaultdict
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from torchgd.optimizer import FusedOptimizer
from torchgd.runtime.engine import Engine, States
from torchgd.runtime.plan import Plan
from torchgd.runtime.slot import Groups


class MemberState(MutableMapping[Any, Any]):
    """The combined state, of which it lists only what belongs to some groups."""

    def __init__(self, whole: States, groups: Groups) -> None:
        self._whole, self._groups = whole, groups

    def __getitem__(self, key: Any) -> Any:
        return self._whole[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._whole[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._whole[key]

    def __iter__(self) -> Iterator[Tensor]:
        params = dict.fromkeys(p for group in self._groups for p in group["params"])
        return (param for param in params if param in self._whole)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    # The inherited forms of these two would look the key up, which creates it.
    def __contains__(self, key: Any) -> bool:
        return key in self._whole

    def get(self, key: Any, default: Any = None) -> Any:
        return self._whole.get(key, default)

    def clear(self) -> None:
        for param in list(self):
            del self._whole[param]

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict, dict(self))  # a member's copy is an ordinary optimizer


class MemberEngine(Engine):
    """It tells of the combined engine's steps, and takes none."""

    def __init__(self, own: Engine, whole: Engine) -> None:
        self.tracers, self._whole = own.tracers, whole
        self.norm_group, self.partitioner = whole.norm_group, whole.partitioner
        self.is_asked_by_combined = False

    @property
    def plan(self) -> Plan | None:  # type: ignore[override]
        return self._whole.plan

    def step(self, groups: Groups, states: States, inputs: dict[str, Any]) -> None:
        raise self._refusal("step()")

    def report(self, name: str) -> Tensor | None:
        return self._whole.report(name)

    def check_in_charge(self, action: str) -> None:
        if not self.is_asked_by_combined:
            raise self._refusal(action)

    def _refusal(self, action: str) -> RuntimeError:
        return RuntimeError(
            f"this {self.tracers.name} is a member of a Combined; call {action} on the Combined"
        )


@contextmanager
def on_behalf(member: FusedOptimizer) -> Iterator[None]:
    """Let a member load or add a group, because the Combined will take over the result."""
    engine = member._stepper
    assert isinstance(engine, MemberEngine)
    engine.is_asked_by_combined = True
    try:
        yield
    finally:
        engine.is_asked_by_combined = False

"""Which options allow a step in backward, and whether they stay as they were."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torchgd import compat
from torchgd.compiler.wrappers import Setting
from torchgd.language.group import MISSING, Reads, snapshot
from torchgd.runtime.engine import Engine
from torchgd.runtime.slot import Groups


def check_allowed(engine: Engine, groups: Groups) -> list[tuple[Reads, dict[str, Any]]]:
    """Refuse a step that needs all gradients at once. Return what it reads of each group."""
    for name in ("max_grad_norm", "skip_nonfinite"):
        if any(group.get(name) is not None and group[name] is not False for group in groups):
            raise _refusal(f"{name} needs all gradients before the first parameter moves")
    if any(group.get("differentiable") for group in groups):
        raise _refusal("differentiable=True needs the gradients after the step")
    typical, schedule = engine.trace(groups, Setting.of(groups))
    for program, _ in typical:
        if program.shared:
            raise _refusal(f"{program.rule.name}'s rule has state that all parameters share")
    if schedule.rounds:
        name = engine.tracers.name
        raise _refusal(f"{name}'s rule takes a total or a norm over all parameters")
    return [(program.reads, group) for program, group in typical]


class OptionWatch:
    """The options that the rules read, as they were at an iteration's first gradient."""

    def __init__(self, engine: Engine, groups: Groups) -> None:
        self._readers = check_allowed(engine, groups)
        self._noted: list[dict[str, Any]] = []

    def is_current(self) -> bool:
        """False if the options now call for other programs, which may not be allowed."""
        return all(reads.numbers_of(group) is not None for reads, group in self._readers)

    def note(self) -> None:
        self._noted = [_values(reads, group) for reads, group in self._readers]

    def changed(self) -> str | None:
        for noted, (reads, group) in zip(self._noted, self._readers, strict=True):
            if (now := _values(reads, group)) != noted:
                return min(name for name in now if now[name] != noted[name])
        return None


def _values(reads: Reads, group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _value(group.get(name, MISSING)) for name in reads.names}


def _value(option: Any) -> Any:
    if isinstance(option, tuple | list):
        return list(map(_value, option))
    if isinstance(option, Tensor) and not option.is_cpu:  # reading it would wait for its device
        return id(option), compat.version(option)
    return snapshot(option)


def _refusal(reason: str) -> ValueError:
    return ValueError(f"step_in_backward=True steps a few parameters at a time, but {reason}")

"""The rules of one step, and which of them a group follows."""

from collections.abc import Mapping
from typing import Any

from torchgd.compiler.tracer import Tracer

MEMBER = "member"  # where there are several rules, this key of a group holds its rule's position


class Tracers(tuple[Tracer, ...]):
    def of(self, group: Mapping[str, Any]) -> Tracer:
        return self[group[MEMBER] if len(self) > 1 else 0]

    @property
    def name(self) -> str:
        return " or ".join(dict.fromkeys(tracer.rule.name for tracer in self))

    @property
    def keep_derivatives(self) -> bool:
        return any(tracer.rule.defaults.get("differentiable") for tracer in self)

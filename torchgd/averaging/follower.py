"""Moving tensors towards others: a rule on the engine, whose "gradient" is the other tensor."""

from functools import cache
from typing import Any

from torchgd.compiler.tracer import Tracer
from torchgd.compiler.tracers import Tracers
from torchgd.language import Group, State, Value
from torchgd.language.rule import Rule, RuleFunction
from torchgd.ops import lerp
from torchgd.runtime.engine import Engine, States
from torchgd.runtime.slot import Groups


def follow(average: Value, source: Value, state: State, group: Group) -> Value:
    return lerp(average, source, group.share)


class Follower(Engine):
    """An engine whose parameters are averages. Its groups have the option `share`."""

    given: list[Any]

    def __init__(self, rule: RuleFunction = follow) -> None:
        super().__init__(_tracers(rule), None, None)
        self.given = []

    def move(
        self, groups: Groups, sources: list[Any], states: States, inputs: dict[str, Any]
    ) -> None:
        """`sources` has a tensor for each average, or None to leave it alone."""
        with self._lock:
            self.given[:] = sources
            try:
                self.step(groups, states, inputs)
            finally:
                self.given.clear()


@cache
def _tracers(function: RuleFunction) -> Tracers:
    rule = Rule("the average", function, {"share": 0.0}, False, False, lambda *_: None)
    return Tracers([Tracer(rule)])

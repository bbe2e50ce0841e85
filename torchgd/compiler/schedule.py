"""The figures of a step, which all programs share, and the order in which they become known."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from torchgd.compiler.code import walk
from torchgd.compiler.program import Program
from torchgd.language.rule import RuleError
from torchgd.language.values import Value


class Schedule(NamedTuple):
    """The layout of one float64 vector: the inputs, then each round's totals."""

    inputs: tuple[str, ...]
    rounds: tuple[tuple[str, ...], ...]

    @classmethod
    def of(cls, programs: Iterable[Program]) -> "Schedule":
        programs = list(programs)
        results = [v for p in programs for v in (*p.stores, *p.starts, p.skip)]
        results += [value for p in programs for _, value in p.shared]
        needed = read_by(results)
        for report in (report for p in programs for report in p.reports.values()):
            if (behind := read_by([report])) & needed:
                needed |= behind

        terms = dict[str, list[Value]]()
        rounds = dict[str, int]()

        def round_of(name: str, waiting: tuple[str, ...] = ()) -> int:
            if name in waiting:
                raise RuleError("the groups' rules take their totals in contrary orders")
            if name not in rounds:
                terms[name] = [term for p in programs if (term := p.totals.get(name)) is not None]
                earlier = (round_of(other, (*waiting, name)) for other in read_by(terms[name]))
                rounds[name] = 1 + max(earlier, default=-1)
            return rounds[name]

        count = 1 + max(map(round_of, needed), default=-1)
        inputs = read_by([*results, *(term for some in terms.values() for term in some)], "input")
        by_round = (sorted(name for name in rounds if rounds[name] == r) for r in range(count))
        return cls(tuple(sorted(inputs)), tuple(map(tuple, by_round)))

    @property
    def size(self) -> int:
        return len(self.inputs) + sum(map(len, self.rounds))

    def span(self, round_: int) -> slice:
        start = len(self.inputs) + sum(map(len, self.rounds[:round_]))
        return slice(start, start + len(self.rounds[round_]))

    def position(self, figure: Value) -> int:
        """Raises KeyError for an input or a total that this step does not have."""
        return _positions(self)[figure.op, figure.detail]


def read_by(roots: Iterable[Value], op: str = "total") -> set[str]:
    return {value.detail for value in walk(roots) if value.op == op}


@cache
def _positions(schedule: Schedule) -> dict[tuple[str, str], int]:
    totals = (("total", name) for names in schedule.rounds for name in names)
    figures = [*(("input", name) for name in schedule.inputs), *totals]
    return {figure: position for position, figure in enumerate(figures)}

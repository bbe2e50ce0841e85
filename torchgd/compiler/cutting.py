"""Cuts a program's graph into stages, at its reductions and wherever domains meet.

Later sweeps recompute what earlier ones computed, and only the last ones write. So state moves
exactly once, and a step that is skipped or refused has changed nothing.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from torchgd.compiler import codecs
from torchgd.compiler.code import REDUCTIONS, Rewriter, walk, with_args
from torchgd.compiler.program import Program
from torchgd.compiler.schedule import Schedule
from torchgd.compiler.stages import Call, Combine, Pipeline, Share, Stage, Sweep, Work
from torchgd.language.domains import COLUMNS, ELEMENT, LEADING, ROWS, STEP, TENSOR
from torchgd.language.values import Value, cast


@dataclass
class Task:
    """An effect that fills a column."""

    effect: Value
    axes: int
    along: int = 0
    then: Combine | Call | None = None
    turn: tuple[int, int] | None = None  # its round, and minus its distance from that round's end


def cut(program: Program, schedule: Schedule) -> Pipeline:
    return Cutter(program, schedule).pipeline


def with_figures(value: Value, schedule: Schedule) -> Value:
    """Read an input or a total from the step's figures."""
    if value.op not in ("input", "total"):
        return value
    return Value("figure", value.dtype, detail=schedule.position(value), domain=STEP)


class Cutter:
    def __init__(self, program: Program, schedule: Schedule) -> None:
        self.pipeline, self._schedule = Pipeline(program.width), schedule
        self._tasks: dict[int, Task] = {}  # by column, each after those that it reads
        self._differentiable = program.differentiable
        self._arrays: dict[int, tuple[Value, Value]] = {}
        lower, last = Rewriter(self._lower), len(schedule.rounds)

        for round_, names in enumerate(schedule.rounds):
            for position, name in enumerate(names, schedule.span(round_).start):
                if (term := program.totals.get(name)) is not None:
                    self._add_share(lower(term), position, round_)
        stores, starts = list(map(lower, program.stores)), list(map(lower, program.starts))
        for entry, value in program.shared:
            column = self.pipeline.shared[entry.name] = self._add_work(torch.float64, 0)
            stores.append(Value("store", value.dtype, lower(value), detail=column, domain=TENSOR))
        self._place([*stores, *starts], (last, 0))
        for task in reversed(self._tasks.values()):
            self._place([task.effect], task.turn)
        self.pipeline.rounds = [self._stages(round_) for round_ in range(last + 1)]

        # From fine to coarse, since a finer value may read coarser state but not the reverse.
        skip = None if program.skip.op == "constant" else lower(program.skip)
        self.pipeline.starts = [Sweep(ELEMENT, starts, skip=skip)] if starts else []
        for axes in (ELEMENT, LEADING | ROWS, LEADING | COLUMNS):
            if effects := [store for store in stores if store.axes == axes]:
                self.pipeline.writes.append(Sweep(axes, effects, skip=skip))
        self.pipeline.writes[-1].effects += [store for store in stores if not store.axes]

    def _lower(self, value: Value) -> Value:
        if value.op == "size":
            self.pipeline.sizes[column := self.pipeline.add_column()] = value.detail
            return Value("field", torch.float64, detail=column, domain=TENSOR)
        swept = (
            Value(value.op, value.dtype, *value.args).axes if value.op in REDUCTIONS else value.axes
        )
        value = with_args(value, *(self._widen(arg, swept) for arg in value.args))
        if value.op in REDUCTIONS:
            column = self._add_work(torch.float64, value.axes)
            effect = Value(
                value.op, value.dtype, *value.args, detail=(column, self.pipeline.add_column())
            )
            along = value.detail if value.axes else 0
            self._tasks[column] = Task(
                effect, swept, along, Combine(column, value.op, value.detail)
            )
            return Value("load", value.dtype, detail=column, domain=value.domain, real=value.real)
        if value.op == "matrix":
            return self._call(value)
        return with_figures(value, self._schedule)

    def _widen(self, value: Value, axes: int) -> Value:
        """A row's or column's value is computed once, into an array that finer sweeps read."""
        if not value.axes or value.axes == axes:
            return value
        if axes & ~value.axes == ROWS | COLUMNS:
            value = self._widen(value, LEADING | ROWS)
        array = self._array(cast(value, torch.float32) if value.dtype == torch.bool else value)
        detail = array.detail, axes & ~value.axes
        gather = Value("gather", array.dtype, detail=detail, domain=axes, real=value.real)
        return cast(gather, value.dtype)

    def _array(self, value: Value) -> Value:
        if value.op == "load":
            return value
        if id(value) not in self._arrays:
            column = self._add_work(value.dtype, value.axes)
            self._tasks[column] = Task(
                Value("store", value.dtype, value, detail=column), value.axes
            )
            load = Value("load", value.dtype, detail=column, domain=value.axes, real=value.real)
            self._arrays[id(value)] = value, load
        return self._arrays[id(value)][1]

    def _call(self, value: Value) -> Value:
        function, options, dtype = value.detail
        [x], column = value.args, self._add_work(dtype, ELEMENT)
        stored = cast(x, dtype) if self._differentiable else codecs.round_to_nearest(x, dtype)
        effect = Value("store", stored.dtype, stored, detail=column)
        self._tasks[column] = Task(effect, ELEMENT, then=Call(column, function, options))
        return codecs.widen(
            Value("load", stored.dtype, detail=column, domain=ELEMENT, real=value.real)
        )

    def _add_share(self, term: Value, position: int, round_: int) -> None:
        column = self.pipeline.add_column()
        self.pipeline.shares[column] = Share(position, term.axes)
        terms = (
            term.args if term.axes else [Value("broadcast", term.dtype, *term.args, domain=ELEMENT)]
        )
        effect = Value("sum", term.dtype, *terms, detail=(column, column))
        self._tasks[column] = Task(effect, term.axes, turn=(round_, 0))

    def _add_work(self, dtype: torch.dtype, axes: int) -> int:
        self.pipeline.work[column := self.pipeline.add_column()] = Work(dtype, axes)
        return column

    def _place(self, readers: Iterable[Value], turn: tuple[int, int] | None) -> None:
        """Run what these read just before them: late tasks share sweeps more often."""
        assert turn is not None
        before = turn[0], turn[1] - 1
        for value in walk(readers):
            column = value.detail[0] if value.op == "gather" else value.detail
            if value.op in ("load", "gather") and (task := self._tasks.get(column)):
                task.turn = min(task.turn or before, before)

    def _stages(self, round_: int) -> list[Stage]:
        together = defaultdict[tuple[object, ...], list[Task]](list)
        for column, task in self._tasks.items():
            if task.turn and task.turn[0] == round_:
                # A sweep along an axis has a single reduction, and one that writes has none.
                kind = task.along and column, task.effect.op == "store"
                together[task.turn, task.axes, kind].append(task)
        stages: list[Stage] = []
        for _, tasks in sorted(together.items()):
            stages.append(Sweep(tasks[0].axes, [task.effect for task in tasks], tasks[0].along))
            stages += [task.then for task in tasks if task.then]
        return stages

"""A rule together with everything around it: scaling, clipping, skipping and storage."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch

from torchgd.engine import signals, storage
from torchgd.engine.code import Code, linearize, split
from torchgd.engine.graph import Level, Value, apply, cast, lift
from torchgd.engine.table import GRAD, IS_NEW, PARAM, SEED
from torchgd.engine.tracing import Entry, Group, Rule, State
from torchgd.ops import minimum, where

LOW_BITS = "low_bits"


class Formats(NamedTuple):
    """Real dtypes: a complex tensor counts as pairs of reals."""

    param: torch.dtype
    grad: torch.dtype
    state: torch.dtype
    counter: torch.dtype
    is_complex: bool = False


class Program:
    """One step of one parameter, for given formats and flags.

    `entries` lists the state that it needs, in the order of the table's columns after PARAM.
    """

    def __init__(
        self, rule: Rule, options: Mapping[str, Any], formats: Formats, guards: signals.Guards
    ) -> None:
        self.formats, self.entries = formats, list[Entry]()
        self._real = storage.arithmetic_dtype(formats.param)
        group = Group(options, rule.defaults)
        # Bit operations have no derivative, so a differentiable step rounds as torch does.
        self._plain_casts = bool(group._flag("differentiable"))
        self._effects: list[Value] = []
        self.skip = signals.skipped(guards)
        self._trace(rule, group, guards)
        self.reads = group._reads
        self.whole: Code = linearize([Value("keep", torch.bool, self.skip), *self._effects])
        used = {(instruction.op, instruction.detail) for instruction in self.whole}
        self.needs_norm = ("signal", signals.NARROW) in used
        self.needs_signals = self.needs_norm or guards.loss_scaled
        self.reads_is_new = ("field", IS_NEW) in used
        self.rounds_randomly = ("ramp", None) in used

    @cached_property
    def kernel_code(self) -> tuple[Code, Code]:
        return split(self.skip, self._effects)

    @property
    def width(self) -> int:
        return PARAM + 1 + len(self.entries)

    def _trace(self, rule: Rule, group: Group, guards: signals.Guards) -> None:
        formats = self.formats
        # The counter's column is fixed last, once it is known whether anything counts.
        counter = Value("load", formats.counter)
        self._step = cast(cast(cast(counter, torch.float64) + 1, formats.counter), torch.float64)

        p = storage.widen(weight := self._load(PARAM, formats.param))
        has_master = bool(group._flag("master_weights")) and self._can_have_master()
        if has_master:
            self.entries.append(Entry(LOW_BITS, torch.int16))
            p = storage.join_master(weight, self._load(PARAM + 1, torch.int16))

        g, norm = self._gradient(group, guards)
        is_new = Value("field", torch.int32, detail=IS_NEW) != 0
        given = {"step": self._step, "is_new": is_new, "grad_norm": norm}
        state = State(self._read, given, (formats.state, self._real, formats.counter))
        p = cast(rule.trace(p, g, state, group), self._real)

        if has_master:
            for column, part in enumerate(storage.split_master(p, formats.param), PARAM):
                self._effects.append(Value("store", part.dtype, part, detail=column))
        else:
            self._store(PARAM, formats.param, p)
        for column, entry in enumerate(self.entries, PARAM + 1):
            if (value := state._values.get(entry.name)) is not None:
                flushes = rule.flushes_state and entry.per_element
                self._store(column, entry.dtype, _flush(value, entry, group) if flushes else value)

        counts = any(i.op == "load" and i.detail is None for i in linearize(self._effects))
        if counts or rule.counts_steps:
            self.entries.append(Entry("step", formats.counter, per_element=False))
            counter.detail = self.width - 1
            self._store(counter.detail, formats.counter, self._step)

    def _can_have_master(self) -> bool:
        formats = self.formats
        return formats.param.itemsize == 2 and not (formats.is_complex or self._plain_casts)

    def _gradient(self, group: Group, guards: signals.Guards) -> tuple[Value, Value]:
        """The gradient as the rule is to see it, and the norm of all such gradients."""
        g, norm = storage.widen(self._load(GRAD, self.formats.grad)), signals.gradient_norm(guards)
        factor = 1 / signals.signal(signals.GRAD_SCALE) if guards.loss_scaled else lift(1)
        if (limit := group.get("max_grad_norm")) is not None:
            clip = minimum(limit / (norm + 1e-6), 1)  # as clip_grad_norm_
            factor, norm = factor * clip, norm * clip
        if factor.op != "constant":
            g = factor * g
        return (-g if group._flag("maximize") else g), norm

    def _read(self, entry: Entry) -> Value:
        self.entries.append(entry)
        if entry.per_element:
            return storage.widen(self._load(self.width - 1, entry.dtype))
        return cast(Value("load", entry.dtype, detail=self.width - 1), torch.float64)

    def _load(self, column: int, dtype: torch.dtype) -> Value:
        dtype = dtype if self._plain_casts else storage.carrier(dtype)
        return Value("load", dtype, detail=column, level=Level.ELEMENT, real=self._real)

    def _store(self, column: int, dtype: torch.dtype, value: Value) -> None:
        if value.level < Level.ELEMENT:
            value = where(self.skip, Value("load", dtype, detail=column), cast(value, dtype))
        elif self._plain_casts:
            value = cast(value, dtype)
        else:
            seed = Value("field", torch.int32, detail=SEED)
            noise = storage.rounding_noise(self._step, seed)
            value = storage.narrow(value, dtype, noise)
        self._effects.append(Value("store", value.dtype, value, detail=column))


def _flush(value: Value, entry: Entry, group: Group) -> Value:
    """A decaying average sticks at a subnormal number, and CPUs are slow with those."""
    if entry.wide or entry.dtype.itemsize == 2:  # stochastic rounding reaches zero by itself
        return value
    smallest, eps = lift(torch.finfo(entry.dtype).smallest_normal), group.get("eps")
    # Beside a smaller eps, the root of a subnormal number would show in the update.
    for part in eps if isinstance(eps, tuple) else [eps]:
        if isinstance(part, Value):
            smallest = where(part < 1e-10, 0, smallest)
    return apply("flush", value, smallest)


class Programs:
    """The programs traced so far for one rule."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self._traced: dict[tuple[Formats, signals.Guards], list[Program]] = {}

    def find(self, group: Mapping[str, Any], formats: Formats, guards: signals.Guards) -> Program:
        candidates = self._traced.setdefault((formats, guards), [])
        for program in candidates:
            if program.reads.numbers_of(group) is not None:
                return program
        candidates.append(Program(self.rule, group, formats, guards))
        return candidates[-1]

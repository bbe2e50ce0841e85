"""Finds the program for a parameter, and traces one when none fits."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from torchgd.compiler.codecs import parse_state_dtype
from torchgd.compiler.cutting import cut
from torchgd.compiler.program import Formats, Program
from torchgd.compiler.schedule import Schedule
from torchgd.compiler.stages import Pipeline
from torchgd.compiler.wrappers import Setting
from torchgd.language.rule import Rule

ANY_SHAPE = (2, 2)
MOST_DIMENSIONS = 5
FEWEST_FOR_8_BITS = 4096  # elements: biases and norms take little memory, and each weight counts


class Tracer:
    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self._pipelines: dict[tuple[Program, Schedule], Pipeline] = {}
        self._traced: dict[tuple[Formats, Setting], list[Program]] = {}

    def find(
        self,
        group: Mapping[str, Any],
        setting: Setting,
        shape: Sequence[int] = ANY_SHAPE,
        dtype: torch.dtype = torch.float32,
        state: Mapping[str, Any] | None = None,
        grad_dtype: torch.dtype | None = None,
        is_sparse: bool = False,
    ) -> Program:
        """The program for such a parameter, under which its state loses no precision."""
        real, state = dtype.to_real(), state or {}
        default = torch.float32 if real == torch.float16 else real  # fp16 moments would underflow
        step = state.get("step")
        counter = step.dtype if isinstance(step, Tensor) else torch.get_default_dtype()
        counter = counter if counter == torch.float64 else torch.float32
        asked = None if dtype.is_complex else parse_state_dtype(group.get("state_dtype"))
        grad = (grad_dtype or dtype).to_real()
        formats = Formats(real, grad, asked or default, counter, dtype.is_complex)
        if asked == torch.int8:
            # A sparse step takes rows, not blocks, and bit operations have no derivative.
            fits = prod(shape) >= FEWEST_FOR_8_BITS and not (
                is_sparse or group.get("differentiable")
            )
            formats = formats._replace(state=default, eight_bit=fits)
        program = self._find(group, shape, formats, setting)
        if asked is None and state:
            held = (state.get(e.name) for e in program.entries if e.axes and not e.wide)
            dtypes = {t.dtype.to_real() for t in held if isinstance(t, Tensor)} - {default}
            if (widest := reduce(torch.promote_types, dtypes, default)) != default:
                return self._find(group, shape, formats._replace(state=widest), setting)
        return program

    def typical(self, group: Mapping[str, Any], setting: Setting) -> list[Program]:
        """Programs that between them use every total that the group's parameters can.

        They do not depend on which gradients there are, nor on which parameters this process
        has, since every process must join the same sums.
        """
        shapes = (p.shape for p in group["params"] if p.requires_grad and not is_lazy(p))
        first = None
        if (shape := next(shapes, None)) is not None:
            first = self.find(group, setting, shape)
        else:
            with suppress(TypeError, ValueError):
                first = self.find(group, setting)
        if first and not first.shape_reads.is_read:
            return [first]
        found = (
            [first, *(self.find(group, setting, shape) for shape in set(shapes))] if first else []
        )
        for ndim in range(MOST_DIMENSIONS + 1):
            with suppress(TypeError, ValueError):  # the rule need not take every shape
                found.append(self.find(group, setting, (2,) * ndim))
        found = found or [self.find(group, setting)]  # which raises
        return list(dict.fromkeys(found))

    def pipeline(self, program: Program, schedule: Schedule) -> Pipeline:
        if (program, schedule) not in self._pipelines:
            self._pipelines[program, schedule] = cut(program, schedule)
        return self._pipelines[program, schedule]

    def _find(
        self, group: Mapping[str, Any], shape: Sequence[int], formats: Formats, setting: Setting
    ) -> Program:
        candidates = self._traced.setdefault((formats, setting), [])
        for program in reversed(candidates):
            if program.shape_reads.fits(shape) and program.reads.numbers_of(group) is not None:
                return program
        program = Program(self.rule, group, tuple(shape), formats, setting)
        if formats.eight_bit:  # only a trace shows what the state holds
            program = Program(self.rule, group, tuple(shape), formats, setting, program.narrowable)
        candidates.append(program)
        return program

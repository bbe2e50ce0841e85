"""Graphs as straight-line code, the form that backends read.

Besides arithmetic, code holds these instructions, each addressed by its `detail`:

    constant             a literal
    number, signal       an option of the tensor's group; a figure of the whole step
    field                an integer in the tensor's table row
    load, store          through an address in that row: an element, or a 0-dim state
    keep, coefficient    write and read what is computed once a tensor
    ramp                 its first argument, plus its second times the element's position
    flush                its first argument, or in a kernel 0 if that is smaller than its second
    sum                  add up over the elements
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import torch

from torchgd.engine.graph import Level, Value, cast
from torchgd.ops import where


class Instruction(NamedTuple):
    op: str
    dtype: torch.dtype
    args: tuple[int, ...]  # positions of earlier instructions
    detail: Any
    per_element: bool


Code: TypeAlias = tuple[Instruction, ...]


def linearize(effects: Iterable[Value], rewrite: Callable[[Value], Value] | None = None) -> Code:
    """Order the graph so that each distinct value is computed once, and every write comes last."""
    code: list[Instruction] = []
    seen: dict[int, int] = {}
    distinct: dict[str, int] = {}

    def emit(value: Value) -> int:
        args = tuple(map(visit, value.args))
        per_element = value.level == Level.ELEMENT
        instruction = Instruction(value.op, value.dtype, args, value.detail, per_element)
        position = distinct.setdefault(repr(instruction), len(code))  # repr tells 0.0 from -0.0
        if position == len(code):
            code.append(instruction)
        return position

    def visit(value: Value) -> int:
        if id(value) not in seen:
            alive.append(value)  # a freed value's id would be reused
            replacement = rewrite(value) if rewrite else value
            seen[id(value)] = emit(value) if replacement is value else visit(replacement)
        return seen[id(value)]

    alive = list(effects)
    writes = alive.copy()
    for effect in writes:
        visit(effect.args[0])
    for effect in writes:
        emit(effect)
    return tuple(code)


def single(value: Value) -> Code:
    """The code for one value, which its last instruction keeps."""
    return linearize([Value("keep", value.dtype, value)])


def expand(value: Value) -> Value:
    """Spell an operation in those that every compiler has."""
    match value.op, value.args:
        case "maximum", (a, b):
            return where((a > b) | (a != a), a, b)
        case "minimum", (a, b):
            return where((a < b) | (a != a), a, b)
        case "sign", (x,):
            return where(x > 0, 1, where(x < 0, -1, 0))
        case "flush", (x, smallest):
            return where(abs(x) < smallest, 0, x)
        case "lerp", (start, end, weight):
            near = abs(weight) < 0.5
            return where(near, start, end) + where(near, weight, weight - 1) * (end - start)
    return value


def split(skip: Value, effects: list[Value]) -> tuple[Code, Code]:
    """Return the code to run once a tensor and the code to run once an element.

    The first hands coefficients to the second. Coefficient 0 says whether to skip the step.
    """
    coefficients, positions = [skip], dict[str, int]()

    def hoist(value: Value) -> Value:
        if value.level == Level.ELEMENT or value.op in ("constant", "coefficient"):
            return expand(value)
        if value.op == "cast" and value.args[0].op == "coefficient":
            return value
        position = positions.setdefault(repr(single(value)), len(coefficients))
        if position == len(coefficients):
            coefficients.append(value)
        return Value("cast", value.dtype, Value("coefficient", torch.float64, detail=position))

    update = linearize((e for e in effects if e.level == Level.ELEMENT), hoist)
    keeps = [
        Value("keep", torch.float64, cast(coefficient, torch.float64), detail=position)
        for position, coefficient in enumerate(coefficients)
    ]
    return linearize([*keeps, *(e for e in effects if e.level < Level.ELEMENT)], expand), update


def count(code: Code, op: str) -> int:
    return sum(instruction.op == op for instruction in code)

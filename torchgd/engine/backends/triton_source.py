"""Code as a Triton function."""

import hashlib
import linecache
import math
from functools import cache
from typing import Any, Literal, TypeAlias

import torch
import triton
import triton.language as tl

from torchgd.engine.code import Code, Instruction

# A lane is a tensor, an element of a whole and aligned block, or an element of any other block.
Lanes: TypeAlias = Literal["tensors", "whole", "masked"]

INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "shl": "<<", "shr": ">>"},
    **{"and": "&", "or": "|", "xor": "^"},
    **{"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
}
# Every value spans the lanes, because the interpreter mistypes a comparison that it broadcasts.
TEMPLATES = {op: f"{{0}} {symbol} {{1}}" for op, symbol in INFIX.items()} | {
    "constant": "tl.full(lanes.shape, {detail}, {dtype})",
    "signal": "tl.broadcast_to(tl.load(signals + {detail}), lanes.shape)",
    "number": "tl.load(numbers + {detail}{masked})",
    "field": "tl.load(row + {detail}{masked}).to({dtype})",
    "keep": "tl.store(scratch + {detail}, {0}{mask})",
    "coefficient": "tl.broadcast_to(tl.load(scratch + {detail}), lanes.shape)",
    "ramp": "{0} + {1} * (start.to({dtype}) + lanes)",
    "load": "tl.load({pointer}{masked})",
    "store": "tl.store({pointer}, {0}{mask})",
    "sum": "tl.store(scratch + {detail}, tl.sum({0}))",
    "cast": "{0}.to({dtype})",
    "bitcast": "{0}.to({dtype}, bitcast=True)",
    "where": "tl.where({0}, {1}, {2})",
    "neg": "{0} * -1",  # Triton's -x is 0 - x, which loses the sign of zero
    "abs": "tl.abs({0})",
    "floor": "tl.floor({0})",
    "sqrt": "tl.sqrt({0})",
    "exp": "tl.exp({0}.to(tl.float64)).to({dtype})",
    "log": "tl.log({0}.to(tl.float64)).to({dtype})",
    "pow": "power({0}.to(tl.float64), {1}.to(tl.float64)).to({dtype})",
}
# In float32 Triton's plain forms are approximations.
FLOAT32_TEMPLATES = TEMPLATES | {"sqrt": "tl.sqrt_rn({0})", "div": "tl.div_rn({0}, {1})"}

ADDRESS = "tl.load(row + {detail}{masked}).to(tl.pointer_type({dtype}))"
ELEMENT = "tl.load(row + {detail}).to(tl.pointer_type({dtype}))"
POINTERS = {
    "tensors": ADDRESS,
    "whole": f"tl.multiple_of({ELEMENT}, 16) + start + lanes",
    "masked": f"{ELEMENT} + start + lanes",
}


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """`pow` from functions that Triton's interpreter has too."""
    magnitude = tl.exp(exponent * tl.log(tl.abs(base)))
    is_odd = tl.floor(exponent * 0.5) * 2 != exponent
    if_negative = tl.where(is_odd, -magnitude, magnitude)
    if_negative = tl.where(tl.floor(exponent) == exponent, if_negative, float("nan"))
    result = tl.where(base < 0, if_negative, magnitude)
    return tl.where((exponent == 0) | (base == 1), 1.0, result)


@cache
def lower(code: Code, lanes: Lanes) -> Any:
    lines = [_line(position, instruction, lanes) for position, instruction in enumerate(code)]
    source = "\n    ".join(["def run(row, numbers, signals, scratch, start, lanes, mask):", *lines])
    name = f"run_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    source = source.replace("run", name, 1) + "\n"
    # Triton compiles a function from its text, which it looks up as a traceback would.
    filename = f"<torchgd {name}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": __name__, "tl": tl, "power": power}
    exec(compile(source, filename, "exec"), namespace)
    return triton.jit(namespace[name])


def _line(position: int, instruction: Instruction, lanes: Lanes) -> str:
    op, dtype, args, detail, _ = instruction
    mask = "" if lanes == "whole" else ", mask=mask"
    fields = {
        "detail": repr(detail) if math.isfinite(detail or 0) else f"float('{detail}')",
        "dtype": "tl.int1" if dtype == torch.bool else str(dtype).replace("torch", "tl"),
        "mask": mask,
        "masked": mask and f"{mask}, other=0",
    }
    template = (FLOAT32_TEMPLATES if dtype == torch.float32 else TEMPLATES)[op]
    names = [f"v{arg}" for arg in args]
    expression = template.format(*names, pointer=POINTERS[lanes].format(**fields), **fields)
    return expression if op in ("store", "keep", "sum") else f"v{position} = {expression}"

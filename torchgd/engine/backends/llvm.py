"""Code as LLVM instructions, for Numba to inline, vectorise and compile.

Numba's own arithmetic would widen float32 and int32 at every literal, and it has no float16.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from torchgd.engine.code import Code, Instruction

intrinsic: Any = extending.intrinsic  # its type stubs keep the context argument in the signature

SUM_BLOCK = 512  # few enough terms to add up in float32; the blocks add up in float64

WORD, DOUBLE = ir.IntType(64), ir.DoubleType()
TYPES = {
    torch.float64: DOUBLE,
    torch.float32: ir.FloatType(),
    torch.float16: ir.HalfType(),
    torch.int32: ir.IntType(32),
    torch.int16: ir.IntType(16),
    torch.bool: ir.IntType(1),
}
FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
INTEGER_OPS = {"and": "and_", "or": "or_", "shr": "ashr", "where": "select"}
FUNCTIONS = {"abs": "fabs"} | {name: name for name in ("sqrt", "floor", "pow", "exp", "log")}
PREDICATES = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


@intrinsic
def words(_: Any, address: Any) -> Any:
    """The int64 array at an address."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.inttoptr(args[0], WORD.as_pointer())

    return types.CPointer(types.int64)(types.int64), emit


@intrinsic
def take_next(_: Any, counters: Any, position: Any, amount: Any) -> Any:
    """Atomically add to a counter and return what it held."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.atomic_rmw("add", builder.gep(args[0], [args[1]]), args[2], "monotonic")

    return types.int64(counters, types.int64, types.int64), emit


def lower(code: Code) -> Any:
    """Return `run(row, numbers, signals, scratch, start, stop)`: four addresses and a range."""

    @intrinsic
    def run(
        _: Any, row: Any, numbers: Any, signals: Any, scratch: Any, start: Any, stop: Any
    ) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
            Emitter(builder, *args[:4]).run(code, *args[4:])

        return types.void(*[types.int64] * 6), emit

    return run


class Emitter:
    def __init__(
        self,
        builder: ir.IRBuilder,
        row: ir.Value,
        numbers: ir.Value,
        signals: ir.Value,
        scratch: ir.Value,
    ) -> None:
        self.builder, self.row, self.scratch = builder, row, scratch
        self.arrays = {"number": numbers, "signal": signals, "coefficient": scratch}

    def run(self, code: Code, start: ir.Value, stop: ir.Value) -> None:
        builder, self.code, self.values = self.builder, code, dict[int, ir.Value]()
        # Read before the loop: LLVM cannot know that its stores leave the table alone.
        self.addresses = {
            i.detail: builder.load(self.pointer(self.row, WORD, WORD(i.detail)))
            for i in code
            if i.op in ("load", "store")
        }
        self.emit(per_element=False, index=WORD(0))
        sums = [i for i in code if i.op == "sum"]
        if not sums:
            self.loop(start, stop)
            return
        with cgutils.for_range_slice(builder, start, stop, WORD(SUM_BLOCK)) as (first, _):
            end = builder.add(first, WORD(SUM_BLOCK))
            self.loop(first, builder.select(builder.icmp_signed("<", end, stop), end, stop))
            for instruction in sums:
                total = self.pointer(self.scratch, DOUBLE, WORD(instruction.detail))
                block = self.cast(builder.load(self.running[instruction]), DOUBLE)
                builder.store(builder.fadd(builder.load(total), block), total)

    def loop(self, start: ir.Value, stop: ir.Value) -> None:
        builder, self.running = self.builder, dict[Instruction, ir.Value]()
        for instruction in self.code:
            if instruction.op == "sum":
                initial = TYPES[instruction.dtype](0)
                self.running[instruction] = cgutils.alloca_once_value(builder, initial)
            elif instruction.op == "ramp":
                first, rise = (self.values[arg] for arg in instruction.args)
                initial = builder.add(first, builder.mul(rise, builder.trunc(start, rise.type)))
                self.running[instruction] = cgutils.alloca_once_value(builder, initial)
        with cgutils.for_range_slice(builder, start, stop, WORD(1)) as (index, _):
            self.emit(per_element=True, index=index)

    def emit(self, per_element: bool, index: ir.Value) -> None:
        for position, instruction in enumerate(self.code):
            if instruction.per_element == per_element:
                args = [self.values[arg] for arg in instruction.args]
                self.values[position] = self.instruction(instruction, args, index)

    def pointer(self, address: ir.Value, element: ir.Type, index: ir.Value) -> ir.Value:
        array = self.builder.inttoptr(address, element.as_pointer())
        return self.builder.gep(array, [index], inbounds=True)

    def instruction(self, instruction: Instruction, args: list[ir.Value], index: ir.Value) -> Any:
        builder, result = self.builder, TYPES[instruction.dtype]
        op, detail = instruction.op, instruction.detail
        match op:
            case "constant":
                return result(detail)
            case "number" | "signal" | "coefficient":
                return builder.load(self.pointer(self.arrays[op], DOUBLE, WORD(detail)))
            case "field":
                cell = self.pointer(self.row, WORD, WORD(detail))
                return builder.trunc(builder.load(cell), result)
            case "ramp":
                height = builder.load(self.running[instruction])
                builder.store(builder.add(height, args[1]), self.running[instruction])
                return height
            case "load":
                return builder.load(self.pointer(self.addresses[detail], result, index))
            case "store":
                return builder.store(args[0], self.pointer(self.addresses[detail], result, index))
            case "keep":
                return builder.store(args[0], self.pointer(self.scratch, DOUBLE, WORD(detail)))
            case "sum":
                total = self.running[instruction]
                added = builder.fadd(builder.load(total), args[0], flags=["reassoc", "contract"])
                return builder.store(added, total)
            case "bitcast":
                return builder.bitcast(args[0], result)
            case "cast":
                return self.cast(args[0], result)
        return self.arithmetic(op, args)

    def arithmetic(self, op: str, args: list[ir.Value]) -> ir.Value:
        builder, operand = self.builder, args[-1].type
        is_integer = isinstance(operand, ir.IntType)
        if op in PREDICATES:
            is_true_for_nan = op == "ne"
            floating = builder.fcmp_unordered if is_true_for_nan else builder.fcmp_ordered
            return (builder.icmp_signed if is_integer else floating)(PREDICATES[op], *args)
        if op in FUNCTIONS:
            signature = ir.FunctionType(operand, [operand] * len(args))
            name = f"llvm.{FUNCTIONS[op]}"
            return builder.call(builder.module.declare_intrinsic(name, [operand], signature), args)
        if op in FLOAT_OPS and not is_integer:
            return getattr(builder, FLOAT_OPS[op])(*args)
        return getattr(builder, INTEGER_OPS.get(op, op))(*args)

    def cast(self, value: ir.Value, target: ir.Type) -> ir.Value:
        builder, source = self.builder, value.type
        if target == TYPES[torch.bool]:
            return builder.fcmp_unordered("!=", value, source(0))
        if isinstance(source, ir.IntType) and isinstance(target, ir.IntType):
            return (builder.sext if source.width < target.width else builder.trunc)(value, target)
        if isinstance(source, ir.IntType):
            return (builder.uitofp if source.width == 1 else builder.sitofp)(value, target)
        if isinstance(target, ir.IntType):
            return builder.fptosi(value, target)
        by_width = [ir.HalfType(), ir.FloatType(), DOUBLE]
        widens = by_width.index(source) < by_width.index(target)
        return (builder.fpext if widens else builder.fptrunc)(value, target)

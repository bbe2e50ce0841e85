"""How values are held in tensors. Conversions are graphs, so all backends give the same bits."""

from typing import Any, Protocol

import torch
from torch import bfloat16, float16, float32, int8, int16, int32

from torchgd.language.domains import ELEMENT, TENSOR
from torchgd.language.values import Value, bitcast, cast
from torchgd.ops import maximum, minimum, where

FORMATS = {torch.float64, float32, bfloat16, float16}
STATE_DTYPES = {"float32": float32, "bfloat16": bfloat16, "int8": int8}
LOW_BITS = "low_bits"
SCALES = "_scales"  # ends the name of an 8-bit entry's companion

SIGN, EXPONENT = -0x80000000, 0x7F800000
SMALLEST_NORMAL_FP16 = 2.0**-14
SMALLEST_NORMAL_BITS = 0x00800000
DROPPED = 20  # the bits of a float32 that 8-bit state leaves out; what remains is a level
INF_LEVEL = EXPONENT >> DROPPED


class Codec(Protocol):
    carrier: torch.dtype  # the type in which a kernel loads and stores the tensor itself
    companions: dict[str, torch.dtype]  # the entries of state that hold the rest of the value

    def decode(self, stored: Value, *companions: Value) -> Value: ...

    def encode(self, value: Value, noise: Value) -> tuple[Value, ...]: ...


def choose(dtype: torch.dtype, *, differentiable: bool, master: bool = False) -> Codec:
    # Bit operations have no derivative, so a differentiable step rounds as torch does.
    if dtype.itemsize > 2 or differentiable:
        return Plain(dtype)
    return Master(dtype) if master else Stochastic(dtype)


def round_to_nearest(value: Value, dtype: torch.dtype) -> Value:
    """The value as a kernel stores it in a tensor of this dtype. `widen` reads it back."""
    return _upper_half(cast(value, float32), 0x8000) if dtype == bfloat16 else cast(value, dtype)


def widen(stored: Value) -> Value:
    if stored.dtype == int16:
        stored = bitcast(cast(stored, int32) << 16, float32)
    return cast(stored, stored.real)


class Plain:
    def __init__(self, dtype: torch.dtype) -> None:
        self.carrier, self.companions = dtype, dict[str, torch.dtype]()

    def decode(self, stored: Value, *_: Value) -> Value:
        return cast(stored, stored.real)

    def encode(self, value: Value, noise: Value) -> tuple[Value, ...]:
        return (cast(value, self.carrier),)


class Stochastic:
    """16 bits, rounded up as often as keeps the mean."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.carrier = int16 if dtype == bfloat16 else dtype
        self.companions: dict[str, torch.dtype] = {}

    def decode(self, stored: Value, *_: Value) -> Value:
        return widen(stored)

    def encode(self, value: Value, noise: Value) -> tuple[Value, ...]:
        value = cast(value, float32)
        if self.carrier == int16:
            return (_upper_half(value, noise),)
        # Moved into the lowest normal binade, a subnormal loses the same 13 bits as the rest.
        shift = where(abs(value) < SMALLEST_NORMAL_FP16, SMALLEST_NORMAL_FP16, 0)
        rounded = (bitcast(abs(value) + shift, int32) + (noise >> 3)) & -0x2000
        signed = bitcast(bitcast(rounded, float32) - shift, int32) | (bitcast(value, int32) & SIGN)
        return (cast(where(value != value, value, bitcast(signed, float32)), float16),)


class Master:
    """The nearest 16-bit weight, and an int16 with what that leaves out."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.carrier, self.companions = Stochastic(dtype).carrier, {LOW_BITS: int16}

    def decode(self, stored: Value, *companions: Value) -> Value:
        """Low bits that belong to an overwritten weight never move the new one."""
        coarse, low = widen(stored), cast(companions[0], int32)
        if self.carrier == int16:
            exact = bitcast(bitcast(coarse, int32) + low, float32)
            return where(exact != exact, coarse, exact)
        exact = coarse + cast(low, float32) * _fp16_grain(stored)
        return where(widen(cast(exact, float16)) == coarse, exact, coarse)

    def encode(self, value: Value, noise: Value) -> tuple[Value, ...]:
        if self.carrier == int16:
            return _upper_half(value, 0x8000), cast(bitcast(value, int32), int16)
        weight = cast(value, float16)
        inverse_grain = bitcast(0x7F000000 - bitcast(_fp16_grain(weight), int32), float32)
        rest = (value - widen(weight)) * inverse_grain
        return weight, cast(cast(where(abs(rest) < 0x8000, rest, 0), int32), int16)


class Blockwise:
    """8 bits: a float32's exponent and three more bits, counted down from the top of its block.

    A block's scale is twice its top level, plus 1 if it has a negative value. Such a block spends a
    bit on signs, and what lies below its 15 binades becomes zero. Any other has 31 binades, and
    rounds up to the lowest, because a rule may divide by it. Code 0 is zero, and the two highest
    are inf and NaN. The levels are the same under any top, so a value that rests is not rounded
    again.
    """

    carrier = int8

    def __init__(self, name: str) -> None:
        self.companions = {name + SCALES: int32}

    def decode(self, stored: Value, *companions: Value) -> Value:
        code, (nan, base) = cast(stored, int32), self._range(companions[0])
        size = code & nan
        level = size + where(size < nan - 1, base, INF_LEVEL + 1 - nan)
        bits = where(size == 0, 0, level << DROPPED) | (code & (companions[0] << 31))
        return cast(bitcast(bits, float32), stored.real)

    def encode(self, value: Value, noise: Value) -> tuple[Value, ...]:
        value = cast(value, float32)
        bits = bitcast(value, int32)
        size = bits & ~SIGN
        # Each sum overflows for what must not count: sizes above the last level, and NaN.
        room = ~SIGN - ((INF_LEVEL - 1) << DROPPED)
        largest = maximum(Value("block_max", int32, size + room), room) - room
        negative = Value("block_max", int32, bits + (SIGN + SMALLEST_NORMAL_BITS - 1))
        is_signed = minimum(maximum(negative, 0) >> 23, 1)
        top = (largest + ((1 << DROPPED) - 1)) >> DROPPED
        nan, base = self._range(scale := (top << 1) | is_signed)

        level = (size + (noise << (DROPPED - 16))) >> DROPPED
        code = minimum(maximum(level - base, 1 - is_signed), nan - 1)
        code = where(size < SMALLEST_NORMAL_BITS, 0, code) | ((bits >> 24) & (255 - nan))
        return cast(where(value != value, -1, code), int8), scale

    @staticmethod
    def _range(scale: Value) -> tuple[Value, Value]:
        """A block's highest code, and what turns its finite codes into levels."""
        nan = 255 - ((scale & 1) << 7)
        return nan, (scale >> 1) - (nan - 2)


def parse_state_dtype(option: Any) -> torch.dtype | None:
    is_name = isinstance(option, str)
    dtype: Any = STATE_DTYPES.get(option.removeprefix("torch."), option) if is_name else option
    if dtype is not None and dtype not in STATE_DTYPES.values():
        raise ValueError(
            f"state_dtype must be torch.float32, torch.bfloat16 or torch.int8, not {option!r}"
        )
    return dtype


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, float32)


def rounding_noise(step: Value, seed: Value) -> Value:
    """16 random bits for an element, from what replicas and resumed runs share.

    Multiply-add-shift with fresh factors: uniform for each element, independent from step to
    step, and one addition an element. The gradient's checksum keeps the factors fresh where the
    step count repeats. A weight and its state share the bits; each rounding is still unbiased.
    """
    salt = Value("checksum", int32, domain=TENSOR)
    key = _scramble(_scramble(cast(step, int32) + salt) + seed)
    ramp = Value("ramp", int32, _scramble(key + 1), key | 1, domain=ELEMENT, real=float32)
    return (ramp >> 16) & 0xFFFF


def _upper_half(value: Value, carry: Value | int) -> Value:
    # Adding to a NaN's payload could turn it into a number. All ones is a NaN too.
    return cast(where(value != value, -1, bitcast(value, int32) + carry) >> 16, int16)


def _fp16_grain(weight: Value) -> Value:
    """2⁻¹⁵ of the gap between this fp16 number and the next."""
    binade = bitcast(bitcast(widen(weight), int32) & EXPONENT, float32)
    return where(binade > SMALLEST_NORMAL_FP16, binade, SMALLEST_NORMAL_FP16) * 2.0**-25


def _scramble(x: Value) -> Value:
    """The finaliser of MurmurHash3: every input bit reaches every output bit."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * -0x7A143595
    x = (x ^ ((x >> 13) & 0x7FFFF)) * -0x3D4D51CB
    return x ^ ((x >> 16) & 0xFFFF)

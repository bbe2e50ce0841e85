"""How a value is read from and written to each floating-point format.

The conversions are graphs like the rules, so every backend runs the same bit operations.
"""

from typing import Any

import torch
from torch import bfloat16, float16, float32, int16, int32

from torchgd.engine.graph import Level, Value, bitcast, cast
from torchgd.ops import where

FORMATS = {torch.float64, float32, bfloat16, float16}
STATE_DTYPES = {"float32": float32, "bfloat16": bfloat16}

SIGN, EXPONENT = -0x80000000, 0x7F800000
SMALLEST_NORMAL_FP16 = 2.0**-14


def parse_state_dtype(option: Any) -> torch.dtype | None:
    is_name = isinstance(option, str)
    dtype: Any = STATE_DTYPES.get(option.removeprefix("torch."), option) if is_name else option
    if dtype is not None and dtype not in STATE_DTYPES.values():
        raise ValueError(f"state_dtype must be torch.float32 or torch.bfloat16, not {option!r}")
    return dtype


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, float32)


def carrier(dtype: torch.dtype) -> torch.dtype:
    """The type that a kernel loads and stores for a tensor of this dtype."""
    return int16 if dtype == bfloat16 else dtype


def widen(stored: Value) -> Value:
    if stored.dtype == int16:
        stored = bitcast(cast(stored, int32) << 16, float32)
    return cast(stored, stored.real)


def narrow(value: Value, dtype: torch.dtype, noise: Value) -> Value:
    """Round to `dtype`. To 16 bits, round up as often as keeps the mean."""
    if dtype == bfloat16:
        return _upper_half(cast(value, float32), noise)
    if dtype == float16:
        # Moved into the lowest normal binade, a subnormal loses the same 13 bits as the rest.
        shift = where(abs(value) < SMALLEST_NORMAL_FP16, SMALLEST_NORMAL_FP16, 0)
        rounded = (bitcast(abs(value) + shift, int32) + (noise >> 3)) & -0x2000
        signed = bitcast(bitcast(rounded, float32) - shift, int32) | (bitcast(value, int32) & SIGN)
        return cast(where(value != value, value, bitcast(signed, float32)), float16)
    return cast(value, dtype)


def split_master(value: Value, dtype: torch.dtype) -> tuple[Value, Value]:
    """Return the nearest 16-bit weight and an int16 with what that leaves out."""
    if dtype == bfloat16:
        return _upper_half(value, 0x8000), cast(bitcast(value, int32), int16)
    weight = cast(value, float16)
    inverse_grain = bitcast(0x7F000000 - bitcast(_fp16_grain(weight), int32), float32)
    rest = (value - widen(weight)) * inverse_grain
    return weight, cast(cast(where(abs(rest) < 0x8000, rest, 0), int32), int16)


def join_master(weight: Value, low_bits: Value) -> Value:
    """Undo `split_master`. Low bits that belong to an overwritten weight never move the new one."""
    coarse, low = widen(weight), cast(low_bits, int32)
    if weight.dtype == int16:
        exact = bitcast(bitcast(coarse, int32) + low, float32)
        return where(exact != exact, coarse, exact)
    exact = coarse + cast(low, float32) * _fp16_grain(weight)
    return where(widen(cast(exact, float16)) == coarse, exact, coarse)


def rounding_noise(step: Value, seed: Value) -> Value:
    """16 random bits that depend only on the step, the parameter and the element.

    Multiply-add-shift with fresh factors: uniform for each element, independent from step to
    step, and one addition an element. A weight and its state share the bits; each rounding
    is unbiased all the same.
    """
    key = _scramble(_scramble(cast(step, int32)) + cast(seed, int32))
    ramp = Value("ramp", int32, _scramble(key + 1), key | 1, level=Level.ELEMENT, real=float32)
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

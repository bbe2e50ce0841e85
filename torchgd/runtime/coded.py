"""8-bit state outside a step: into it, out of it, and from one memory order to another."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchgd.backends import memory
from torchgd.backends.eager.blocks import Blocks
from torchgd.backends.eager.calls import Calls, Extent
from torchgd.backends.eager.scalars import Scalars
from torchgd.backends.memory import Layout
from torchgd.compiler.code import linearize
from torchgd.compiler.codecs import SCALES, Blockwise
from torchgd.compiler.program import Program
from torchgd.language.domains import BLOCK, BLOCK_SIZE, ELEMENT
from torchgd.language.state import Entry
from torchgd.language.values import Value, cast
from torchgd.runtime import sharding
from torchgd.runtime.state import allocate, check_entry, layout_of

# What the blocks were cut from: the dimensions from the outermost in memory, and then the number
# of shards along each. Strides would not do, since not every kind of checkpoint keeps them.
BLOCK_LAYOUT = "block_layout"
SPENT = -1  # the scales of an entry that has been widened
PORTION = 1 << 20  # elements at a time, which bounds the temporaries


def is_coded(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.int8


def marked(state: Mapping[str, Any]) -> dict[str, Any]:
    """The state for a checkpoint, whose codes end in one more dimension, of size 1.

    Loaders cast between dtypes without a word, but refuse another shape. So codes are never taken
    for values, nor values for codes.
    """
    state, keys = {**state, **unmarked(state)}, _with_scales(state)
    codes = {key: state[key].unsqueeze(-1) for key in keys if is_coded(state[key])}
    # What is left of entries that have since been widened.
    stale = {key + SCALES for key in keys if key not in codes} | (
        set() if codes else {BLOCK_LAYOUT}
    )
    return {key: value for key, value in (state | codes).items() if key not in stale}


def unmarked(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """The entries that `marked` has changed, as they were. ZeRO assigns a checkpoint's directly."""
    if not isinstance(record := state.get(BLOCK_LAYOUT), Tensor):
        return {}
    ndim = record.numel() // 2
    return {k: v.squeeze(-1) for k, v in state.items() if is_coded(v) and v.shape[ndim:] == (1,)}


def decoded(state: Mapping[str, Any], key: str) -> Tensor:
    """An entry's values: in float32 if it has 8 bits, and otherwise the entry itself."""
    if not is_coded(codes := state[key]):
        return codes
    codes = unmarked(state).get(key, codes)
    order = state[BLOCK_LAYOUT].tolist()[: codes.ndim]
    source = sharding.local(codes).permute(order).flatten()
    scales = sharding.local(state[key + SCALES]).to(source.device)
    flat = torch.empty_like(source, dtype=torch.float32)
    parts = _load("load", torch.int8, 0), _load("block_load", torch.int32, 1)
    _run(
        [Value("store", flat.dtype, Blockwise(key).decode(*parts), detail=2)], source, scales, flat
    )
    values = torch.empty_like(codes, dtype=torch.float32)
    _fill(values, order, flat)
    return values


def widened(state: Mapping[str, Any]) -> dict[str, Any]:
    """The state with no trace of 8 bits."""
    if BLOCK_LAYOUT not in state:
        return dict(state)
    keys = _with_scales(state)
    dropped = {BLOCK_LAYOUT, *(key + SCALES for key in keys)}
    kept = {key: value for key, value in state.items() if key not in dropped}
    return kept | {key: decoded(state, key) for key in keys}


def convert(
    name: str, param: Tensor, program: Program, state: Mapping[str, Any]
) -> dict[str, Tensor]:
    """The entries to replace so that 8-bit state is where, and as, the program expects it."""
    wanted = {entry.name: entry for entry in program.entries}
    if not program.in_blocks and not any(is_coded(state.get(key)) for key in wanted):
        return {}
    _refuse_cast_codes(name, state)
    layout, changes = layout_of(param, program.has_axes), unmarked(state)
    state = {**state, **changes}
    order, shards = _order_of(layout), sharding.shard_counts(param)
    held = [k for k, v in state.items() if is_coded(v) and (k in wanted or f"{k}{SCALES}" in state)]
    saved = _checked_order(name, param, state, held) if held else order
    is_moved = [d for d in saved if layout.shape[d] > 1] != [
        d for d in order if layout.shape[d] > 1
    ]
    for key in held:
        if is_moved or (key in wanted and key not in program.in_blocks):
            changes[key] = decoded(state, key)
            changes[key + SCALES] = torch.full_like(state[key + SCALES], SPENT)
    for key in sorted(program.in_blocks):
        if (value := changes.get(key, state.get(key))) is not None and not is_coded(value):
            check_entry(name, param, wanted[key], value)
            changes |= _encoded(param, key, value, order)
    if is_moved or not held:
        changes[BLOCK_LAYOUT] = torch.tensor(order + shards, dtype=torch.int32, device=memory.CPU)
    return changes


def _refuse_cast_codes(name: str, state: Mapping[str, Any]) -> None:
    """Arithmetic with a float makes numbers of the codes. A true widening marks the scales."""
    for key in _with_scales(state):
        if not isinstance(entry := state[key], Tensor) or is_coded(entry):
            continue
        if sharding.local(entry).any() and (sharding.local(state[key + SCALES]) != SPENT).any():
            raise ValueError(
                f"state {key!r} of {name} held 8-bit codes and is now {entry.dtype}. To zero some "
                f"of it, use masked_fill_; to assign real values, also delete {key + SCALES!r}"
            )


def _encoded(param: Tensor, key: str, values: Tensor, order: list[int]) -> dict[str, Tensor]:
    """Rounded to nearest, which leaves alone what has been 8-bit state before."""
    codes, scales = (allocate(param, entry, 0, param.device) for entry in _entries(key))
    source = sharding.local(values).detach().to_dense().permute(order).flatten()
    source = source.to(param.device, torch.float32)
    flat = torch.empty_like(source, dtype=torch.int8)
    code, scale = Blockwise(key).encode(_load("load", torch.float32, 2), cast(0x8000, torch.int32))
    stores = Value("store", code.dtype, code, detail=0)
    _run(
        [stores, Value("block_store", scale.dtype, scale, detail=1)],
        flat,
        sharding.local(scales),
        source,
    )
    _fill(codes, order, flat)
    return {key: codes, key + SCALES: scales}


def _checked_order(
    name: str, param: Tensor, state: Mapping[str, Any], held: Sequence[str]
) -> list[int]:
    needed = [BLOCK_LAYOUT, *(key + SCALES for key in held)]
    if lacks := [key for key in needed if not isinstance(state.get(key), Tensor)]:
        raise ValueError(f"the 8-bit state of {name} lacks {lacks}")
    record, shards = state[BLOCK_LAYOUT].flatten().tolist(), sharding.shard_counts(param)
    order, saved_shards = record[: len(record) // 2], record[len(record) // 2 :]
    if sorted(order) != list(range(param.ndim)):
        raise ValueError(f"state {BLOCK_LAYOUT!r} of {name} is not for shape {tuple(param.shape)}")
    if saved_shards != shards:
        raise ValueError(
            f"the 8-bit state of {name} was saved with {saved_shards} shards along its dimensions, "
            f"and cannot be loaded into {shards}. To change the number of ranks, save "
            "torch_state_dict(), or take a step with state_dtype=torch.bfloat16 before saving"
        )
    for entry in (entry for key in held for entry in _entries(key)):
        check_entry(name, param, entry, state[entry.name])
        local = sharding.local(state[entry.name])
        if memory.is_plain(local) and not memory.fits_storage(local):
            raise RuntimeError(f"state {entry.name!r} of {name} {memory.FREED}")
    return order


def _with_scales(state: Mapping[str, Any]) -> list[str]:
    """A rule may have an entry of such a name too, but not of that dtype."""
    return [k for k in state if getattr(state.get(f"{k}{SCALES}"), "dtype", None) == torch.int32]


def _entries(key: str) -> tuple[Entry, Entry]:
    return Entry(key, torch.int8), Entry(key + SCALES, torch.int32, ELEMENT | BLOCK)


def _order_of(layout: Layout) -> list[int]:
    dims = list(range(len(layout.shape)))
    is_contiguous = layout.holds(torch.empty(layout.shape, device="meta"))
    return dims if is_contiguous else sorted(dims, key=lambda dim: -layout.strides[dim])


def _fill(tensor: Tensor, order: list[int], flat: Tensor) -> None:
    target = sharding.local(tensor).permute(order)
    target.copy_(flat.view(target.shape))


def _load(op: str, dtype: torch.dtype, column: int) -> Value:
    return Value(op, dtype, detail=column, domain=ELEMENT, real=torch.float32)


@torch.no_grad()
def _run(stores: list[Value], codes: Tensor, scales: Tensor, values: Tensor) -> None:
    """Run the codec on vectors, which are the columns 0, 1 and 2."""
    calls = Calls(Scalars(linearize(stores)))
    for first in range(0, len(codes), PORTION):
        row = {0: codes[first : first + PORTION], 2: values[first : first + PORTION]}
        blocks = Blocks.of(Layout((len(row[0]),), (1,)), codes.device)
        row[1] = scales[first // BLOCK_SIZE :][: blocks.total]
        outputs = calls.run([row], [Extent(row[0].shape, codes.device, blocks=blocks)])
        for effect, [result] in zip(calls.effects, outputs, strict=True):
            row[effect.detail].copy_(result)

"""What a step would do with each parameter, and what the last one did."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from torchgd.backends import memory
from torchgd.compiler.wrappers import Setting
from torchgd.runtime import sharding
from torchgd.runtime.engine import Engine
from torchgd.runtime.overlaps import Regions
from torchgd.runtime.slot import Groups, Slot, parameters

SHARES_MEMORY = "eager", "shares memory with another parameter or state"


def survey(engine: Engine, groups: Groups, states: Mapping[Tensor, Any]) -> list[Slot]:
    """A slot for each parameter that could be stepped."""
    slots, setting = [], Setting.of(groups)
    for index, place in enumerate(parameters(groups)):
        # As in torch.optim, a parameter without a gradient is nobody's concern.
        param, tracer = place[2], engine.tracers.of(place[1])
        with suppress(*(TypeError, ValueError, RuntimeError) * (param.grad is None)):
            slots.append(Slot(index, place, states.get(param, {}), tracer, setting))
    return slots


def backends(
    engine: Engine, groups: Groups, states: Mapping[Tensor, Any]
) -> dict[int, tuple[str, str]]:
    """By a parameter's index, the backend that last stepped it, or else that would, and why."""
    slots = survey(engine, groups, states)
    found = {slot.index: (slot.backend, slot.reason) for slot in slots}
    written = [
        (slot.index, sharding.local(tensor))
        for slot in slots
        for tensor in (
            slot.param,
            *(states.get(slot.param, {}).get(e.name) for e in slot.program.entries),
        )
        if isinstance(tensor, Tensor)
        and memory.is_plain(sharding.local(tensor))
        and not tensor.is_meta
    ]
    places = np.array([(t.data_ptr(), memory.extent(t)) for _, t in written], np.int64).reshape(
        -1, 2
    )
    for position in Regions(*places.T).overlapping(lambda at: written[at][1]):
        found[written[position][0]] = SHARES_MEMORY

    served = engine.plan.served.values() if engine.plan else ()
    ran = {id(slot.param): (slot, backend) for slot, backend in served}
    for index, (_, _, param) in enumerate(parameters(groups)):
        if id(param) in ran:
            slot, backend = ran[id(param)]
            found[index] = (backend, slot.reason if backend == slot.backend else SHARES_MEMORY[1])
    return found

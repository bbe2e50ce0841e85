"""What a step would do with each parameter, and what the last one did."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torchgd.compiler.wrappers import Setting
from torchgd.runtime.engine import Engine
from torchgd.runtime.overlaps import sharing_elements
from torchgd.runtime.slot import Groups, Slot, parameters

SHARES_MEMORY = "eager", "shares memory with another parameter or state"


def survey(engine: Engine, groups: Groups, states: Mapping[Tensor, Any]) -> list[Slot]:
    """A slot for each parameter that could be stepped."""
    slots, setting = [], Setting.of(groups)
    for index, place in enumerate(parameters(groups)):
        param, tracer = place[2], engine.tracers.of(place[1])
        try:
            slots.append(Slot(index, place, states.get(param, {}), tracer, setting))
        except (TypeError, ValueError, RuntimeError):
            if param.grad is not None:  # as in torch.optim, any other is nobody's concern
                raise
    return slots


def backends(
    engine: Engine, groups: Groups, states: Mapping[Tensor, Any]
) -> dict[int, tuple[str, str]]:
    """By a parameter's index, the backend that last stepped it, or else that would, and why."""
    slots = survey(engine, groups, states)
    found = {slot.index: (slot.backend, slot.reason) for slot in slots}
    written = [
        (slot.index, tensor)
        for slot in slots
        for tensor in (slot.param, *states.get(slot.param, {}).values())
        if isinstance(tensor, Tensor)
    ]
    for position in sharing_elements([tensor for _, tensor in written]):
        found[written[position][0]] = SHARES_MEMORY

    served = engine.plan.served.values() if engine.plan else ()
    ran = {id(slot.param): (slot, backend) for slot, backend in served}
    for index, (_, _, param) in enumerate(parameters(groups)):
        if id(param) in ran:
            slot, backend = ran[id(param)]
            found[index] = (backend, slot.reason if backend == slot.backend else SHARES_MEMORY[1])
    return found

"""Loading into the tensors that a captured graph reads and writes."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor


def keep_captured_tensors(
    restored: dict[str, Any], groups: Sequence[dict[str, Any]], states: Mapping[Tensor, Any]
) -> None:
    """Move what was restored for `capturable` groups into their present tensors, where it fits.

    `restored` holds checked copies, so no write can fail or spoil a value that is yet to be read.
    """
    writes = _Writes()
    for live, group in zip(groups, restored["param_groups"], strict=True):
        if not live.get("capturable"):
            continue
        for name in [name for name in live if name not in ("params", "param_names")]:
            group[name] = writes.option(live[name], group[name])
        for param in live["params"]:
            live_state, state = states.get(param, {}), restored["state"].get(param, {})
            for name, value in state.items():
                if _is_alike(live_state.get(name), value):
                    state[name] = writes.tensor(live_state[name], value)
    writes.commit()


class _Writes:
    """Each method returns what the optimizer is to hold: the live tensor if it takes the value."""

    def __init__(self) -> None:
        self._planned: dict[Tensor, Tensor] = {}

    def option(self, live: Any, value: Any) -> Any:
        if isinstance(live, Tensor) and live.is_floating_point() and _fits(value, live.numel()):
            numbers = torch.tensor(_numbers(value), dtype=live.dtype, device=live.device)
            return self.tensor(live, numbers.reshape(live.shape))
        holds_tensors = isinstance(live, tuple | list) and any(map(torch.is_tensor, live))
        if holds_tensors and _fits(value, len(live)):
            parts = map(self.option, live, _numbers(value))
            return tuple(parts) if isinstance(live, tuple) else list(parts)
        return value

    def tensor(self, live: Tensor, value: Tensor) -> Tensor:
        if live.layout != torch.strided or _is_expanded(live):
            return value
        # Groups share the constructor's tensor, but a checkpoint may give each its own value.
        planned = self._planned.setdefault(live, value)
        return live if planned is value or torch.equal(planned, value) else value

    def commit(self) -> None:
        for live, value in self._planned.items():
            with torch.inference_mode(live.is_inference()), torch.no_grad():
                live.copy_(value)


def _numbers(option: Any) -> list[Any]:
    """The parts of an option, out of any tensors and sequences."""
    if isinstance(option, Tensor | np.ndarray):
        return option.flatten().tolist()
    if isinstance(option, Sequence) and not isinstance(option, str):
        return [number for part in option for number in _numbers(part)]
    return [option]


def _fits(option: Any, count: int) -> bool:
    numbers = _numbers(option)
    return len(numbers) == count and all(isinstance(number, Real) for number in numbers)


def _is_alike(live: Any, value: Any) -> bool:
    return isinstance(live, Tensor) and isinstance(value, Tensor) and _form(live) == _form(value)


def _form(tensor: Tensor) -> tuple[Any, ...]:
    placements = getattr(tensor, "placements", None)
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout, placements


def _is_expanded(tensor: Tensor) -> bool:
    return any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))

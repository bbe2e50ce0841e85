"""State of the whole optimizer, which lives in the first parameter group."""

from typing import Any

import torch
from torch import Tensor

from torchgd.backends.eager.scalars import moved
from torchgd.compiler.program import Program
from torchgd.language.group import is_number
from torchgd.runtime.figures import Figures
from torchgd.runtime.state import start_of


class SharedState:
    def __init__(self, typical: list[tuple[Program, dict[str, Any]]], figures: Figures) -> None:
        self._home, self._figures = typical[0][1], figures
        self._entries: dict[str, Any] = {}
        self._options: dict[str, Any] = {}
        for program, group in reversed(typical):  # so that the first group has the last word
            for entry, value in program.shared:
                self._entries[entry.name] = entry, program, group, value
            for name, position in program.shared_options.items():
                self._options[name] = program.reads, group, position
        self._code = {name: figures.code(value) for name, (*_, value) in self._entries.items()}

    @property
    def is_new(self) -> bool:
        return not all(self._is_in_place(name) for name in self._entries)

    def read(self) -> dict[str, Any]:
        """The inputs that it gives the step."""
        values = {
            name: reads.numbers_of(group)[i] for name, (reads, group, i) in self._options.items()
        }
        for name, (entry, program, group, _) in self._entries.items():
            if (value := self._home.get(name)) is None:
                value = start_of(entry, program, group)
            if not is_number(value) or (isinstance(value, Tensor) and value.numel() != 1):
                raise ValueError(
                    f"the shared state {name!r} must be a single number, not {value!r}"
                )
            values[name] = value
        return values

    def updated(self) -> dict[str, Tensor]:
        values = {name: self._figures.evaluate(code) for name, code in self._code.items() if code}
        return {name: moved(value.detach(), self._figures.device) for name, value in values.items()}

    def write(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            if self._is_in_place(name):
                self._home[name].copy_(value)
            else:
                with torch.inference_mode(False):
                    self._home[name] = value.clone()

    def _is_in_place(self, name: str) -> bool:
        held = self._home.get(name)
        return isinstance(held, Tensor) and (held.dtype, held.device) == (
            torch.float64,
            self._figures.device,
        )

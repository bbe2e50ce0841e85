"""State of a whole rule, which lives in the first parameter group that follows the rule."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchgd.backends.batch import Batch
from torchgd.backends.eager.scalars import moved
from torchgd.compiler.program import Program
from torchgd.language.group import is_number
from torchgd.language.rule import Rule
from torchgd.runtime.figures import Figures
from torchgd.runtime.state import start_of


def check_distinct(programs: Iterable[Program]) -> None:
    """A step has one input of each name, so two rules cannot both have it."""
    rules: dict[str, Rule] = {}
    for program in programs:
        for name in (*(entry.name for entry, _ in program.shared), *program.shared_options):
            if (first := rules.setdefault(name, program.rule)) is not program.rule:
                raise ValueError(
                    f"{first.name} and {program.rule.name} both keep the shared state {name!r}; "
                    "give their parameters to one optimizer, as groups"
                )


class SharedState:
    def __init__(self, typical: list[tuple[Program, dict[str, Any]]], figures: Figures) -> None:
        self._figures = figures
        firsts = {id(program.rule): group for program, group in reversed(typical)}
        self._homes: dict[str, dict[str, Any]] = {}
        self._entries: dict[str, Any] = {}
        self._options: dict[str, Any] = {}
        for program, group in reversed(typical):  # so that the first group has the last word
            for entry, value in program.shared:
                self._entries[entry.name] = entry, program, group, value
                self._homes[entry.name] = firsts[id(program.rule)]
            for name, position in program.shared_options.items():
                self._options[name] = program.reads, group, position
        self._code = {name: figures.code(value) for name, (*_, value) in self._entries.items()}

    @property
    def is_new(self) -> bool:
        return not all(self._is_in_place(name) for name in self._entries)

    def read(self) -> dict[str, Any]:
        """The inputs that it gives the step."""
        readers = {id(reads): (reads, group) for reads, group, _ in self._options.values()}
        numbers = {key: reads.numbers_of(group) for key, (reads, group) in readers.items()}
        values = {name: numbers[id(reads)][i] for name, (reads, _, i) in self._options.items()}
        for name, (entry, program, group, _) in self._entries.items():
            if (value := self._homes[name].get(name)) is None:
                value = start_of(entry, program, group)
            if not is_number(value) or (isinstance(value, Tensor) and value.numel() != 1):
                raise ValueError(
                    f"the shared state {name!r} must be a single number, not {value!r}"
                )
            values[name] = value
        return values

    def update(self, batches: list[Batch], always: bool) -> None:
        """Move the state of the rules that these batches follow or, with `always`, of all."""
        stepped = {id(batch.program.rule) for batch in batches}
        # A kernel has worked the values out already, as torch's operations would do slowly.
        kernels = [batch for batch in batches if batch.reads_addresses]
        for name, (_, program, _, _) in self._entries.items():
            if batch := next(
                (
                    b
                    for b in kernels
                    if b.program.reads == program.reads and name in b.pipeline.shared
                ),
                None,
            ):
                self._write(name, batch.work[batch.pipeline.shared[name]][0])
            elif (code := self._code[name]) and (always or id(program.rule) in stepped):
                self._write(name, self._figures.evaluate(code).detach())

    def _write(self, name: str, value: Tensor) -> None:
        value = moved(value, self._figures.device)
        if self._is_in_place(name):
            self._homes[name][name].copy_(value)
        else:
            with torch.inference_mode(False):
                self._homes[name][name] = value.clone()

    def _is_in_place(self, name: str) -> bool:
        held = self._homes[name].get(name)
        return isinstance(held, Tensor) and (held.dtype, held.device) == (
            torch.float64,
            self._figures.device,
        )

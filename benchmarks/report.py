"""The command line and the output that all the benchmarks share."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from benchmarks.shapes import Shapes, model_shapes
from torchgd.selftest.machine import describe_host

Row = dict[str, Any]

RIVAL_PACKAGES = ["deepspeed", "torch-optimi", "flashoptim", "timm", "schedulefree", "prodigyopt"]


def argument_parser(description: str | None, mnist: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--device", type=_device, default="cpu", metavar="cpu|cuda")
    add("--quick", action="store_true", help="a short run with rough figures")
    add("--out", type=Path, default=Path("out"), help="out by default; benchmarks/results to keep")
    add("--tag", help="a suffix that keeps this run's files apart from another's")
    if mnist:
        add("--data", type=Path, metavar="DIR", help="torchvision's root directory for full MNIST")
    return parser


def _device(name: str) -> str:
    if name not in ("cpu", "cuda"):
        raise argparse.ArgumentTypeError(f"expected cpu or cuda, got {name!r}")
    if name == "cuda" and not torch.cuda.is_available():
        raise argparse.ArgumentTypeError("torch sees no CUDA device")
    return name


def find_models(names: list[str]) -> dict[str, Shapes]:
    """Look every name up at once, so that a misspelling ends a long run before it starts."""
    models = {}
    for name in names:
        try:
            models[name] = model_shapes(name)
        except ModuleNotFoundError as error:
            print(f"{name} is left out: {error}", file=sys.stderr)
        except ValueError as error:
            raise SystemExit(error) from None
    if not models:
        raise SystemExit("no model is left")
    return models


class Report:
    """Prints tables as they come, and keeps them in a Markdown and a JSON file."""

    def __init__(self, name: str, args: argparse.Namespace) -> None:
        args.out.mkdir(parents=True, exist_ok=True)
        self._stem = args.out / "-".join(filter(None, [name, args.device, args.tag]))
        self._quick = args.quick
        self._tables: dict[str, list[Row]] = {}
        self.machine = describe_machine(args.device)
        facts = ", ".join(f"{key} {value}" for key, value in self.machine.items())
        self._heading = f"{facts}.\nTimes are medians ± half the interquartile range.\n"
        print(self._heading)

    def path(self, extension: str) -> Path:
        return Path(f"{self._stem}.{extension}")

    def add(self, title: str, rows: Iterable[Row]) -> list[Row]:
        """The files are written after each row, so that a run that is cut short keeps its rows."""
        for row in rows:
            self._tables.setdefault(title, []).append(row)
            self._save()
        if title in self._tables:
            print(self._section(title), flush=True)
        return self._tables.get(title, [])

    def _section(self, title: str) -> str:
        return f"## {title}\n\n{markdown_table(self._tables[title])}\n"

    def _save(self) -> None:
        content = {"machine": self.machine, "quick": self._quick, "tables": self._tables}
        as_json = json.dumps(content, indent=1, ensure_ascii=False, default=dataclasses.asdict)
        self.path("json").write_text(f"{as_json}\n", encoding="utf-8")
        text = "\n".join([self._heading, *map(self._section, self._tables)])
        self.path("md").write_text(text, encoding="utf-8")


def progress(message: str) -> None:
    if sys.stderr.isatty():
        print(f"\x1b[K{message}", end="\r", file=sys.stderr, flush=True)


def markdown_table(rows: list[Row]) -> str:
    """Columns are the rows' keys; a dash stands where nothing is measured."""
    header = list(dict.fromkeys(key for row in rows for key in row))
    body = [[_format(row.get(key)) for key in header] for row in rows]
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    lines = [header, ["-" * width for width in widths], *body]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _format(value: Any) -> str:
    if isinstance(value, float):
        decimals = sum(abs(value) < limit for limit in (100, 10, 1))
        return f"{value:z.{decimals}f}"
    return "–" if value is None else str(value)


def describe_machine(device: str) -> dict[str, Any]:
    gpu = {"GPU": torch.cuda.get_device_name()} if device == "cuda" else {}
    return gpu | describe_host(RIVAL_PACKAGES)

"""Time step() for every rule beside every rival, in fp32, on the shapes of real models."""

import argparse
import gc
import sys
from collections.abc import Collection, Iterator
from importlib.util import find_spec
from statistics import geometric_mean

from benchmarks.bandwidth import Streams, bytes_moved
from benchmarks.contenders import (
    COMPILED,
    FUSED,
    NOT_IN_TORCH,
    OURS,
    PACKAGE_OF,
    RIVALS,
    RULES,
    UNCOMPILED,
    contenders,
)
from benchmarks.race import Race, Result
from benchmarks.report import Report, Row, argument_parser, find_models, progress
from benchmarks.shapes import LARGE_MODELS, SMALL_MODELS
from torchgd.selftest.timing import interleave
from torchgd.selftest.trial import Workload

QUICK_RULES = ["Momentum", "RMSprop", "AdamW"]
# No weight can move until all gradients have been read once.
NEED_ALL_GRADIENTS = ("NormalizedGD", "Prodigy")
# Smaller models fit in caches, where streaming bandwidth is no limit.
STREAMING_ELEMENTS = 20_000_000

Cell = tuple[str, str]
"""A model and a rule."""
Results = dict[Cell, Result]
Comparison = tuple[str, Collection[Cell], Collection[str] | None]
"""A label, the cells that it covers, and the rivals in them (None for all)."""


def measure(
    rule: str, workload: Workload, streams: Streams | None, args: argparse.Namespace
) -> tuple[Result, Row]:
    """Race one rule. The streams take turns in the same race, since bandwidth drifts too."""
    if streams:  # The last race's optimizers can hold gigabytes in reference cycles.
        gc.collect()
    race = Race.on(workload, contenders(rule, args.device, args.rivals))
    if streams is None:
        return race.run(args.seconds), {}
    timings = interleave(race.tasks() | streams.tasks, args.device, args.seconds)
    moved = bytes_moved(race.trials[OURS], gradient_reads=2 if rule in NEED_ALL_GRADIENTS else 1)
    reached, limit = moved / timings[OURS].median, streams.bytes_per_second(timings)
    result = Result({name: timings[name] for name in race.trials}, race.excluded)
    traffic = {"GB/s": reached / 1e9, "stream GB/s": limit / 1e9}
    traffic["% of stream"] = 100 * reached / limit
    if args.device == "cuda":
        traffic["% of stream, queued"] = 100 * streams.share_when_queued(race.trials[OURS], moved)
    return result, traffic


def comparisons(results: Results, rivals: Collection[str]) -> Iterator[Comparison]:
    """Each label claims no more than the `rivals` that were asked for can show."""
    pooled = {cell for cell in results if cell[1] not in PACKAGE_OF}
    in_torch = {cell for cell in pooled if cell[1] not in NOT_IN_TORCH}
    adams = {cell for cell in results if cell[1] in ("Adam", "AdamW")}
    timed = {name for cell in pooled for name in results[cell].timings}
    uncompiled = timed - {OURS, COMPILED}
    if "foreach" in rivals and "fused" in rivals:
        # Whether it ran decides: Adagrad, say, takes fused=True on some devices only.
        fused = {cell for cell in in_torch if FUSED in results[cell].timings}
        fastest = "torch's fastest uncompiled path"
        yield f"{fastest}, rules with a fused kernel", fused, UNCOMPILED
        yield f"{fastest}, rules without one", in_torch - fused, UNCOMPILED
        yield f"{fastest}, all its rules", in_torch, UNCOMPILED
        yield "the fastest uncompiled rival, Adam and AdamW", adams, uncompiled
    else:
        yield _the_faster_of(timed.intersection(UNCOMPILED)), in_torch, UNCOMPILED
        yield f"{_the_faster_of(uncompiled)}, Adam and AdamW", adams, uncompiled
    yield "the compiled step", in_torch, [COMPILED]
    yield "plain torch operations, rules marked *", pooled - in_torch, UNCOMPILED
    yield "the fastest rival of any kind", pooled, None
    for rule, package in PACKAGE_OF.items():
        cells = {cell for cell in results if cell[1] == rule}
        ran = {name for cell in cells for name in results[cell].timings} - {OURS, COMPILED}
        if paths := {name for name in ran if name.split()[0] == package}:
            yield f"{_the_faster_of(paths)}, {rule}", cells, paths
        else:
            yield f"plain torch operations, {rule}", cells, UNCOMPILED


def _the_faster_of(names: Collection[str]) -> str:
    return ("the faster of " if len(names) > 1 else "") + " and ".join(sorted(names))


def summarise(results: Results, rivals: Collection[str]) -> Iterator[Row]:
    for against, chosen, names in comparisons(results, rivals):
        cells = {
            f"{rule} on {model}": speed_up
            for (model, rule), result in results.items()
            if (model, rule) in chosen and (speed_up := result.speed_up(names))
        }
        if cells:
            worst = min(cells, key=cells.__getitem__)
            yield {
                "against": against,
                "geometric mean": geometric_mean(cells.values()),
                "cells": len(cells),
                "worst": cells[worst],
                "worst cell": worst,
            }


def parse_arguments() -> argparse.Namespace:
    parser = argument_parser(__doc__)
    parser.prog = "python -m benchmarks"
    add = parser.add_argument
    standard = SMALL_MODELS + LARGE_MODELS
    add(
        "models",
        nargs="*",
        help=f"{', '.join(standard)} by default; gpt2_medium; any torchvision model's name",
    )
    add("--rules", nargs="+", choices=RULES)
    add(
        "--rivals",
        nargs="+",
        choices=RIVALS,
        default=[rival for rival in RIVALS if rival != "compiled"],
        help="beside torch's default; all but compiled, which takes minutes a cell, by default",
    )
    add("--seconds", type=float, help="the least time to spend timing each cell")
    args = parser.parse_args()
    args.models = args.models or (SMALL_MODELS if args.quick else standard)
    args.rules = args.rules or (QUICK_RULES if args.quick else list(RULES))
    if args.seconds is None:
        args.seconds = 0.2 if args.quick else 1.0
    return args


def main() -> None:
    args = parse_arguments()
    models = find_models(args.models)
    report = Report("step", args)
    results: Results = {}

    def rows(model: str, workload: Workload) -> Iterator[Row]:
        streams = Streams(args.device) if workload.elements >= STREAMING_ELEMENTS else None
        for rule in args.rules:
            progress(f"{rule} on {model}")
            results[model, rule], traffic = measure(rule, workload, streams, args)
            label = f"{rule}*" if rule in NOT_IN_TORCH else rule
            yield {"rule": label, **results[model, rule].columns(), **traffic}

    speed_ups: dict[str, dict[str, float]] = {}
    try:
        for model, shapes in models.items():
            workload = Workload.random(shapes, args.device)
            title = f"{model}: {len(shapes)} tensors, {workload.elements:,} elements"
            table = report.add(title, rows(model, workload))
            speed_ups[model] = {row["rule"]: row["speed-up"] for row in table}
    finally:  # An interrupted run still sums up the cells that it has.
        report.add("Speed-ups", summarise(results, args.rivals))
    draw(speed_ups, report)


def draw(speed_ups: dict[str, dict[str, float]], report: Report) -> None:
    if find_spec("matplotlib") is None:
        print("The chart is left out: it needs matplotlib.", file=sys.stderr)
        return
    from benchmarks.chart import draw_speed_ups

    hardware = report.machine.get("GPU") or "{CPU}, {threads} threads".format(**report.machine)
    title = f"torchgd's step against the fastest rival, fp32\n{hardware}"
    draw_speed_ups(speed_ups, title, report.path("png"))

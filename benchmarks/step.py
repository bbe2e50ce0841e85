"""Time step() for every rule beside every rival, in fp32, on the shapes of real models."""

import argparse
import gc
from collections.abc import Collection, Iterator
from statistics import geometric_mean

from benchmarks.bandwidth import Streams, bytes_moved
from benchmarks.chart import draw_speed_ups
from benchmarks.contenders import (
    COMPILED,
    NOT_IN_TORCH,
    OURS,
    RIVALS,
    RULES,
    UNCOMPILED,
    contenders,
)
from benchmarks.race import Race, Result
from benchmarks.report import Report, Row, argument_parser, find_models, progress
from benchmarks.shapes import LARGE_MODELS, SMALL_MODELS
from benchmarks.timing import interleave
from benchmarks.trial import Workload

QUICK_RULES = ["Momentum", "RMSprop", "AdamW"]
# Smaller models fit in caches, where streaming bandwidth is no limit.
STREAMING_ELEMENTS = 20_000_000

Results = dict[tuple[str, str], Result]


def measure(
    rule: str, workload: Workload, streams: Streams | None, args: argparse.Namespace
) -> tuple[Result, Row]:
    """Race one rule. The streams take turns in the same race, since bandwidth drifts too."""
    race = Race.on(workload, contenders(rule, args.device, args.rivals))
    if streams is None:
        return race.run(args.seconds), {}
    timings = interleave(race.tasks() | streams.tasks, args.device, args.seconds)
    moved = bytes_moved(race.trials[OURS], gradient_reads=2 if rule == "NormalizedGD" else 1)
    reached, limit = moved / timings[OURS].median, streams.bytes_per_second(timings)
    result = Result({name: timings[name] for name in race.trials}, race.excluded)
    traffic = {"GB/s": reached / 1e9, "stream GB/s": limit / 1e9}
    return result, traffic | {"% of stream": 100 * reached / limit}


def summarise(results: Results) -> Iterator[Row]:
    in_torch = RULES.keys() - NOT_IN_TORCH
    uncompiled = {name for result in results.values() for name in result.timings} - {OURS, COMPILED}
    measures: list[tuple[str, Collection[str], Collection[str] | None]] = [
        ("torch's fastest uncompiled path", in_torch, UNCOMPILED),
        ("the fastest uncompiled rival, Adam and AdamW", ["Adam", "AdamW"], uncompiled),
        ("the compiled step", in_torch, [COMPILED]),
        ("plain torch operations, rules marked *", NOT_IN_TORCH, UNCOMPILED),
        ("the fastest rival of any kind", RULES, None),
    ]
    for against, rules, rivals in measures:
        cells = {
            f"{rule} on {model}": speed_up
            for (model, rule), result in results.items()
            if rule in rules and (speed_up := result.speed_up(rivals))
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
    add("models", nargs="*", help=f"{', '.join(standard)} or any torchvision model's name")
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
    speed_ups: dict[str, dict[str, float]] = {}
    for model, shapes in models.items():
        workload = Workload.random(shapes, args.device)
        streams = Streams(args.device) if workload.elements >= STREAMING_ELEMENTS else None
        rows = []
        for rule in args.rules:
            progress(f"{rule} on {model}")
            if streams:  # The last race's optimizers can hold gigabytes in reference cycles.
                gc.collect()
            results[model, rule], traffic = measure(rule, workload, streams, args)
            label = f"{rule}*" if rule in NOT_IN_TORCH else rule
            rows.append({"rule": label, **results[model, rule].columns(), **traffic})
        report.add(f"{model}: {len(shapes)} tensors, {workload.elements:,} elements", rows)
        speed_ups[model] = {row["rule"]: row["speed-up"] for row in rows}

    report.add("Speed-ups", list(summarise(results)))
    hardware = report.machine.get("GPU") or "{CPU}, {threads} threads".format(**report.machine)
    title = f"torchgd's step against the fastest rival, fp32\n{hardware}"
    draw_speed_ups(speed_ups, title, report.path("png"))

"""What Hugging Face's Trainer does after backward, by who clips: one thread, process time."""

import math
import time
from typing import Any

import torch
from torch import nn

import torchgd
from benchmarks.report import Report, Row, argument_parser, find_models
from benchmarks.shapes import Shapes
from torchgd.selftest.timing import Task, interleave

# The class, its options, and the limit that Trainer gives clip_grad_norm_. With its own
# max_grad_norm=0 that is inf, to log the norm.
CASES: dict[str, tuple[Any, dict[str, Any], float | None]] = {
    "Trainer clips, torch's fused AdamW": (torch.optim.AdamW, {"fused": True}, 1.0),
    "Trainer clips": (torchgd.AdamW, {}, 1.0),
    "the step clips, inside Trainer": (torchgd.AdamW, {"max_grad_norm": 1.0}, math.inf),
    "the step clips, outside Trainer": (torchgd.AdamW, {"max_grad_norm": 1.0}, None),
}


def task(
    shapes: Shapes, device: str, cls: Any, options: dict[str, Any], limit: float | None
) -> Task:
    params = [nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
    gradients = [torch.randn_like(p) for p in params]
    optimizer = cls(params, **options)

    def backward() -> None:
        for p, gradient in zip(params, gradients, strict=True):
            p.grad = gradient.clone()

    def update() -> None:
        if limit is not None:
            nn.utils.clip_grad_norm_(params, limit)
        optimizer.step()

    backward()
    update()  # compiles the kernel
    return Task(update, backward)


def measure(shapes: Shapes, device: str, rounds: int) -> list[Row]:
    tasks = {name: task(shapes, device, *case) for name, case in CASES.items()}
    now = time.process_time if device == "cpu" else time.perf_counter
    timings = interleave(tasks, device, rounds=rounds, now=now)
    base = timings["Trainer clips"].median
    return [{"case": name, "time": t, "ratio": t.median / base} for name, t in timings.items()]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18"], help="as for the step benchmark")
    args = parser.parse_args()
    torch.set_num_threads(1)
    report = Report("trainer", args)
    for name, shapes in find_models(args.models).items():
        report.add(name, measure(shapes, args.device, rounds=3 if args.quick else 30))


if __name__ == "__main__":
    main()

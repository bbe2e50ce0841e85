"""Speed and memory of AdamW with clipping inside the step and with 16-bit and 8-bit storage."""

import gc
import os
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
from torch.optim import Optimizer
from torch.profiler import ProfilerActivity, profile

from benchmarks.contenders import OURS, RULES, Factory, ours, torchs
from benchmarks.modes import MODES
from benchmarks.race import TOLERANCE_16_BIT, Race
from benchmarks.report import Report, Row, argument_parser, find_models, progress
from benchmarks.shapes import LARGE_MODELS
from torchgd.selftest.rules import with_clipping
from torchgd.selftest.trial import Trial, Workload

MAX_NORM = 1.0
TORCH_FUSED = torchs("AdamW", fused=True)
TORCH_CLIPPED = with_clipping(TORCH_FUSED, MAX_NORM)

EIGHT_BIT_PACKAGES = ("bitsandbytes", "torchao")


def eight_bit_rivals() -> dict[str, Factory]:
    """Those that are installed, after clip_grad_norm_. A rival that fails is left out of a race."""

    def make(package: str, params: Any) -> Optimizer:
        return import_module(f"{package}.optim").AdamW8bit(params, **RULES["AdamW"])

    installed = filter(find_spec, EIGHT_BIT_PACKAGES)
    return {package: with_clipping(partial(make, package), MAX_NORM) for package in installed}


def speed(
    baseline: tuple[Factory, Workload], mode: tuple[Factory, Workload], seconds: float
) -> Row:
    return Race({"torch": baseline, OURS: mode}, TOLERANCE_16_BIT).run(seconds).columns()


def memory(make: Factory, workload: Workload) -> Row:
    """Follow torch's allocator while weights, gradients and state are made and stepped."""
    # Earlier optimizers must not be freed while the allocator is being followed.
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        trial = Trial(make, workload)
    device = trial.params[0].device.type
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    in_use = list(
        accumulate(
            event.nbytes()
            for event in events
            if event.name() == "[memory]" and event.device_type().name.lower() == device
        )
    )
    return {"bytes a parameter": in_use[-1] / workload.elements, "peak MB": max(in_use) / 1e6}


def measure(model: str, fp32: Workload, seconds: float, report: Report) -> None:
    bf16 = fp32.to(torch.bfloat16)
    speeds = []
    sizes = [
        {"mode": "torch fused, fp32", **memory(TORCH_CLIPPED, fp32)},
        {"mode": "torch fused, bf16", **memory(TORCH_CLIPPED, bf16)},
    ]
    for name, (dtype, make) in MODES.items():
        progress(f"{name} on {model}")
        mode = partial(make, max_grad_norm=MAX_NORM), fp32.to(dtype)
        speeds.append({"mode": name, **speed((TORCH_CLIPPED, fp32), mode, seconds)})
        sizes.append({"mode": name, **memory(*mode)})
    report.add(f"{model}: max_grad_norm against clip_grad_norm_ and torch's fused fp32", speeds)
    report.add(
        f"{model}: no clipping, against torch's fused bf16",
        [{"mode": "bf16", **speed((TORCH_FUSED, bf16), (ours("AdamW"), bf16), seconds)}],
    )
    if rivals := eight_bit_rivals():
        int8 = ours("AdamW", state_dtype=torch.int8, max_grad_norm=MAX_NORM)
        rows = []
        for name, workload in {"fp32": fp32, "bf16": bf16}.items():
            entries = {key: (make, workload) for key, make in ({OURS: int8} | rivals).items()}
            race = Race({"torch": (TORCH_CLIPPED, fp32)} | entries, TOLERANCE_16_BIT)
            rows.append({"weights": name, **race.run(seconds).columns()})
        report.add(f"{model}: 8-bit state with clipping, against other packages", rows)
    report.add(f"{model}: memory of weights, gradients and state, with clipping", sizes)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("models", nargs="*", help=f"{' and '.join(LARGE_MODELS)} by default")
    parser.add_argument("--seconds", type=float, default=3, help="the least time to time a row")
    args = parser.parse_args()
    models = find_models(args.models or (["mobilenet_v3_small"] if args.quick else LARGE_MODELS))
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler announces each start and stop.
    report = Report("precision", args)
    for model, shapes in models.items():
        measure(
            model, Workload.random(shapes, args.device), 0 if args.quick else args.seconds, report
        )


if __name__ == "__main__":
    main()

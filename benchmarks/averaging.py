"""Averages of weights beside torch's: inside AdamW's clipped step, and in a separate model."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

import torchgd
from benchmarks.contenders import OURS, ours, torchs
from benchmarks.report import Report, Row, argument_parser, find_models, progress
from benchmarks.shapes import LARGE_MODELS
from torchgd.compiler.wrappers import AVERAGE
from torchgd.selftest.rules import with_clipping
from torchgd.selftest.timing import Task, interleave
from torchgd.selftest.trial import Trial, Workload

DECAY, MAX_NORM = 0.999, 1.0
SIDES = {OURS: torchgd.swa_utils, "torch": torch.optim.swa_utils}
# The widths of the layers of typical target networks.
NETWORKS = [(4, 64, 64, 2), (17, 256, 256, 6), (784, 128, 10), (*[64] * 25, 10)]


def compare(tasks: dict[str, Task], device: str, seconds: float) -> Row:
    timings = interleave(tasks, device, seconds)
    return {**timings, "speed-up": timings["torch"].median / timings[OURS].median}


def in_the_step(workload: Workload, device: str, seconds: float) -> Row:
    fused = Trial(partial(ours("AdamW"), max_grad_norm=MAX_NORM, ema_decay=DECAY), workload, 0)
    plain = Trial(with_clipping(torchs("AdamW", fused=True), MAX_NORM), workload, 0)
    averages, move = workload.copy_weights(), torch.optim.swa_utils.get_ema_multi_avg_fn(DECAY)

    def three_calls() -> None:
        plain.optimizer.step()
        move(averages, plain.params, None)

    tasks = {OURS: fused.task(), "torch": Task(three_calls, plain.fresh_gradients)}
    for task in 2 * list(tasks.values()):
        task.prepare()
        task.run()
    held = [fused.optimizer.state[p][AVERAGE] for p in fused.params]
    torch.testing.assert_close(held, averages, rtol=1e-6, atol=1e-8)
    return compare(tasks, device, seconds)


def in_another_model(widths: tuple[int, ...], device: str, seconds: float) -> list[Row]:
    model = nn.Sequential(*(nn.Linear(*sizes, device=device) for sizes in pairwise(widths)))
    sources, rows = list(model.parameters()), []
    functions, updates = {}, {}
    targets: dict[str, list[Tensor]] = {}
    for side, module in SIDES.items():
        targets[side] = [torch.zeros_like(p) for p in sources]
        functions[side] = Task(
            partial(module.get_ema_multi_avg_fn(DECAY), targets[side], sources, None)
        )
        averaged = module.AveragedModel(model, multi_avg_fn=module.get_ema_multi_avg_fn(DECAY))
        updates[side] = Task(partial(averaged.update_parameters, model))
    for task in 3 * [*functions.values(), *updates.values()]:
        task.run()
    torch.testing.assert_close(*targets.values(), rtol=1e-6, atol=1e-9)
    size = {"tensors": len(sources), "elements": sum(p.numel() for p in sources)}
    for call, tasks in {"multi_avg_fn": functions, "update_parameters": updates}.items():
        rows.append({**size, "call": call, **compare(tasks, device, seconds)})
    return rows


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("models", nargs="*", help=f"{' and '.join(LARGE_MODELS)} by default")
    args = parser.parse_args()
    models = find_models(args.models or (["mnist_mlp"] if args.quick else LARGE_MODELS))
    report, seconds, rows = Report("averaging", args), 0.0 if args.quick else 1.0, []
    for model, shapes in models.items():
        progress(model)
        workload = Workload.random(shapes, args.device)
        rows.append({"model": model, **in_the_step(workload, args.device, 3 * seconds)})
    report.add("max_grad_norm and ema_decay against torch's clip, fused AdamW and lerp", rows)
    report.add(
        "The average of a small network in a separate model",
        (row for widths in NETWORKS for row in in_another_model(widths, args.device, seconds)),
    )


if __name__ == "__main__":
    main()

"""Time the rules that take sparse gradients beside torch's, on look-ups in a large table."""

import itertools
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor, nn

import torchgd
from benchmarks.report import Report, argument_parser, progress
from torchgd.selftest.timing import Task, interleave

RULES: dict[str, tuple[str, dict[str, Any]]] = {
    "SGD": ("SGD", {"lr": 0.01}),
    "SGD with momentum": ("SGD", {"lr": 0.01, "momentum": 0.9}),
    "Adagrad": ("Adagrad", {}),
    "SparseAdam": ("SparseAdam", {}),
}
WIDTH = 64
# torch's sparse momentum grows with every step, so both sides start again after this many.
STEPS_A_LIFE = 10


class Contender:
    def __init__(self, make: Callable[..., Any], table: Tensor, grads: list[Tensor]) -> None:
        self.param = nn.Parameter(table.clone())
        self.optimizer = make([self.param])
        self._grads, self._steps = itertools.cycle(grads), itertools.count(1)

    def prepare(self) -> None:
        if next(self._steps) % STEPS_A_LIFE == 0:
            self.optimizer.state[self.param].pop("momentum_buffer", None)
        self.param.grad = next(self._grads).clone()


def look_ups(table: Tensor, count: int) -> Tensor:
    """The gradient that `nn.Embedding(sparse=True)` gives: unsorted, and with repeats."""
    rows = torch.randint(len(table), (1, count), device=table.device)
    values = torch.randn(count, WIDTH, device=table.device)
    return torch.sparse_coo_tensor(rows, values, table.shape, check_invariants=True)


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    report, rows, speed_ups = Report("sparse", args), [], []
    torch.manual_seed(0)
    torch.sparse.check_sparse_tensor_invariants.disable()
    table = torch.randn(10_000 if args.quick else 1_000_000, WIDTH, device=args.device)
    for label, (name, options) in RULES.items():
        for count in (100,) if args.quick else (100, 1_000, 10_000, 100_000):
            progress(f"{label}, {count} rows")
            grads = [look_ups(table, count) for _ in range(STEPS_A_LIFE)]
            sides = {
                side: Contender(partial(getattr(module, name), **options), table, grads)
                for side, module in (("torchgd", torchgd), ("torch", torch.optim))
            }
            tasks = {side: Task(c.optimizer.step, c.prepare) for side, c in sides.items()}
            for task in 2 * list(tasks.values()):
                task.prepare()
                task.run()
            torch.testing.assert_close(sides["torchgd"].param, sides["torch"].param)
            timings = interleave(
                tasks, args.device, 0 if args.quick else 1, rounds=3 if args.quick else STEPS_A_LIFE
            )
            speed_up = timings["torch"].median / timings["torchgd"].median
            speed_ups.append(speed_up)
            rows.append({"rule": label, "rows": count, "speed-up": speed_up, **timings})
    report.add(f"A table of {len(table):,} rows of {WIDTH}", rows)
    report.add(
        "Speed-ups", [{"geometric mean": geometric_mean(speed_ups), "worst": min(speed_ups)}]
    )


if __name__ == "__main__":
    main()

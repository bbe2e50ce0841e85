"""Fixed costs: a step on two elements, the first step of a process, many tensors and groups."""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator

from torch.optim import Optimizer

from benchmarks import CHECKOUT
from benchmarks.contenders import OURS, RULES, contenders, in_groups, ours, torchs
from benchmarks.race import Race
from benchmarks.report import Report, Row, argument_parser, progress
from torchgd.selftest.timing import Timing, interleave
from torchgd.selftest.trial import Trial, Workload

# Numbers of tensors and of groups.
SIZES = [(50, 1), (1_000, 1), (1_000, 1_000), (5_000, 1), (50_000, 1), (50_000, 1_000)]


class Empty(Optimizer):
    """Costs what torch's wrapper around every `step` costs."""

    def step(self) -> None:  # type: ignore[override]
        pass


def tiny_steps(rules: Iterable[str], device: str, seconds: float) -> Iterator[Row]:
    workload = Workload.random([(2,)], device)
    empty = Trial(lambda params: Empty(params, {}), workload)
    for rule in rules:
        progress(rule)
        tasks = Race.on(workload, contenders(rule, device, rivals=["fused"])).tasks()
        tasks["empty step"] = empty.task()
        timings = interleave(tasks, device, seconds)
        overhead = timings[OURS].median - timings["empty step"].median
        yield {"rule": rule, "µs beyond empty": overhead * 1e6, OURS: timings[OURS], **timings}


def first_steps(device: str, repeats: int) -> Iterator[Row]:
    # The first of torchgd's two processes fills the cache that the second reads.
    processes = {"torchgd, cold": OURS, "torchgd, disk cache": OURS, "torch": "torch.optim"}
    runs = defaultdict(list)
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"NUMBA_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
            for name, module in processes.items():
                progress(name)
                command = [sys.executable, "-m", "benchmarks.first_step", module, device]
                output = subprocess.check_output(command, env=environment, cwd=CHECKOUT)
                runs[name].append(json.loads(output))
    for name, seconds in runs.items():
        stages = {stage: Timing.of([run[stage] for run in seconds]) for stage in seconds[0]}
        yield {"process": name, **stages}


def scaling(sizes: Iterable[tuple[int, int]], device: str, seconds: float) -> Iterator[Row]:
    for tensors, groups in sizes:
        progress(f"{tensors} tensors in {groups} groups")
        # torch's other paths take several times longer still: many seconds a step at the largest.
        plain = {"torch fused": torchs("Adam", fused=True), OURS: ours("Adam")}
        makers = {name: in_groups(make, groups) for name, make in plain.items()}
        result = Race.on(Workload.random(tensors * [(16,)], device), makers).run(seconds)
        each = result.timings[OURS].median / tensors
        yield {"tensors": tensors, "groups": groups, "µs a tensor": each * 1e6, **result.columns()}


def group_per_tensor(tensors: int, device: str, seconds: float) -> Iterator[Row]:
    workload = Workload.random(tensors * [(16,)], device)
    for name, make in contenders("Adam", device).items():
        makers = {"one group": make, "a group per tensor": in_groups(make, tensors)}
        timings = Race.on(workload, makers).run(seconds).timings
        ratio = timings["a group per tensor"].median / timings["one group"].median
        yield {"optimizer": name, **timings, "ratio": ratio}


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    device = args.device
    rules, sizes, seconds, repeats = (
        (["Adam"], SIZES[:1], 0.1, 1) if args.quick else (list(RULES), SIZES, 1.0, 3)
    )
    report = Report("latency", args)
    report.add("One parameter of two elements", list(tiny_steps(rules, device, seconds)))
    report.add("Adam in a new process", list(first_steps(device, repeats)))
    report.add("Adam on tensors of 16 elements", list(scaling(sizes, device, seconds)))
    report.add("Adam on 500 tensors of 16 elements", list(group_per_tensor(500, device, seconds)))


if __name__ == "__main__":
    main()

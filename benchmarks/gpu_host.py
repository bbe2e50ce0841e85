"""The host's share of a CUDA step, without a GPU: Triton's launch path over a driver that idles.

The kernels are compiled for sm_90 and never run. The driver's own launch call, the stream
look-up and the copy of the table to the device are not in these times.
"""

from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from benchmarks.contenders import ours
from benchmarks.report import Report, argument_parser, find_models
from benchmarks.shapes import LARGE_MODELS, SMALL_MODELS
from torchgd import backends
from torchgd.backends.cuda.batch import TritonBatch
from torchgd.selftest.timing import Task, interleave
from torchgd.selftest.trial import Trial, Workload


class IdleDriver:
    launches = 0
    utils = SimpleNamespace(
        load_binary=lambda *_: (1, 1, 0, 0, 1024),
        unload_module=lambda *_: None,
        get_device_properties=lambda _: {"max_shared_mem": 1 << 16},
    )

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        expected = 9 + len(source.signature)  # the grid, stream, function, metadata and hooks

        def launch(*arguments: Any) -> None:
            if len(arguments) != expected:
                raise TypeError(f"the launcher takes {expected} arguments, not {len(arguments)}")
            self.launches += 1

        return launch


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    triton.runtime.driver.set_active(driver := IdleDriver())
    backends.PREFERRED["cpu"] = "triton"
    TritonBatch.try_on = lambda _: None  # type: ignore[assignment]  # no kernel runs here
    report, rows = Report("gpu_host", args), []
    names = SMALL_MODELS[:1] if args.quick else SMALL_MODELS + LARGE_MODELS
    for model, shapes in find_models(names).items():
        # The host sees the number of tensors, not their sizes.
        workload = Workload.random([(16,)] * len(shapes), "cpu")
        for clip in (None, 1.0):
            trial = Trial(ours("AdamW", max_grad_norm=clip), workload)
            driver.launches = 0
            trial.optimizer.step()
            row = {"model": model, "tensors": len(shapes), "max_grad_norm": clip}
            row["launches"] = driver.launches
            task = Task(trial.optimizer.step, trial.fresh_gradients)
            rows.append(row | interleave({"host time": task}, "cpu", 0 if args.quick else 1))
    report.add("AdamW", rows)


if __name__ == "__main__":
    main()

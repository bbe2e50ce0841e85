"""Memory and time of an iteration with step_in_backward=True, beside the ordinary step.

The model is the example's GPT with 48 layers and 50 M parameters, trained with AdamW.
"""

import argparse
from itertools import accumulate

import torch
from language_model import CONTEXT, GPT
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

import torchgd
from benchmarks.report import Report, Row, argument_parser, progress
from torchgd.selftest.timing import Task, interleave

MODES = {"ordinary": False, "in backward": True}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


class Training:
    def __init__(self, args: argparse.Namespace, in_backward: bool) -> None:
        torch.manual_seed(0)
        model = GPT(args.width, args.layers, hidden=4 * args.width)
        self.model = model.to(args.device, DTYPES[args.dtype])
        self.params = list(model.parameters())
        self.optimizer = torchgd.AdamW(self.params, step_in_backward=in_backward)
        self.text = torch.randint(256, (args.batch, CONTEXT + 1), device=args.device)

    def iterate(self) -> None:
        logits = self.model(self.text[:, :-1])
        nn.functional.cross_entropy(logits.flatten(0, 1), self.text[:, 1:].flatten()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def peak_bytes(self) -> int:
        """Of the next iteration: the weights, the state, and the most that it allocates beside."""
        states = [t for state in self.optimizer.state.values() for t in state.values()]
        held, device = sum(t.nbytes for t in (*self.params, *states)), self.text.device.type
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            self.iterate()
        events = profiler.profiler.kineto_results.events()
        changes = sorted(
            (event.start_ns(), event.nbytes())
            for event in events
            if event.name() == "[memory]" and event.device_type().name.lower() == device
        )
        return held + max(accumulate(size for _, size in changes))

    def share_alive(self) -> float:
        """The most gradients that exist at once in the next iteration, by their elements."""
        counts = []

        def count(arriving: Tensor) -> None:
            counts.append(
                arriving.numel() + sum(p.numel() for p in self.params if p.grad is not None)
            )

        handles = [param.register_hook(count) for param in self.params]
        self.iterate()
        for handle in handles:
            handle.remove()
        return max(counts) / sum(p.numel() for p in self.params)


def measure(trainings: dict[str, Training], device: str, seconds: float) -> list[Row]:
    rows = {}
    for name, training in trainings.items():
        progress(name)
        rows[name] = {
            "step": name,
            "peak MB, first iteration": training.peak_bytes() / 1e6,
            "peak MB": training.peak_bytes() / 1e6,
            "gradients alive, %": 100 * training.share_alive(),
        }
    timings = interleave({name: Task(t.iterate) for name, t in trainings.items()}, device, seconds)
    ordinary = timings["ordinary"].median
    return [
        row
        | {"iteration": timings[name], "longer by, %": 100 * (timings[name].median / ordinary - 1)}
        for name, row in rows.items()
    ]


def main() -> None:
    parser = argument_parser(__doc__)
    add = parser.add_argument
    add("--layers", type=int, default=48, metavar="N")
    add("--width", type=int, metavar="N", help="296 by default, or 64 with --quick")
    add("--batch", type=int, default=2, metavar="N", help=f"sequences of {CONTEXT} tokens")
    add("--dtype", choices=DTYPES, default="float32")
    args = parser.parse_args()
    args.width = args.width or (64 if args.quick else 296)
    trainings = {name: Training(args, in_backward) for name, in_backward in MODES.items()}
    millions = sum(p.numel() for p in trainings["ordinary"].params) / 1e6
    Report("backward", args).add(
        f"{args.layers} layers, {millions:.1f} M {args.dtype} parameters, "
        f"{args.batch * CONTEXT} tokens",
        measure(trainings, args.device, 0.0 if args.quick else 15.0),
    )


if __name__ == "__main__":
    main()

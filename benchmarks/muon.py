"""Muon's whole step beside torch's, on the hidden matrices of a transformer.

ONEDNN_MAX_CPU_ISA=AVX2 shows a processor that has no bfloat16 products. Give it --widths 96 128,
since torch then takes minutes on the others.
"""

import torch

import torchgd
from benchmarks.contenders import ORACLE, OURS
from benchmarks.report import Report, Row, argument_parser, progress
from benchmarks.shapes import transformer_matrices
from torchgd.optimizers.newton_schulz import multiplies_bfloat16
from torchgd.selftest.timing import interleave
from torchgd.selftest.trial import Trial, Workload

WIDTHS = [96, 128, 384, 768]


def measure(width: int, layers: int, device: str, seconds: float) -> Row:
    progress(f"width {width}")
    workload = Workload.random(transformer_matrices(width, layers), device)
    trials = {OURS: Trial(torchgd.Muon, workload), ORACLE: Trial(torch.optim.Muon, workload)}
    ours, torchs = (trial.update() for trial in trials.values())
    timings = interleave({name: trial.task() for name, trial in trials.items()}, device, seconds)
    return {
        "width": width,
        **timings,
        "speed-up": timings[ORACLE].median / timings[OURS].median,
        "updates differ by, %": 100 * ((ours - torchs).norm() / torchs.norm()).item(),
    }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=WIDTHS, metavar="N")
    parser.add_argument("--layers", type=int, metavar="N", help="12 by default, or 1 with --quick")
    args = parser.parse_args()
    layers, seconds = args.layers or (1 if args.quick else 12), 0.0 if args.quick else 1.0
    products = "bfloat16" if multiplies_bfloat16(torch.device(args.device)) else "float32"
    Report("muon", args).add(
        f"{4 * layers} matrices of float32 weights, with torchgd's products in {products}",
        (measure(width, layers, args.device, seconds) for width in args.widths),
    )


if __name__ == "__main__":
    main()

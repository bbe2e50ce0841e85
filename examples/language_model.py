"""Train a small GPT with AdamW and with Muon, each beside torch's, and plot loss against seconds.

python examples/language_model.py                    on the help texts that ship with Python
python examples/language_model.py --text book.txt    on any file, byte by byte
"""

import argparse
import time
from pathlib import Path
from pydoc_data.topics import topics
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import torchgd

CONTEXT = 32
BATCH_SIZE = 16  # 512 tokens a step
HELD_OUT = 200  # passages
EVALUATIONS = 15
LIBRARIES = {"torchgd": torchgd, "torch": torch.optim}
ADAMW = {"lr": 3e-3, "weight_decay": 0.01}
MUON = ADAMW | {"adjust_lr_fn": "match_rms_adamw"}  # with which AdamW's rate serves Muon too


class GPT(nn.Module):
    def __init__(self, width: int, depth: int, hidden: int, vocabulary: int = 256) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, hidden, 0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, text: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=text.device)
        hidden = self.tokens(text) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)


class Passages(NamedTuple):
    """Each target is the byte after its input."""

    train_x: Tensor
    train_y: Tensor
    test_x: Tensor
    test_y: Tensor

    @classmethod
    def of(cls, text: bytes, held_out: int = HELD_OUT, device: str = "cpu") -> "Passages":
        if len(text) <= (needed := (held_out + BATCH_SIZE) * CONTEXT):
            raise ValueError(f"the text has {len(text):,} bytes, but needs more than {needed:,}")
        tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8).long()
        passages = tokens.unfold(0, CONTEXT + 1, CONTEXT)
        order = torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))
        train, test = passages[order[held_out:]].to(device), passages[order[:held_out]].to(device)
        return cls(train[:, :-1], train[:, 1:], test[:, :-1], test[:, 1:])


class Run(NamedTuple):
    """The held-out loss after so many seconds of training."""

    seconds: list[float]
    losses: list[float]


def python_help() -> bytes:
    """Real English, in ASCII, that every Python install has."""
    return " ".join(" ".join(topics.values()).split()).encode("ascii", errors="ignore")


def make_optimizers(library: ModuleType, name: str, model: GPT) -> list[Optimizer]:
    """Muon takes the hidden matrices, and leaves the rest to AdamW. torch needs two optimizers."""
    if name == "AdamW":
        return [library.AdamW(model.parameters(), **ADAMW)]
    if library is torchgd:
        return [torchgd.muon_and_adamw(model, muon=MUON, adamw=ADAMW)]
    hidden = dict.fromkeys(p for p in model.layers.parameters() if p.ndim == 2)
    rest = [p for p in model.parameters() if p not in hidden]
    return [library.Muon(list(hidden), **MUON), library.AdamW(rest, **ADAMW)]


def train(library: ModuleType, name: str, data: Passages, args: argparse.Namespace) -> Run:
    torch.manual_seed(args.seed)
    model = GPT(args.width, args.depth, hidden=4 * args.width).to(args.device)
    optimizers = make_optimizers(library, name, model)
    batches = torch.randint(len(data.train_x), (1 + args.steps, BATCH_SIZE)).to(args.device)

    def loss(inputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())

    def seconds_to_learn(batches: Tensor) -> float:
        start = time.perf_counter()
        for batch in batches:
            model.zero_grad()
            loss(data.train_x[batch], data.train_y[batch]).backward()
            for optimizer in optimizers:
                optimizer.step()
        if args.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    seconds_to_learn(batches[:1])  # the first step compiles kernels, and is not counted
    run, elapsed = Run([], []), 0.0
    for stretch in batches[1:].chunk(EVALUATIONS):
        elapsed += seconds_to_learn(stretch)
        run.seconds.append(elapsed)
        with torch.no_grad():
            run.losses.append(loss(data.test_x, data.test_y).item())
    return run


def plot_curves(runs: dict[str, Run], title: str, path: Path) -> None:
    from torchgd.plot import style  # the benchmarks use the model, and need no matplotlib

    ax = style.new_axes()
    for (label, run), line in zip(runs.items(), style.styles(runs.items()), strict=True):
        ax.plot(run.seconds, run.losses, label=label, **line)
    ax.set(xlabel="seconds of training", ylabel="held-out loss", title=title)
    ax.grid(alpha=0.25)
    style.add_legend(ax)
    path.parent.mkdir(parents=True, exist_ok=True)
    ax.figure.figure.savefig(path, dpi=150)
    print(f"The curves are in {path}.")


def parse_arguments() -> argparse.Namespace:
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="Python's help topics by default")
    add("--steps", type=int, default=300)
    add("--width", type=int, default=96)
    add("--depth", type=int, default=4)
    add("--seed", type=int, default=0)
    add("--device", choices=devices, default=devices[0])
    add("--plot", type=Path, default=Path("out/language_model.png"), metavar="FILE")
    args = parser.parse_args()
    for name in ("steps", "width", "depth"):
        if getattr(args, name) < 1:
            parser.error(f"--{name} must be positive, got {getattr(args, name)}")
    if args.width % 2:
        parser.error(f"--width must be even, for two heads, got {args.width}")
    return args


def main() -> None:
    args = parse_arguments()
    try:
        data = Passages.of(
            args.text.read_bytes() if args.text else python_help(), device=args.device
        )
    except (OSError, ValueError) as error:
        raise SystemExit(f"--text: {error}") from None
    title = f"GPT of width {args.width} and depth {args.depth}: {args.steps} steps, {args.device}"
    print(f"{title}\n{'optimizer':14}{'held-out loss':>14}{'seconds':>9}")
    runs = {}
    for name in ("AdamW", "Muon"):
        for whose, library in LIBRARIES.items():
            run = runs[label := f"{whose} {name}"] = train(library, name, data, args)
            print(f"{label:14}{run.losses[-1]:14.3f}{run.seconds[-1]:9.2f}", flush=True)
    plot_curves(runs, title, args.plot)


if __name__ == "__main__":
    main()

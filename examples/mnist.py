"""Train on MNIST with torchgd's optimizers, each beside torch's built-in from the same seed."""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from mnist_data import Mnist, load_mnist
from torch import nn
from torch.optim import Optimizer
from tqdm import tqdm

import torchgd
from torchgd.optimizers.points import holding_result
from torchgd.plot import colour

BATCH_SIZE = 64
OPTIONS: dict[str, dict[str, float]] = {
    "SGD": {"lr": 0.1},
    "Momentum": {"lr": 0.01, "momentum": 0.9},
    "NAG": {"lr": 0.01, "momentum": 0.9},
    "Adagrad": {"lr": 0.01},
    "Adadelta": {"lr": 1.0},
    "RMSprop": {"lr": 0.001, "alpha": 0.9},
    "Adam": {"lr": 0.001},
    "AdamW": {"lr": 0.001},
    "Adamax": {"lr": 0.002},
    "NAdam": {"lr": 0.002},
    "RAdam": {"lr": 0.001},
    "ASGD": {"lr": 0.1},
    "Rprop": {"lr": 0.001},
    "Lion": {"lr": 0.0001},
    "NormalizedGD": {"lr": 0.1},
    "Adafactor": {"lr": 0.01},
    "LAMB": {"lr": 0.01},
    "LARS": {"lr": 1.0},
    "AdamWScheduleFree": {"lr": 0.0025},
    "Prodigy": {"lr": 1.0},
    "Muon": {"lr": 0.003},
}
# Under a constant learning rate these are the same rules as torchgd's Momentum and NAG.
TORCH_SPELLING: dict[str, Callable[..., Optimizer]] = {
    "Momentum": torch.optim.SGD,
    "NAG": partial(torch.optim.SGD, nesterov=True),
}
ROW = "{:<19}{:<8}{:>9}{:>8}{:>11}{:>8}{:>15}"
# A bar is drawn only on a terminal: in a pipe or a file every redraw would stay.
progress = partial(tqdm, leave=False, disable=None)

MODELS: dict[str, Callable[[], nn.Module]] = {
    "mlp": lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)),
    "cnn": lambda: nn.Sequential(
        nn.Conv2d(1, 8, kernel_size=5, stride=2),
        nn.ReLU(),
        nn.Conv2d(8, 16, kernel_size=3, stride=2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 5 * 5, 10),
    ),
}


@dataclass
class Run:
    """Training loss and test accuracy of each epoch, and the seconds that each step takes."""

    optimizer: Optimizer
    losses: list[float] = field(default_factory=list)
    accuracies: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)


Runs = dict[str, tuple[Run, Run | None]]


def train(make: Callable[..., Optimizer], data: Mnist, args: argparse.Namespace, label: str) -> Run:
    torch.manual_seed(args.seed)
    model = MODELS[args.model]().to(args.device)
    optimizer = make(model.parameters())
    run = Run(optimizer)
    samples = len(data.train_y)

    for epoch in range(1, args.epochs + 1):
        batches = torch.randperm(samples).to(args.device).split(args.batch_size or samples)
        total_loss = 0.0
        for batch in progress(batches, f"{label}, epoch {epoch}/{args.epochs}"):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(data.train_x[batch]), data.train_y[batch])
            loss.backward()
            start = clock(args.device)
            optimizer.step()
            run.step_seconds.append(clock(args.device) - start)
            total_loss += loss.item() * len(batch)

        with torch.no_grad(), holding_result(optimizer):
            correct = model(data.test_x).argmax(dim=1) == data.test_y
        run.losses.append(total_loss / samples)
        run.accuracies.append(100 * correct.float().mean().item())
    return run


def clock(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def muon_beside_adamw(params: Iterable[nn.Parameter], lr: float) -> Optimizer:
    """Muon takes only the hidden layers' weights."""
    *body, head, bias = params
    hidden, rest = [p for p in body if p.ndim > 1], [p for p in body if p.ndim == 1]
    muon = torchgd.Muon(hidden, lr, adjust_lr_fn="match_rms_adamw", kind="filter")
    return torchgd.Combined(muon, torchgd.AdamW([*rest, head, bias], lr))


def train_both(name: str, data: Mnist, args: argparse.Namespace) -> tuple[Run, Run | None]:
    """Train with torchgd's optimizer, then with torch's if it has one."""
    # Smaller batches give noisier gradients, which need shorter steps.
    shrink = math.sqrt(min((args.batch_size or BATCH_SIZE) / BATCH_SIZE, 1))
    options = OPTIONS[name] | {"lr": args.lr or OPTIONS[name]["lr"] * shrink}
    if name == "Muon":  # torch's cannot train a whole model
        return train(partial(muon_beside_adamw, lr=options["lr"]), data, args, "torchgd Muon"), None
    ours = train(partial(getattr(torchgd, name), **options), data, args, f"torchgd {name}")
    built_in = TORCH_SPELLING.get(name) or getattr(torch.optim, name, None)
    if built_in is None:
        return ours, None
    return ours, train(partial(built_in, **options), data, args, f"torch {name}")


def table_row(name: str, pair: tuple[Run, Run | None]) -> str:
    def accuracy(run: Run | None) -> str:
        return f"{run.accuracies[-1]:.2f}" if run else "-"

    def step_time(run: Run | None) -> str:
        later_steps = run.step_seconds[1:] if run else []
        return f"{statistics.median(later_steps) * 1e6:.0f}" if later_steps else "-"

    backend = torchgd.explain(pair[0].optimizer)[0].backend
    first_step = f"{pair[0].step_seconds[0]:.2f}"
    return ROW.format(name, backend, *map(accuracy, pair), *map(step_time, pair), first_step)


def train_all(names: list[str], data: Mnist, args: argparse.Namespace) -> Runs:
    """Print each optimizer's row of the table as soon as it has trained."""
    print(f"{'test accuracy, %':>44}{'median step, µs':>19}{'first step, s':>15}")
    print(ROW.format("optimizer", "backend", "torchgd", "torch", "torchgd", "torch", "torchgd"))
    runs = {}
    for name in progress(names, "optimizers"):
        runs[name] = train_both(name, data, args)
        with tqdm.external_write_mode():
            print(table_row(name, runs[name]), flush=True)
    print("\nThe first step compiles the kernel or reads it from disk; the median leaves it out.")
    if "Rprop" in runs:
        print("Rprop is made for exact gradients: try it with --batch-size all.")
    return runs


def plot_curves(runs: Runs, title: str, path: Path) -> None:
    """Give each optimizer a panel, the most accurate first, with the others behind it in grey."""
    columns = min(len(runs), 5)
    rows = math.ceil(len(runs) / columns)
    figure = Figure(figsize=(max(2.5 * columns, 7.5), 1.9 * rows + 1.5), layout="constrained")
    ranked = sorted(runs, key=lambda name: runs[name][0].accuracies[-1], reverse=True)
    for place, name in enumerate(ranked):
        first = figure.axes[0] if place else None
        ax = figure.add_subplot(rows, columns, place + 1, sharex=first, sharey=first, yscale="log")
        ours, theirs = runs[name]
        epochs = range(1, len(ours.losses) + 1)
        for other in filter(name.__ne__, runs):
            ax.plot(epochs, runs[other][0].losses, color="0.87", linewidth=0.8)
        ax.plot(epochs, ours.losses, ".-", color=colour(name), linewidth=2)
        if theirs:
            ax.plot(epochs, theirs.losses, "x", color="black")
        ax.set_title(f"{name}: {ours.accuracies[-1]:.1f}%", fontsize="medium")
        ax.locator_params(axis="x", integer=True, min_n_ticks=1)
        ax.tick_params(which="both", labelleft=place % columns == 0)
    figure.supxlabel("epoch")
    figure.supylabel("training loss")
    figure.suptitle(f"{title}\nlines: torchgd, with its test accuracy; crosses: torch")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
    print(f"The curves are in {path}.")


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--optimizer", nargs="+", choices=[*OPTIONS, "all"], default=["all"])
    add("--model", choices=MODELS, default="mlp")
    add(
        "--batch-size",
        type=lambda text: None if text == "all" else positive_int(text),
        default=BATCH_SIZE,
        metavar="all|1|N",
        help="batch, stochastic or mini-batch descent (default: %(default)s)",
    )
    add("--epochs", type=positive_int, default=5)
    add("--lr", type=float, help="one learning rate in place of each optimizer's own")
    add("--seed", type=int, default=0)
    add("--device", choices=devices, default=devices[0])
    add("--data", type=Path, metavar="DIR", help="torchvision's root directory for the full set")
    add("--download", action="store_true", help="fetch the full set if it is missing")
    add("--plot", type=Path, default=Path("out/mnist.png"), metavar="FILE")
    args = parser.parse_args()
    if args.lr is not None and not args.lr > 0:
        parser.error(f"--lr must be positive, got {args.lr}")
    return args


def main() -> None:
    args = parse_arguments()
    try:
        data = load_mnist(args.data, args.download).to(args.device)
    except FileNotFoundError as error:
        raise SystemExit(error) from None
    names = list(OPTIONS) if "all" in args.optimizer else args.optimizer
    title = (
        f"{args.model.upper()} on {data.source}: batch size {args.batch_size or 'all'}, "
        f"epochs {args.epochs}, {args.device}"
    )
    print(f"{title}\n")
    plot_curves(train_all(names, data, args), title, args.plot)


if __name__ == "__main__":
    main()

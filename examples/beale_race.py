"""Redraw docs/images/beale_race.gif: ten update rules racing down Beale's function."""

import argparse
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt

import torchgd
from torchgd import plot
from torchgd.surfaces import beale

GIF = Path(__file__).parents[1] / "docs" / "images" / "beale_race.gif"
STEPS = 500
# For each rule, the rate among 0.001, 0.003, 0.01, ... 10 that ends with the lowest loss.
LEARNING_RATES = {
    "SGD": 0.03,
    "Momentum": 0.003,
    "NAG": 0.003,
    "Adagrad": 1.0,
    "Adadelta": 3.0,
    "RMSprop": 0.03,
    "Adam": 0.3,
    "Adamax": 1.0,
    "NormalizedGD": 0.01,
    "Newton": 0.3,
}


def run_race() -> dict[str, torchgd.Path]:
    """Descend with every rule; each path is labelled with its rule and rate."""
    return {
        f"{name}, lr {lr:g}": torchgd.minimize(
            beale, beale.start, partial(getattr(torchgd, name), lr=lr), steps=STEPS
        )
        for name, lr in LEARNING_RATES.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=GIF)
    output = parser.parse_args().output

    plt.switch_backend("agg")
    _, ax = plt.subplots(figsize=(8, 4.4), layout="constrained")
    ax.set_title("Beale's function, each rule at its best learning rate")
    output.parent.mkdir(parents=True, exist_ok=True)
    plot.race(beale, run_race(), frames=90, ax=ax).save(output, writer=plot.GifWriter(), dpi=90)
    print(f"Wrote {output}, {output.stat().st_size / 1000:.0f} KB")


if __name__ == "__main__":
    main()

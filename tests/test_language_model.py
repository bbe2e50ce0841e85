"""examples/language_model.py."""

import re
import sys
from pathlib import Path

import pytest
import torch
from support import params_of

import torchgd

pytest.importorskip("matplotlib")
sys.path.append(str(Path(__file__).parents[1] / "examples"))
import language_model

pytestmark = pytest.mark.ecosystem


@pytest.fixture
def run_example(monkeypatch, capsys, tmp_path):
    def run(command):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(language_model, "EVALUATIONS", 2)
        arguments = f"language_model.py --device cpu --width 16 --depth 1 {command}"
        monkeypatch.setattr(sys, "argv", arguments.split())
        language_model.main()
        rows = re.findall(r"^(torch\w* \w+) +([\d.]+)", capsys.readouterr().out, re.MULTILINE)
        return {label: float(loss) for label, loss in rows}

    return run


def test_each_optimizer_learns_as_torchs_does(run_example):
    losses = run_example("--steps 30")
    for name in ("AdamW", "Muon"):
        assert losses[f"torchgd {name}"] < 4.5  # guessing scores 5.55
        assert losses[f"torchgd {name}"] == pytest.approx(losses[f"torch {name}"], abs=0.01)
    assert Path("out/language_model.png").read_bytes().startswith(b"\x89PNG")


def test_a_named_text_may_be_in_any_language(run_example, tmp_path):
    (tmp_path / "book.txt").write_text(1000 * "λόγος ", encoding="utf-8")
    assert len(run_example("--text book.txt --steps 1")) == 4


@pytest.mark.parametrize(("name", "message"), [("absent", "No such file"), ("short", "5 bytes")])
def test_a_text_that_cannot_serve_is_an_error(run_example, tmp_path, name, message):
    (tmp_path / "short").write_text("Hello")
    with pytest.raises(SystemExit, match=message):
        run_example(f"--text {name}")


@pytest.mark.parametrize("command", ["--steps 0", "--width 7", "--depth -1"])
def test_a_bad_argument_is_named(run_example, capsys, command):
    with pytest.raises(SystemExit):
        run_example(command)
    assert command.split()[0] in capsys.readouterr().err.splitlines()[-1]


def test_both_libraries_give_muon_the_same_matrices():
    model = language_model.GPT(8, 2, 16)
    [pair] = language_model.make_optimizers(torchgd, "Muon", model)
    separate = language_model.make_optimizers(torch.optim, "Muon", model)
    assert [set(params_of(o)) for o in pair.members] == [set(params_of(o)) for o in separate]

import json
import runpy
import sys
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise

import pytest
import torch

import torchgd
from benchmarks import (
    backward,
    fit,
    latency,
    muon,
    paths,
    precision,
    quality,
    runtime,
    sparse,
    step,
    trainer,
    training,
)
from benchmarks.bandwidth import QUEUED_STEPS, Streams, bytes_moved
from benchmarks.contenders import ORACLE, OURS, PACKAGE_OF, RULES, contenders, ours, torchs
from benchmarks.modes import MODES
from benchmarks.race import Race, Result
from benchmarks.shapes import model_shapes
from torchgd.selftest import timing
from torchgd.selftest.timing import Task, Timing, interleave
from torchgd.selftest.trial import Trial, Workload

pytestmark = pytest.mark.ecosystem


@pytest.fixture
def workload():
    return Workload.random([(8, 3, 2, 2), (20, 30), (30,)], "cpu")


@pytest.fixture
def run_step_benchmark(monkeypatch, tmp_path):
    def run(command):
        monkeypatch.setattr(sys, "argv", ["benchmarks", *command.split(), "--out", str(tmp_path)])
        step.main()

    return run


def test_tasks_take_turns_and_each_run_is_prepared():
    log = []
    tasks = {name: Task(partial(log.append, name), partial(log.append, "-")) for name in "ab"}
    timings = interleave(tasks, "cpu", rounds=4, turn_seconds=0)
    assert log[::2] == ["-"] * 8
    assert [sorted(log[start + 1 : start + 4 : 2]) for start in (0, 4, 8, 12)] == [["a", "b"]] * 4
    assert timings["a"].samples == 4


def test_a_timing_prints_its_median_and_spread():
    assert str(Timing.of([0.001, 0.0018, 0.002, 0.0022, 0.1])) == "2 ms ±10%"
    assert str(Timing.of([0.00025])) == "250 µs"


@pytest.mark.parametrize(
    ("model", "tensors", "elements"),
    [
        ("mnist_mlp", 4, 101_770),
        ("small_tensors", 500, 297_000),
        ("gpt2_small", 148, 124_439_808),
        ("gpt2_medium", 292, 354_823_168),
    ],
)
def test_built_in_shapes(model, tensors, elements):
    shapes = model_shapes(model)
    assert (len(shapes), sum(torch.Size(shape).numel() for shape in shapes)) == (tensors, elements)


def test_each_step_has_new_gradients(workload):
    trial = Trial(torchs("SGD"), workload)
    old = trial.params[0].grad
    trial.fresh_gradients()
    assert trial.params[0].grad.data_ptr() != old.data_ptr()
    assert (trial.params[0].grad != old).all()


@pytest.mark.parametrize("rule", RULES)
def test_all_of_a_rules_contenders_agree(rule, workload):
    makers = contenders(rule, "cpu", ["foreach", "fused", *PACKAGE_OF.values()])
    makers |= {OURS: ours(rule, fused=False)}
    assert Race.on(workload, makers).trials.keys() == makers.keys()


def test_a_wrong_or_failing_rival_is_not_timed(workload):
    rivals = {"wrong": torchs("SGD", maximize=True), "failing": torchs("SGD", momentum=-1)}
    result = Race.on(workload, {ORACLE: torchs("SGD"), **rivals}).run(seconds=0)
    assert list(result.timings) == [ORACLE]
    assert result.excluded == {"wrong": "wrong update", "failing": "raises ValueError"}


def test_a_wrong_update_from_torchgd_ends_the_run(workload):
    with pytest.raises(RuntimeError, match="differs"):
        Race.on(workload, {ORACLE: torchs("Adam"), OURS: torchs("RMSprop")})


def summary(rivals, **rules):
    names = {"ours": OURS, "default": ORACLE, "fused": "torch fused", "compiled": "torch compiled"}
    results = {
        ("a", rule): Result(
            {names.get(key, key): Timing.of([s]) for key, s in seconds.items() if s},
            {names[key]: "raises RuntimeError" for key, s in seconds.items() if not s},
        )
        for rule, seconds in rules.items()
    }
    return {row["against"]: row["geometric mean"] for row in step.summarise(results, rivals)}


def test_the_summary_compares_with_the_fastest_rival_of_each_kind():
    means = summary(
        ["foreach", "fused", "deepspeed"],
        Adam={"ours": 1, "default": 9, "fused": 2, "deepspeed": 1.5},
        Adagrad={"ours": 1, "default": 8, "fused": None},
        Lion={"ours": 1, "default": 18},
    )
    assert means == pytest.approx(
        {
            "torch's fastest uncompiled path, rules with a fused kernel": 2,
            "torch's fastest uncompiled path, rules without one": 8,
            "torch's fastest uncompiled path, all its rules": 4,
            "the fastest uncompiled rival, Adam and AdamW": 1.5,
            "plain torch operations, rules marked *": 18,
            "the fastest rival of any kind": 6,
        }
    )


@pytest.mark.parametrize(
    ("rival", "label", "mean"),
    [("compiled", "torch default", 9), ("fused", "the faster of torch default and torch fused", 2)],
)
def test_a_run_without_all_of_torchs_paths_names_those_it_had(rival, label, mean):
    means = summary([rival], Adam={"ours": 1, "default": 9, rival: 2})
    assert means[label] == means[f"{label}, Adam and AdamW"] == pytest.approx(mean)
    assert not any("fastest uncompiled" in against for against in means)


def test_a_rule_with_a_package_has_its_own_row_and_stays_out_of_the_others():
    adam = {"ours": 1, "default": 9, "fused": 2}
    means = summary(
        ["foreach", "fused", "timm"],
        Adam=adam,
        Adafactor={"ours": 1, "default": 10, "torch foreach": 12},
        LAMB={"ours": 1, "default": 2, "timm loop": 5, "timm foreach": 4},
        Prodigy={"ours": 1, "default": 7},
    )
    assert means == pytest.approx(
        summary(["foreach", "fused"], Adam=adam)
        | {
            "the faster of torch default and torch foreach, Adafactor": 10,
            "the faster of timm foreach and timm loop, LAMB": 4,
            "plain torch operations, Prodigy": 7,
        }
    )


def test_queued_steps_get_other_gradients_and_no_wait_between_them(workload, monkeypatch):
    trial, log = Trial(torchs("SGD"), workload), []
    trial.optimizer.register_step_pre_hook(lambda *_: log.append(trial.params[0].grad.data_ptr()))
    clock = timing._clock
    monkeypatch.setattr(timing, "_clock", lambda *given: log.append(None) or clock(*given))
    assert Streams("cpu", elements=100).share_when_queued(trial, moved=1000) > 0
    queues = [list(steps) for is_step, steps in groupby(log, bool) if is_step]
    assert {len(queue) for queue in queues} == {QUEUED_STEPS}
    assert all(first != second for queue in queues for first, second in pairwise(queue))


def test_an_interrupted_run_keeps_its_rows_and_sums_up(run_step_benchmark, tmp_path, monkeypatch):
    def progress(message):
        if "Adam" in message:
            assert "| SGD " in (tmp_path / "step-cpu.md").read_text(encoding="utf-8")
            raise KeyboardInterrupt

    monkeypatch.setattr(step, "progress", progress)
    with pytest.raises(KeyboardInterrupt):
        run_step_benchmark("mnist_mlp --rules SGD Adam --rivals fused --seconds 0")
    assert "SGD on mnist_mlp" in (tmp_path / "step-cpu.md").read_text(encoding="utf-8")


def test_the_runtime_benchmark_sets_each_case_beside_torch(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["runtime", "--quick", "--out", str(tmp_path)])
    runtime.main()
    tables = json.loads((tmp_path / "runtime-cpu.json").read_text(encoding="utf-8"))["tables"]
    assert [len(rows) for rows in tables.values()] == [2, 1, 1, 2]
    assert all(row["speed-up"] > 0 for rows in tables.values() for row in rows)


@pytest.mark.parametrize(
    ("active", "steps"), [(runtime.the_next_few, {1}), (runtime.all_and_then_a_few, {1, 2})]
)
def test_few_tensors_have_a_gradient_and_all_get_state(active, steps):
    trial = Trial(torchs("Adam"), replace(Workload.random(12 * [(2,)], "cpu"), active=active), 3)
    assert [p.grad is not None for p in trial.params] == 8 * [False] + 4 * [True]
    assert {trial.optimizer.state[p]["step"].item() for p in trial.params} == steps


def test_a_trial_of_views_has_views_of_its_own_matrix():
    matrix = torch.randn(5, 3)
    trial = Trial(torchs("SGD"), Workload(list(matrix.unbind(1)), list(torch.ones(3, 5))))
    (storage,) = {p.untyped_storage().data_ptr() for p in trial.params}
    assert storage != matrix.data_ptr()
    assert {p.stride() for p in trial.params} == {(3,)}


def test_the_muon_benchmark_times_steps_that_agree(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["muon", "--quick", "--widths", "32", "--out", str(tmp_path)])
    muon.main()
    tables = json.loads((tmp_path / "muon-cpu.json").read_text(encoding="utf-8"))["tables"]
    [[row]] = tables.values()
    assert row["speed-up"] > 0 and row["updates differ by, %"] < 5


def test_the_backward_benchmark_sees_gradients_freed(monkeypatch, tmp_path):
    arguments = ["--quick", "--layers", "8", "--batch", "1", "--out", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["backward", *arguments])
    backward.main()
    tables = json.loads((tmp_path / "backward-cpu.json").read_text(encoding="utf-8"))["tables"]
    [[ordinary, ours]] = tables.values()
    assert ours["gradients alive, %"] <= 25 and ordinary["gradients alive, %"] == 100
    assert ours["peak MB"] < ordinary["peak MB"]


def test_the_averaging_benchmark_times_averages_that_agree(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["averaging", "--quick", "--out", str(tmp_path)])
    runpy.run_module("benchmarks.averaging", run_name="__main__")
    tables = json.loads((tmp_path / "averaging-cpu.json").read_text(encoding="utf-8"))["tables"]
    assert [len(rows) for rows in tables.values()] == [1, 8]


def test_adam_moves_28_bytes_an_element():
    trial = Trial(torchs("Adam"), Workload.random([(10_000,)], "cpu"))
    assert bytes_moved(trial, gradient_reads=1) / 10_000 == pytest.approx(28, abs=0.01)


def test_the_step_benchmark_writes_a_table_json_and_a_chart(run_step_benchmark, tmp_path):
    pytest.importorskip("matplotlib")
    run_step_benchmark("mnist_mlp --rules Adam --rivals fused --seconds 0 --tag test")
    saved = json.loads((tmp_path / "step-cpu-test.json").read_text(encoding="utf-8"))
    (row,) = saved["tables"]["mnist_mlp: 4 tensors, 101,770 elements"]
    fastest = min(row[rival]["median"] for rival in (ORACLE, "torch fused"))
    assert row["speed-up"] == pytest.approx(fastest / row[OURS]["median"])
    assert saved["machine"]["torch"].startswith(torch.__version__.split("+")[0])
    assert "| Adam " in (tmp_path / "step-cpu-test.md").read_text(encoding="utf-8")
    assert (tmp_path / "step-cpu-test.png").read_bytes().startswith(b"\x89PNG")


def test_an_unknown_model_is_named(run_step_benchmark):
    pytest.importorskip("torchvision")
    with pytest.raises(SystemExit, match="unknown model 'resnet51'"):
        run_step_benchmark("resnet51")


@pytest.mark.parametrize("path", paths.CASES)
def test_every_path_has_a_rival_with_the_same_update(path, workload):
    assert paths.measure(paths.CASES[path], workload, "cpu", seconds=0)["speed-up"] is not None


@pytest.mark.parametrize(
    ("mode", "held"),
    [("fp32", 16), ("bf16", 8), ("bf16, master weights", 10), ("bf16, int8 state", 6.03)],
)
def test_measured_bytes_a_parameter(mode, held):
    dtype, make = MODES[mode]
    row = precision.memory(make, Workload.random([(100_000,)], "cpu").to(dtype))
    assert row["bytes a parameter"] == pytest.approx(held, abs=0.1)
    assert row["peak MB"] >= held / 10


def test_the_language_model_learns_in_bf16():
    data = quality.language_reference()
    problem = quality.Problem(quality.tiny_transformer, data, 8, lr=0.01, steps=30)
    # Guessing among the 128 bytes scores 4.85.
    assert quality.final_loss(problem, MODES["bf16"], seed=0, device="cpu") < 3.5


def test_whole_training_gives_every_contender_the_same_batches(monkeypatch):
    monkeypatch.setattr(training, "EARLY", 2)
    monkeypatch.setattr(training, "STEPS_A_TURN", 2)
    images, labels = torch.randn(200, 1, 28, 28), torch.arange(200) % 10
    data = training.Mnist(images, labels, images, labels, "noise")
    accuracies = [row["test accuracy, %"] for row in training.measure(data, 64, 6, "cpu")]
    assert accuracies == pytest.approx([accuracies[0]] * 3, abs=1)
    assert accuracies[0] > 20


def test_latency_rows_set_torchgd_beside_its_rivals():
    (tiny,) = latency.tiny_steps(["Adam"], "cpu", seconds=0)
    (grouped,) = latency.scaling([(6, 3)], "cpu", seconds=0)
    assert {OURS, "torch fused", "empty step"} <= tiny.keys()
    assert all(isinstance(grouped[name], Timing) for name in (OURS, "torch fused"))


@pytest.mark.parametrize("batch_size", [None, 16])
def test_the_hand_written_loop_does_the_work_of_fit(batch_size, monkeypatch):
    monkeypatch.setattr(fit, "CHUNK_SIZE", 16)
    data, losses = (torch.randn(40, 3), torch.randn(40, 1)), []

    def by_fit(problem, size):
        return torchgd.fit(*problem, batch_size=size, epochs=fit.EPOCHS, progress=False).loss[-1]

    for train in (fit.by_hand, by_fit):
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 1)
        optimizer = torchgd.SGD(model.parameters(), lr=0.1)
        losses.append(train(fit.Problem(model, torch.nn.MSELoss(), data, optimizer), batch_size))
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_the_trainer_benchmark_times_every_case():
    rows = trainer.measure([(4, 3), (3,)], "cpu", rounds=1)
    assert {row["case"]: row["time"].samples for row in rows} == dict.fromkeys(trainer.CASES, 1)


def test_the_sparse_benchmark_times_every_rule(monkeypatch, tmp_path):
    monkeypatch.setattr("sys.argv", ["sparse", "--quick", "--out", str(tmp_path)])
    sparse.main()
    rows, _ = json.loads((tmp_path / "sparse-cpu.json").read_text())["tables"].values()
    assert [row["rule"] for row in rows] == list(sparse.RULES)

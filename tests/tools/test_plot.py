import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

import torchgd
from torchgd import History, minimize
from torchgd.surfaces import ravine

plt = pytest.importorskip("matplotlib.pyplot")
Image = pytest.importorskip("PIL.Image")
plot = torchgd.plot

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # Overflow while drawing.


@pytest.fixture(autouse=True)
def headless():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def bowl(point):
    return point[0] ** 2 + point[1] ** 2


def descend(lr, steps=10, fn=bowl, start=(4.0, 2.0)):
    return minimize(fn, start, partial(torch.optim.SGD, lr=lr), steps=steps)


def lines(ax):
    """Draw the figure, so that a fault in rendering shows, and return the labelled lines."""
    ax.figure.canvas.draw()
    handles, labels = ax.get_legend_handles_labels()
    return dict(zip(labels, handles, strict=True))


def test_importing_torchgd_does_not_import_matplotlib():
    code = "import sys, torchgd; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_optimizer_has_a_colour_of_its_own():
    exported = [getattr(torchgd, name) for name in torchgd.__all__]
    names = [
        item.__name__
        for item in exported
        if isinstance(item, type) and issubclass(item, torchgd.FusedOptimizer)
    ]
    names = {*names, "Newton", "LBFGS", "unknown"} - {"FusedOptimizer"}
    assert len({plot.colour(name) for name in names}) == len(names) > 10
    assert plot.colour("torch.optim.Adam") == plot.colour("adam, lr 0.1") == plot.colour("Adam")


@pytest.mark.parametrize(
    "draw", [partial(plot.contours, bowl), partial(plot.surface, bowl), plot.losses]
)
def test_colours_follow_the_label_and_repeats_are_dashed(draw):
    path = descend(0.1)
    drawn = lines(draw({"other": path, "Adam": path, "Adam, again": path}))
    assert drawn["Adam"].get_color() == drawn["Adam, again"].get_color() == plot.colour("Adam")
    assert drawn["other"].get_color() != plot.colour("Adam")
    assert [line.get_linestyle() for line in drawn.values()] == ["-", "-", "--"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_contours_draw_the_path_on_the_given_axes(device):
    weights = torch.tensor([1.0, 2.0], device=device)

    def fn(point):
        return weights @ point**2

    path = descend(0.1, fn=fn, start=weights)
    ax = plt.subplots()[1]
    assert plot.contours(fn, path, ax=ax) is ax
    assert lines(ax)["SGD"].get_xydata().tolist() == path.points.tolist()


@pytest.mark.parametrize("fn", [bowl, lambda p: bowl(p) if p[0] < 9 else 0 * bowl(p)])
def test_contour_lines_lie_at_their_level(fn):
    contour_lines = plot.contours(fn, limits=((-1, 3), (-2, 1))).collections[1]
    for level, line in zip(contour_lines.levels, contour_lines.get_paths(), strict=True):
        np.testing.assert_allclose((line.vertices**2).sum(axis=1), level, atol=2e-4)


def test_the_projection_lies_on_the_floor_under_the_path():
    path = descend(0.01, fn=ravine, start=ravine.start)
    ax = plot.surface(ravine, path)
    on_surface, on_floor = (np.array(line.get_data_3d()) for line in ax.lines)
    assert on_surface.tolist() == [*path.points.T.tolist(), path.values.tolist()]
    assert on_floor.tolist() == [*path.points.T.tolist(), [ax.get_zlim()[0]] * 11]


@pytest.mark.parametrize("draw", [plot.contours, plot.surface])
@pytest.mark.parametrize("steps", [20, 1000], ids=["finite", "overflowed"])
def test_a_diverging_path_does_not_move_the_frame(draw, steps):
    alone = draw(bowl, descend(0.25))
    both = draw(bowl, {"right": descend(0.25), "wrong": descend(1.5, steps)})
    assert list(lines(both)) == ["right", "wrong (diverged)" if steps == 1000 else "wrong"]
    assert (both.get_xlim(), both.get_ylim()) == (alone.get_xlim(), alone.get_ylim())


@pytest.mark.parametrize("log", [True, False])
def test_a_diverging_loss_does_not_set_the_scale(log):
    curves = {"right": descend(0.25), "wrong": descend(1.5, 1000), "broken": [20, np.inf, np.nan]}
    ax = plot.losses(curves, log=log)
    assert len(lines(ax)) == 3
    low, high = ax.get_ylim()
    assert low < 20 / 4**10 < 20 < high < 200 * 20


def test_a_history_is_drawn_by_epoch_with_its_validation_loss():
    ax = plot.losses(History([3.0, 1.0], [4.0, 2.0], name="Adam"))
    assert {label: line.get_xydata().tolist() for label, line in lines(ax).items()} == {
        "Adam": [[1, 3], [2, 1]],
        "Adam, validation": [[1, 4], [2, 2]],
    }
    assert (ax.get_xlabel(), ax.get_yscale()) == ("epoch", "log")
    assert plot.losses([1.0, -1.0]).get_yscale() == "linear"


def test_a_race_runs_paths_of_any_length_to_their_ends(tmp_path):
    paths = {"long": descend(0.1, 16), "short": descend(0.2, 3)}
    ax = plt.subplots(figsize=(3, 2))[1]
    plot.race(bowl, paths, frames=5, ax=ax).save(
        tmp_path / "race.gif", writer=plot.GifWriter(), dpi=50
    )
    with Image.open(tmp_path / "race.gif") as gif:
        assert gif.n_frames == 5
    for line, label in zip(*ax.get_legend_handles_labels(), strict=True):
        assert line.get_xydata().tolist() == paths[label].points.tolist()


@pytest.mark.parametrize(
    ("draw", "error", "message"),
    [
        (lambda: plot.contours(bowl), ValueError, "limits"),
        (lambda: plot.contours(bowl, descend(0.1, start=(1, 2, 3))), ValueError, r"has \(3,\)"),
        (lambda: plot.contours(bowl, torch.ones(3, 2)), TypeError, "minimize"),
        (lambda: plot.surface(ravine, ax=plt.subplots()[1]), TypeError, "3-D"),
        (lambda: plot.losses(History()), ValueError, "finite value"),
        (lambda: plot.race(ravine, []), ValueError, "one path"),
    ],
)
def test_bad_arguments_are_named(draw, error, message):
    with pytest.raises(error, match=message):
        draw()


def test_input_that_cannot_be_drawn_is_named():
    with pytest.raises(ValueError, match="dict of curves"):
        plot.losses([[3, 2, 1], [4, 2, 1]])
    with pytest.raises(ValueError, match="no finite value"):
        plot.contours(lambda p: p.sum() * torch.nan, limits=((0, 1), (0, 1)))


@pytest.mark.parametrize("start", [2.0, [2.0]])
def test_a_function_of_one_variable_is_drawn_with_its_paths(start):
    paths = {
        str(lr): torchgd.minimize(torch.square, start, partial(torch.optim.SGD, lr=lr), steps=30)
        for lr in (0.25, 9)
    }
    ax = plot.function(torch.square, paths)
    graph, steps = (line.get_xydata() for line in ax.lines[:2])
    assert graph[:, 1] == pytest.approx(graph[:, 0] ** 2)
    assert steps[:3].tolist() == [[2, 4], [1, 1], [0.5, 0.25]]
    assert ax.get_xlim() == pytest.approx((-0.5, 2.5)) and ax.get_ylim()[1] < 7
    with pytest.raises(ValueError, match=r"plot\.function"):
        plot.contours(torch.square, paths)


def test_a_function_alone_needs_limits():
    assert plot.function(torch.sin, limits=(0, 3)).get_xlim() == (0, 3)
    for limits in (None, (1, 1), ((0, 1), (0, 1))):
        with pytest.raises(ValueError, match="limits"):
            plot.function(torch.sin, limits=limits)


def test_a_metric_is_drawn_for_training_and_validation():
    history = torchgd.History(metrics={"f1": [0.5, 0.75]}, validation_metrics={"f1": [0.25, 0.5]})
    lines = [line.get_xydata().tolist() for line in plot.metric(history, "f1").lines]
    assert lines == [[[1, 0.5], [2, 0.75]], [[1, 0.25], [2, 0.5]]]
    with pytest.raises(ValueError, match=r"\['f1'\], but not 'auc'"):
        plot.metric(history, "auc")


def test_a_table_gives_a_curve_a_column_and_what_is_missing_leaves_a_gap():
    table = pytest.importorskip("pandas").DataFrame({"a": [3, None, 1], "b": [None, 2, 1]})
    ax = plot.losses(table.astype("Float64"))
    assert [line.get_label() for line in ax.lines] == ["a", "b"]
    for line in (ax.lines[0], plot.losses(np.ma.masked_equal([3, 9, 1], 9)).lines[0]):
        np.testing.assert_equal(line.get_ydata(), [3, np.nan, 1])

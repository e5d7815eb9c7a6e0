"""Summaries, diagrams, plots and progress. Users' text stays text in each."""

import csv
import re
from types import SimpleNamespace
from xml.etree import ElementTree

import jax
import matplotlib
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit import models
from nnkit.display import plots
from tests.support import labels, no_compilation, normal, random_state, refused

matplotlib.use("agg")
X = nk.input("x", (None, 4))
ODD_NAMES = ["<b>a<b>", "[red]", 'a"]-->b', "=1+1", "$x^$", "*a*", "`a`", "&lt;", ":smile:", "層"]
OPTIONS = {"loss": "cross_entropy", "optimizer": optax.sgd(0.1), "epochs": 3, "progress": False}
DATA = normal(8, 4), labels(3, 8)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    from matplotlib import pyplot

    pyplot.close("all")


def cells(shown):
    """The rows of an HTML table, by their first cell."""
    _, *rows = ElementTree.XML(shown._repr_html_()).iter("tr")
    by_name = {}
    for first, *rest in rows:
        by_name[first.text] = [cell.text or "" for cell in rest]
    return by_name


def footer(table):
    return str(table).splitlines()[-1]


def test_a_summary_counts_without_making_weights():
    model = nk.input("x", (None, 100_000)) >> nk.dense(1_000_000) >> nk.batch_norm()
    with no_compilation():
        table = nk.summary(model)
    assert cells(table)["dense_0"] == [
        "dense",
        "(None, 1000000)",
        "100,001,000,000",
        "400.0 GB",
        "",
    ]
    assert footer(table) == "100,003,000,000 parameters and 2,000,000 buffer values in 400.0 GB"


def test_a_state_gives_dtypes_and_frozen_marks():
    model = X >> nk.dense(8) >> nk.dense(2)
    state = random_state(model, dtype=np.float16).freeze("dense_0/*", "dense_1/bias")
    table = nk.summary(model, state)
    assert cells(table)["dense_0"][2:] == ["40", "80 bytes", "frozen"]
    assert cells(table)["dense_1"][2:] == ["18", "36 bytes", "partly frozen"]
    assert footer(table) == "58 parameters (16 trainable, 42 frozen) in 116 bytes"
    with refused("dense_1"):
        nk.summary(X >> nk.dense(8), state)


def test_shared_and_tied_weights_count_once():
    both = nk.shared(nk.dense(4))
    table = nk.summary(X >> both >> both)
    assert footer(table) == "20 parameters in 80 bytes"
    assert [row[-1] for row in cells(table).values()] == ["", "", "shared"]
    model = nk.input("x", (None, None)) >> nk.embedding(7, 3) >> nk.dense(7)
    table = nk.summary(nk.tie(model, "dense_0/kernel", "embedding_0/table", transpose=True))
    assert cells(table)["dense_0"][1:] == ["(None, None, 7)", "7", "28 bytes", "tied"]
    assert footer(table).startswith("28 parameters")


def test_an_example_gives_the_shapes_that_are_not_declared():
    model = nk.input("x") >> nk.conv(2, 3) >> nk.flatten()
    assert "x=" in footer(nk.summary(model))
    assert cells(nk.summary(model, x=normal(5, 6, 6, 1)))["flatten_0"][1] == "(5, 32)"


def test_blocks_and_repeats_fold():
    model = X >> nk.repeat(30, nk.block(nk.dense(4) >> nk.relu(), name="unit"), name="stack")
    assert list(cells(nk.summary(model, depth=0))) == ["x", "stack"]
    rows = cells(nk.summary(model))
    assert rows["stack"][:3] == ["repeat of 30", "(None, 4)", "600"]
    assert rows["stack/0/unit/dense_0"][2] == "20"
    assert rows["stack/1 to 29"][:3] == ["29 more alike", "(None, 4)", "580"]


def test_resnet_50_has_its_published_size_on_one_screen():
    table = nk.summary(models.resnet())
    assert footer(table).startswith("25,557,032 parameters") and len(cells(table)) <= 40


def boxes_and_arrows(source):
    def text(label):
        return re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label.partition("<br>")[0])

    boxes = {box: text(label) for box, label in re.findall(r'(n\d+) ?[\[(]+"([^"]*)"', source)}
    arrows = re.findall(r"^ *(n\d+) -.*> (n\d+)$", source, re.MULTILINE)
    return list(boxes.values()), {(boxes[a], boxes[b]) for a, b in arrows}


def test_a_diagram_has_branches_blocks_and_shapes():
    model = nk.add(X, X >> nk.block(nk.dense(4), name="side"))
    source = nk.diagram(model)
    _, arrows = boxes_and_arrows(source)
    assert arrows == {("x (input)", "add_0"), ("x (input)", "dense_0"), ("dense_0", "add_0")}
    assert re.search(
        r'subgraph n\d+ \["side \(block\)"\]\s+n\d+\["dense_0<br>\(None, 4\)"\]\s+end', source
    )
    assert model._repr_mimebundle_() == {"text/vnd.mermaid": source}


def test_a_model_that_cannot_run_still_shows_itself():
    broken = nk.add(X, X >> nk.dense(3))
    assert "add_0" in broken._repr_mimebundle_()["text/vnd.mermaid"]
    with refused("add_0"):
        nk.summary(broken)


def test_a_state_shows_statistics_and_stays_short():
    state = nk.ModelState({"a": {"w": np.float32([[1, 3]] * 500)}})
    assert cells(state) == {"a/w": ["params", "float32[500, 2]", "2", "1", "1", "3"]}
    assert "mean 2  std 1  min 1  max 3" in repr(state)
    large = jax.eval_shape(lambda: nk.build(X >> nk.repeat(100, nk.dense(4)))[0](0))
    assert len(repr(large).splitlines()) < 40 and "170 more" in repr(large)


@pytest.mark.parametrize("name", ODD_NAMES)
def test_a_name_stays_text(name, tmp_path, capsys):
    model = X >> nk.dense(3, name=name)
    assert name in cells(nk.summary(model)) and f"\n{name} " in str(nk.summary(model))
    assert f"{name}/bias" in cells(random_state(model))
    source = nk.diagram(model)
    assert boxes_and_arrows(source)[0] == ["x (input)", f"{name} (dense)"]
    assert name.isalpha() or name not in source

    logger = nk.callbacks.csv_logger(tmp_path / "log.csv")
    options = OPTIONS | {"progress": True, "metrics": {name: "accuracy"}, "callbacks": [logger]}
    run = nk.fit(model, DATA, **options)
    assert f"  {name} 0." in capsys.readouterr().out
    heading = next(csv.reader((tmp_path / "log.csv").read_text("utf-8").splitlines()))[-1]
    assert heading == ("'=1+1" if name == "=1+1" else name)
    if name.isascii():  # matplotlib's own font has few other scripts
        figures = run.plot(name), nk.plot_confusion_matrix([[1]], [name])
        for figure in figures:
            figure.canvas.draw()
        assert figures[0].axes[0].get_title() == name


def test_control_characters_are_escaped():
    assert "a\\x1b[2J\\nb" in str(nk.summary(X >> nk.relu(name="a\x1b[2J\nb")))


def test_curves_stand_beside_their_validation():
    metrics = ["accuracy", "confusion_matrix"]
    run = nk.fit(X >> nk.dense(3), DATA, validation=DATA, metrics=metrics, **OPTIONS)
    loss, accuracy = run.plot().axes
    assert [list(line.get_ydata()) for line in loss.lines] == [
        run.history["loss"],
        run.history["val_loss"],
    ]
    assert accuracy.get_title() == "accuracy"
    with refused("lose.*loss"):
        run.plot("lose")


def test_a_live_plot_is_drawn_while_the_run_goes_on(tmp_path):
    path, there = tmp_path / "curves.png", []
    callbacks = [nk.callbacks.live_plot(path=path), lambda _: there.append(path.exists())]
    nk.fit(X >> nk.dense(3), DATA, callbacks=callbacks, **OPTIONS)
    assert there == [True] * 3 and path.read_bytes().startswith(b"\x89PNG")
    with refused("path="):
        nk.fit(X >> nk.dense(3), DATA, callbacks=[nk.callbacks.live_plot()], **OPTIONS)


def test_a_confusion_matrix_is_shaded_by_row():
    axes = nk.plot_confusion_matrix([[3, 1, 0], [0, 0, 0], [0, 0, 9]], "abc").axes[0]
    assert axes.images[0].get_array().tolist() == [[0.75, 0.25, 0], [0, 0, 0], [0, 0, 1]]
    assert {text.get_position(): text.get_text() for text in axes.texts} == {
        (0, 0): "3",
        (1, 0): "1",
        (2, 2): "9",
    }
    with refused("square"):
        nk.plot_confusion_matrix([[1, 2]])
    with refused("2 classes, but 1 labels"):
        nk.plot_confusion_matrix(np.eye(2), ["a"])


def test_a_live_plot_waits_four_times_as_long_as_it_took_to_draw(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=100, drawn=[])

    def take_a_second(*_):
        clock.drawn.append(clock.now)
        clock.now += 1

    monkeypatch.setattr(plots, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(plots, "curves", take_a_second)
    view = plots.LiveCurves(tmp_path / "curves.svg")
    view.start()
    for clock.now in range(100, 112, 2):
        view.draw({}, [], final=clock.now == 110)
    assert clock.drawn == [100, 106, 110]

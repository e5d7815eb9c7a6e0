"""Callbacks and the progress display."""

import csv
import pty
import struct
import sys
from functools import partial
from itertools import takewhile
from math import nan

import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit import callbacks
from nnkit.storage import container
from nnkit.training.spans import LoopStep
from tests.support import close, refused

# Each epoch is one step, which lowers the weight by 0.1. Validation is best at 0.7.
MODEL = nk.input("x", (None, 1)) >> nk.dense(1, use_bias=False, kernel_init="ones")


def fit(*hooks, epochs=8, **options):
    options = {"validation": ([[1.0]], [0.7]), "progress": False, **options}
    data, optimizer = ([[1.0]], [-9.0]), optax.sgd(0.1)
    return nk.fit(
        MODEL, data, loss="mae", optimizer=optimizer, epochs=epochs, callbacks=hooks, **options
    )


def resumed(folder, *hooks, **options):
    return fit(*hooks, checkpoint_dir=folder / "run", resume=True, **options)


def weight(state):
    return state.params["dense_0"]["kernel"].item()


def test_early_stopping_restores_the_best_state():
    run = fit(callbacks.early_stopping(patience=2))
    close(np.array(run.history["val_loss"]), [0.2, 0.1, 0, 0.1, 0.2])
    close(weight(run.state), 0.7)
    close(weight(fit(callbacks.early_stopping(patience=2, restore_best=False)).state), 0.5)


def test_a_callback_can_serve_two_runs():
    stopper = callbacks.early_stopping(patience=1)
    assert fit(stopper).history == fit(stopper).history


def test_keep_best(tmp_path):
    fit(callbacks.keep_best(tmp_path / "new" / "best"))
    close(weight(nk.load(tmp_path / "new" / "best")[1]), 0.7)


def test_the_rate_falls_on_a_plateau():
    run = fit(callbacks.reduce_lr_on_plateau(factor=0.5, patience=1, min_scale=0.25), epochs=7)
    close(weight(run.state), 0.6 - 0.05 - 0.025 - 0.025)


def rows_of(path):
    with open(path, newline="") as file:
        return list(csv.reader(file))


def board(folder, tag):
    """The value of a tag at each step. As in TensorBoard, a start hides the steps from its own on."""
    from tensorboardX.proto.event_pb2 import Event

    records = b"".join(path.read_bytes() for path in sorted(folder.iterdir()))
    points = []
    while records:
        (size,) = struct.unpack("<Q", records[:8])
        event = Event.FromString(records[12 : 12 + size])
        records = records[16 + size :]
        if event.session_log.status == event.session_log.START:
            points = [point for point in points if point[0] < event.step]
        points += [(event.step, v.simple_value) for v in event.summary.value if v.tag == tag]
    return points


def test_csv_and_tensorboard_hold_each_epoch_as_it_ends_and_across_a_resume(tmp_path):
    log = tmp_path / "new" / "log.csv"
    counts = []

    def count(_):
        counts.append((len(rows_of(log)) - 1, len(board(tmp_path / "board", "loss"))))

    hooks = callbacks.csv_logger(log), callbacks.tensorboard(tmp_path / "board"), count
    for epochs in (2, 3):
        run = resumed(tmp_path, *hooks, epochs=epochs, metrics={"=1+1": "mse"})
    assert counts == [(1, 1), (2, 2), (3, 3)]
    header, *rows = rows_of(log)
    assert header == ["epoch", "loss", "'=1+1", "val_loss", "val_=1+1"]
    assert [float(row[1]) for row in rows] == run.history["loss"]
    close(board(tmp_path / "board", "loss"), [(1, 10), (2, 9.9), (3, 9.8)])


def test_a_callbacks_figures_reach_the_history_the_loggers_and_later_monitors(tmp_path):
    def add(event):
        event.logs["distance"] = np.float32(abs(event.epoch - 2))
        event.logs["note"] = object()
        if event.epoch == 2:
            event.logs["rare"] = 7

    loggers = callbacks.csv_logger(tmp_path / "log.csv"), callbacks.tensorboard(tmp_path / "board")
    hooks = *loggers, add, callbacks.early_stopping("distance", mode="min", patience=1)
    resumed(tmp_path, *hooks, epochs=2)
    run = resumed(tmp_path, *hooks)
    assert list(run.history) == ["loss", "val_loss", "distance", "rare"]
    assert (run.history["distance"], run.history["rare"]) == ([1, 0, 1], [nan, 7, nan])
    assert [row[3] for row in rows_of(tmp_path / "log.csv")] == ["distance", "1.0", "0.0", "1.0"]
    assert board(tmp_path / "board", "distance") == [(1, 1), (2, 0), (3, 1)]
    assert board(tmp_path / "board", "rare") == [(2, 7)]
    close(weight(run.state), 0.8)


def test_an_epoch_writes_no_more_as_the_history_grows(tmp_path):
    log = tmp_path / "log.csv"

    def mark(event):
        event.logs["matrix"] = np.eye(2)
        if event.epoch == 2:
            log.write_bytes(log.read_bytes().replace(b"epoch", b"EPOCH"))

    resumed(tmp_path, callbacks.csv_logger(log), mark, epochs=6)
    assert [row[0] for row in rows_of(log)] == ["EPOCH", *"123456"]
    older, newer = (container.read(path)[0] for path in sorted(tmp_path.glob("run/step-*")))
    assert len(older) == len(newer)
    history = resumed(tmp_path, callbacks.csv_logger(log), mark, epochs=6).history
    close(history["matrix"], [np.eye(2)] * 6)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda _: callbacks.early_stopping("valid_loss"), {}, "Did you mean 'val_loss'"),
        (lambda _: callbacks.reduce_lr_on_plateau(), {"validation": None}, "pass validation="),
        (lambda folder: callbacks.keep_best(folder / "best", "los", mode="min"), {}, "'loss'"),
        (lambda folder: callbacks.live_plot("lose", path=folder / "a.png"), {}, "'loss'"),
        (lambda folder: callbacks.live_plot(path=folder / "a.doc"), {}, "image format"),
        (lambda _: callbacks.live_plot(), {}, "path="),
        (callbacks.keep_best, {}, "is a folder"),
        (callbacks.csv_logger, {}, "is a folder"),
        (lambda _: callbacks.csv_logger(f"{__file__}/log.csv"), {}, "Cannot write"),
        (lambda _: callbacks.Callback(), {"validation": ([[1.0]], [[1.0, 2]])}, "shape"),
        (
            lambda _: callbacks.Callback(),
            {"validation": [([[1.0]], [1.0]), ([[1.0]], [[1.0, 2]])]},
            "shape",
        ),
    ],
)
def test_what_can_be_known_is_refused_before_the_first_step(tmp_path, make, options, message):
    steps = []
    with refused(message, Exception):
        fit(callbacks.Callback(on_step=steps.append), make(tmp_path), **options)
    assert steps == []


def test_a_monitor_that_no_callback_added_after_all_costs_no_work(tmp_path):
    with refused("Cannot monitor 'val_auc'") as caught:
        resumed(tmp_path, lambda _: None, callbacks.early_stopping("val_auc", mode="max"))
    assert caught.value.run.history["loss"] == [10]
    run = resumed(tmp_path, lambda _: None, callbacks.early_stopping())
    assert run.history == fit(callbacks.early_stopping()).history


def test_a_small_gain_renews_no_patience_but_is_restored():
    run = fit(callbacks.early_stopping("loss", min_delta=0.5, patience=2))
    assert len(run.history["loss"]) == 3
    close(weight(run.state), 0.7)


def test_a_stopped_run_goes_on_with_more_patience(tmp_path):
    for patience, epochs in [(1, 4), (1, 4), (3, 6), (2, 6)]:
        run = resumed(tmp_path, callbacks.early_stopping(patience=patience))
        assert len(run.history["loss"]) == epochs
        close(weight(run.state), 0.7)
    assert run.history == fit(callbacks.early_stopping(patience=3)).history


def test_another_monitor_forgets_the_old_best(tmp_path):
    resumed(tmp_path, callbacks.early_stopping(patience=1))
    close(weight(resumed(tmp_path, callbacks.early_stopping("loss", patience=1)).state), 0.2)


def test_a_users_stop_holds_across_a_resume(tmp_path):
    resumed(tmp_path, lambda event: event.epoch == 2 and event.stop())
    assert len(resumed(tmp_path, lambda _: None).history["loss"]) == 2


def test_a_monitor_that_is_nan_is_no_improvement(tmp_path):
    def score(event):
        event.logs["score"] = nan if event.epoch != 2 else 1.0

    run = fit(score, callbacks.early_stopping("score", mode="max", patience=2))
    assert len(run.history["loss"]) == 4
    close(weight(run.state), 0.8)
    keep_best = partial(callbacks.keep_best, tmp_path / "best")
    for monitor in (callbacks.early_stopping, callbacks.reduce_lr_on_plateau, keep_best):
        with refused("'score' was not finite in any epoch", FloatingPointError):
            fit(lambda event: event.logs.update(score=nan), monitor("score", mode="max"))


def test_one_logger_keeps_two_stages_in_order_also_across_a_resume(tmp_path):
    def script(*more):
        hooks = callbacks.csv_logger(tmp_path / "log"), callbacks.tensorboard(tmp_path / "board")
        first = resumed(tmp_path / "first", *hooks, epochs=2, validation=None)
        resumed(tmp_path / "second", *hooks, *more, epochs=3, state=first.state)

    with pytest.raises(ZeroDivisionError):
        script(lambda event: 1 / (event.epoch - 2))
    script()
    expected = [(1, 10), (2, 9.9), (3, 9.8), (4, 9.7), (5, 9.6)]
    header, *rows = rows_of(tmp_path / "log")
    assert header == ["epoch", "loss", "val_loss"]
    close([(int(row[0]), float(row[1])) for row in rows], expected)
    assert [row[2] == "nan" for row in rows] == [True, True, False, False, False]
    close(board(tmp_path / "board", "loss"), expected)


def test_a_second_stage_must_beat_the_first_and_a_fresh_run_need_not(tmp_path):
    keep = callbacks.keep_best(tmp_path / "best")
    first = fit(keep, epochs=4)
    fit(keep, epochs=2, state=first.state)
    close(weight(nk.load(tmp_path / "best")[1]), 0.7)
    fit(keep, epochs=1)
    close(weight(nk.load(tmp_path / "best")[1]), 0.9)


def test_hooks_are_called_in_order_and_can_stop_the_run():
    calls = []

    def note(name):
        return lambda event: (calls.append((name, event.step)), event.step == 4 and event.stop())

    hooks = {name: note(name[3:]) for name in ("on_start", "on_step", "on_end")}
    fit(callbacks.Callback(every=2, **hooks))
    assert calls == [("start", 0), ("step", 2), ("step", 4), ("end", 4)]


def test_an_epoch_callback_leaves_an_epoch_in_one_compiled_call(monkeypatch):
    optimizer, calls = optax.sgd(0.0), []
    run_span = LoopStep.run_span
    monkeypatch.setattr("nnkit.training.loop.CALL_SECONDS", 60)  # however busy the machine
    monkeypatch.setattr(LoopStep, "run_span", lambda *args: calls.append(args) or run_span(*args))
    counts = []
    options = {"epochs": 4, "batch_size": 1, "callbacks": [lambda _: counts.append(len(calls))]}
    nk.fit(
        MODEL, (np.ones((50, 1)),) * 2, loss="mae", optimizer=optimizer, progress=False, **options
    )
    assert min(np.diff(counts)) == 1


def test_a_log_file_gets_one_plain_line_an_epoch(capsys):
    fit(epochs=2, progress=True, metrics={"[red]": "mse"})
    lines = capsys.readouterr().out.splitlines()
    assert [line[:9] for line in lines] == ["epoch 1/2", "epoch 2/2"]
    assert lines[0].endswith("loss 10.0000  [red] 100.0000  val_loss 0.2000  val_[red] 0.0400")


def test_a_terminal_gets_a_bar_and_its_cursor_back(monkeypatch):
    reader, writer = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with open(writer, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        fit(epochs=2, progress=True)
        print("\nthe end", flush=True)
        with open(reader, encoding="utf-8") as lines:  # one read may come before the last write
            screen = "".join(takewhile(lambda line: "the end" not in line, lines))
    assert "━" in screen and "epoch 2/2" in screen
    assert screen.rindex("\x1b[?25h") > screen.rindex("\x1b[?25l")

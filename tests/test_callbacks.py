"""Callbacks and the progress display."""

import csv
import os
import pty
import struct
import subprocess
import sys

import numpy as np
import optax

import nnkit as nk
from nnkit import callbacks
from nnkit.training.run.steps import Steps
from tests.support import ROOT, close, refused

# Each epoch is one step, which lowers the weight by 0.1. Validation is best at 0.7.
MODEL = nk.input("x", (None, 1)) >> nk.dense(1, use_bias=False, kernel_init="ones")


def fit(*hooks, epochs=8, **options):
    options = {"validation": ([[1.0]], [0.7]), "progress": False, **options}
    data, optimizer = ([[1.0]], [-9.0]), optax.sgd(0.1)
    return nk.fit(
        MODEL, data, loss="mae", optimizer=optimizer, epochs=epochs, callbacks=hooks, **options
    )


def weight(state):
    return state.params["dense_0"]["kernel"].item()


def test_early_stopping_restores_the_best_state():
    run = fit(callbacks.early_stopping(patience=2))
    close(np.array(run.history["val_loss"]), [0.2, 0.1, 0, 0.1, 0.2])
    close(weight(run.state), 0.7)
    close(weight(fit(callbacks.early_stopping(patience=2, restore_best=False)).state), 0.5)
    with refused("Did you mean 'val_loss'"):
        fit(callbacks.early_stopping("valid_loss"))


def test_a_callback_can_serve_two_runs():
    stopper = callbacks.early_stopping(patience=1)
    assert fit(stopper).history == fit(stopper).history


def test_keep_best(tmp_path):
    fit(callbacks.keep_best(tmp_path / "best"))
    close(weight(nk.load(tmp_path / "best")[1]), 0.7)


def test_the_rate_falls_on_a_plateau():
    run = fit(callbacks.reduce_lr_on_plateau(factor=0.5, patience=1, min_scale=0.25), epochs=7)
    close(weight(run.state), 0.6 - 0.05 - 0.025 - 0.025)


def test_csv_and_tensorboard_hold_the_history(tmp_path):
    hooks = callbacks.csv_logger(tmp_path / "log.csv"), callbacks.tensorboard(tmp_path / "board")
    run = fit(*hooks, epochs=3, metrics={"=1+1": "mse"})
    with open(tmp_path / "log.csv", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["epoch", "loss", "'=1+1", "val_loss", "val_=1+1"]
    assert [float(row[1]) for row in rows] == run.history["loss"]

    from tensorboardX.proto.event_pb2 import Event

    records, losses = b"".join(p.read_bytes() for p in sorted((tmp_path / "board").iterdir())), []
    while records:
        (size,) = struct.unpack("<Q", records[:8])
        event, records = Event.FromString(records[12 : 12 + size]), records[16 + size :]
        losses += [own.simple_value for own in event.summary.value if own.tag == "loss"]
    close(losses, run.history["loss"])


def test_hooks_are_called_in_order_and_can_stop_the_run():
    calls = []

    def note(name):
        return lambda event: (calls.append((name, event.step)), event.step == 4 and event.stop())

    hooks = {name: note(name[3:]) for name in ("on_start", "on_step", "on_end")}
    fit(callbacks.Callback(every=2, **hooks))
    assert calls == [("start", 0), ("step", 2), ("step", 4), ("end", 4)]


def test_an_epoch_callback_leaves_an_epoch_in_one_compiled_call(monkeypatch):
    optimizer, calls = optax.sgd(0.0), []
    advance = Steps.advance
    monkeypatch.setattr(Steps, "advance", lambda *args: calls.append(args) or advance(*args))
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


def test_a_terminal_gets_a_bar_and_its_cursor_back():
    reader, writer = pty.openpty()
    code = "from tests.test_callbacks import fit; fit(epochs=2, progress=True)"
    environment = {**os.environ, "TERM": "xterm"}
    subprocess.run(
        [sys.executable, "-c", code], stdout=writer, cwd=ROOT, env=environment, check=True
    )
    screen = os.read(reader, 1 << 16).decode()
    assert "━" in screen and "epoch 2/2" in screen
    assert screen.rindex("\x1b[?25h") > screen.rindex("\x1b[?25l")

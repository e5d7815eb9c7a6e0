"""Runs that count steps: `steps=` and `validate_every=`."""

import csv
import itertools
import struct
import threading

import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit.storage import container
from tests.support import close, normal, refused, same, swept
from tests.training import kills
from tests.training.runs import (
    LINE,
    MODEL,
    X,
    Y,
    assert_same_run,
    at_step,
    broken,
    files,
    fit,
    line,
)
from tests.training.sources import BATCHES, KILLED, SOURCES, Shuffled


def by_steps(folder=None, *hooks, **options):
    return fit(folder, *hooks, **{"epochs": None, "steps": 13, "validate_every": 4} | options)


def test_steps_equal_the_epochs_that_they_add_up_to():
    run, expected = by_steps(steps=20, validate_every=None), fit()
    same(run.state, expected.state)
    assert run.history == expected.history | {"step": [5, 10, 15, 20]}
    assert repr(run).startswith("Run(steps=20, ")


@pytest.mark.parametrize("length", [{"steps": 8}, {"steps": None, "epochs": 4}])
def test_a_row_is_the_mean_of_its_steps_across_passes(length):
    losses = []
    noting = nk.callbacks.Callback(on_step=lambda event: losses.append(event.logs["loss"]))
    options = {"batch_size": 4, "validate_every": 3, "validation": (X, Y), "resume": False}
    run = line(None, callbacks=[noting], **{"epochs": None} | length, **options)
    assert run.history["step"] == [3, 6, 8]
    close(run.history["loss"], [np.mean(losses[at : at + 3]) for at in (0, 3, 6)])
    close(run.history["val_loss"][-1], nk.evaluate(LINE, run.state, (X, Y), loss="huber")["loss"])


def test_an_iterator_is_read_once_and_no_further():
    numbers = itertools.count(1.0)
    batches = (np.float32([next(numbers)]) for _ in itertools.count())
    add = lambda total, batch, key: (total + batch[0], {"batch": batch[0]})  # noqa: E731
    run = nk.loop(add, 0.0, batches, steps=1500, progress=False)
    assert (run.state, next(numbers)) == (1500 * 1501 / 2, 1501)
    assert run.history == {"step": [1000, 1500], "batch": [500.5, 1250.5]}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_broken_run_resumes_exactly_and_may_be_made_longer(tmp_path, kind):
    make = SOURCES[kind]
    for step in (4, 5, 7):
        broken(tmp_path, step, data=make(), epochs=None, steps=12, validate_every=4)
    assert_same_run(by_steps(tmp_path, data=make(), steps=12), by_steps(data=make(), steps=12))
    assert_same_run(by_steps(tmp_path, data=make()), by_steps(data=make()))


def test_a_sampler_is_told_each_pass():
    data = Shuffled()
    by_steps(data=data)
    assert data.epochs == [0, 1, 2]


def test_a_stream_that_ends_early_keeps_its_steps(tmp_path):
    with refused("ended after step 5 of steps=13") as caught:
        by_steps(tmp_path, data=iter(BATCHES))
    assert caught.value.run.train_state.step == 5
    assert_same_run(by_steps(tmp_path, data=iter(BATCHES * 3)), by_steps(data=BATCHES))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 2}, "steps= or epochs=, not both"),
        ({"steps": 0}, "steps"),
        ({"validate_every": 0}, "validate_every"),
        ({"keep_checkpoints": 0}, "keep_checkpoints"),
        ({"validation": iter(BATCHES)}, "one-shot"),
    ],
)
def test_bad_options(options, message):
    with refused(message):
        by_steps(**options)


def test_a_stop_ends_the_row_and_a_monitor_counts_rows():
    stop = nk.callbacks.Callback(on_step=lambda event: event.step == 6 and event.stop())
    assert by_steps(None, stop).history["step"] == [4, 6]
    stale = nk.callbacks.early_stopping("loss", patience=1, min_delta=99)
    assert by_steps(None, stale).history["step"] == [4, 8]


def test_all_that_shows_a_run_counts_steps(tmp_path, capsys):
    from tensorboardX.proto.event_pb2 import Event

    loggers = nk.callbacks.csv_logger(tmp_path / "log"), nk.callbacks.tensorboard(tmp_path / "tb")
    run = by_steps(None, *loggers, progress=True)
    by_steps(None, *loggers, steps=5)
    assert [text[:10] for text in capsys.readouterr().out.splitlines()][::3] == [
        "step  4/13",
        "step 13/13",
    ]
    (axes,) = run.plot("loss").axes
    assert (axes.get_xlabel(), list(axes.lines[0].get_xdata())) == ("step", [4, 8, 12, 13])
    with (tmp_path / "log").open() as file:
        rows = list(csv.reader(file))
    assert [row[0] for row in rows] == ["step", "4", "8", "12", "13", "17", "18"]
    assert rows[0].count("step") == 1
    steps = []
    for path in sorted((tmp_path / "tb").iterdir()):
        content = path.read_bytes()
        while content:
            (size,) = struct.unpack("<Q", content[:8])
            event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
            steps += [event.step for value in event.summary.value if value.tag == "loss"]
    assert steps == [4, 8, 12, 13, 17, 18]


def test_train_step_accumulates():
    x, y = normal(7, 2), normal(7)

    def objective(net, batch, key):
        return (net(batch[0])[:, 0] - batch[1]) ** 2

    for goal, batch in [({"loss": "mse"}, (x, y)), ({"objective": objective}, ((x, y),))]:
        init, step = nk.train_step(LINE, optimizer=optax.sgd(1), accumulate=3, **goal)
        start = init(0)
        kernel, bias = (start.model_state.params["dense_0"][name] for name in ("kernel", "bias"))
        error = np.asarray(x @ kernel + bias[None])[:, 0] - y
        after = step(start, *batch)[0].model_state.params["dense_0"]["kernel"]
        close(after[:, 0], np.asarray(kernel)[:, 0] - 2 * x.T @ error / 7)


# Checkpoints in the background


def test_so_many_checkpoints_stay(tmp_path):
    by_steps(tmp_path, keep_checkpoints=4)
    assert [int(path.stem[5:]) for path in files(tmp_path)] == [6, 9, 12, 13]


def test_steps_go_on_during_a_write_and_leave_its_state_alone(tmp_path, monkeypatch):
    write, is_ahead = container.write, threading.Event()

    def late(*args):
        assert is_ahead.wait(20)
        write(*args)

    monkeypatch.setattr(container, "write", late)
    by_steps(tmp_path, at_step(5, is_ahead.set), keep_checkpoints=9)
    same(
        nk.load_weights(files(tmp_path)[0], MODEL).params,
        by_steps(steps=3).train_state.model_state.params,
    )


@pytest.mark.parametrize("failing", [3, 13])
def test_a_failed_write_is_raised_and_tried_again(tmp_path, monkeypatch, failing):
    write, failures = container.write, [OSError(28, "No space left on device")]

    def full(path, *args):
        if int(path.stem[5:]) == failing and failures:
            raise failures.pop()
        write(path, *args)

    monkeypatch.setattr(container, "write", full)
    with refused("No space left", OSError) as caught:
        by_steps(tmp_path)
    assert int(files(tmp_path)[-1].stem[5:]) == caught.value.run.train_state.step >= failing
    assert_same_run(by_steps(tmp_path), by_steps())


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    swept(list(itertools.product(KILLED, (False, True))), [("rows", False), ("grain", True)]),
)
def test_killed_processes_resume_bit_for_bit(tmp_path, request, case):
    source, on_s3 = case
    kills.check(2, tmp_path, source, request.getfixturevalue("bucket") if on_s3 else None)

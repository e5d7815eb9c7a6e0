"""Wherever `fit` calls out, an error or a signal there loses no finished step."""

import itertools
import os
import signal
import subprocess
import sys

import optax
import pytest

import nnkit as nk
from nnkit.display.progress import Progress
from nnkit.storage import container
from tests.support import ROOT, normal, refused
from tests.training.runs import Crash, assert_same_run

MODEL = nk.input("x", (None, 2)) >> nk.dropout(0.2) >> nk.dense(1)
BATCHES = [(normal(2, 2, seed=seed), normal(2, 1, seed=seed)) for seed in range(2)]


class Trap:
    """Counts the points that a run passes, and acts at one of them."""

    def __init__(self, where=None, action=None):
        self.where = where  # a point, and at which pass
        self.action = action
        self.passed = []
        self.steps = 0  # that a callback has seen

    def __call__(self, point):
        self.passed.append(point)
        if (point, self.passed.count(point)) == self.where:
            self.action()


class Loader:
    def __init__(self, trap, point):
        self.trap = trap
        self.point = point

    def __iter__(self):
        for batch in BATCHES:
            self.trap(self.point)
            yield batch
        self.trap(self.point)


def meddler(trap, name):
    """A callback that changes all that a callback can, before it passes its point."""

    def hook(kind):
        def call(event):
            trap.steps = event.step
            if kind in ("step", "epoch"):
                event.memory.setdefault("calls", []).append(event.step)
                event.logs[name] = sum(event.memory["calls"]) + event.logs.get("first", 0)
                event.lr_scale *= 0.9 + 0.001 * event.logs[name]
            trap(f"{name} {kind}")

        return call

    hooks = {f"on_{kind}": hook(kind) for kind in ("start", "step", "epoch", "end")}
    return nk.callbacks.Callback(**hooks)


def fit(folder, trap=None, **options):
    trap = trap or Trap()
    hooks = [meddler(trap, "first"), nk.callbacks.early_stopping(), meddler(trap, "second")]
    with pytest.MonkeyPatch.context() as patch:
        write = container.write
        patch.setattr(container, "write", lambda *args: trap("write") or write(*args))
        patch.setattr(Progress, "epoch", lambda *_: trap("print"))
        return nk.fit(
            MODEL,
            Loader(trap, "loader"),
            loss="mse",
            optimizer=optax.sgd(0.1, momentum=0.9),
            epochs=2,
            validation=Loader(trap, "validation"),
            callbacks=hooks,
            checkpoint_dir=folder,
            resume=True,
            progress=False,
            **options,
        )


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    trap = Trap()
    return fit(tmp_path_factory.mktemp("unbroken"), trap), trap.passed


def raising(error):
    def action():
        raise error

    return action


POINTS = [
    *("loader", "validation", "write", "print"),
    *map(" ".join, itertools.product(("first", "second"), ("start", "step", "epoch", "end"))),
]


@pytest.mark.parametrize("point", POINTS)
def test_an_error_at_each_point(tmp_path, unbroken, point):
    expected, passed = unbroken
    assert point in passed
    # The first batch of a loader is read for its shapes, before there is a run.
    for count in range(1 + (point in ("loader", "validation")), passed.count(point) + 1):
        folder = tmp_path / str(count)
        trap = Trap((point, count), raising(Crash))
        with pytest.raises(Crash) as caught:
            fit(folder, trap)
        assert caught.value.run.train_state.step == trap.steps
        saved = [int(path.stem[5:]) for path in folder.glob("step-*")]
        assert max(saved, default=0) == trap.steps
        assert_same_run(fit(folder), expected)


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
def test_an_exit_from_a_callback(tmp_path, unbroken, error):
    with pytest.raises(error) as caught:
        fit(tmp_path, Trap(("second step", 3), raising(error)))
    assert caught.value.__notes__ == [
        "A checkpoint holds the run up to step 3: resume=True goes on there."
    ]
    assert_same_run(fit(tmp_path), unbroken[0])


@pytest.mark.parametrize("point", [("loader", 5), ("validation", 2)])
def test_a_loader_that_dies_of_the_signal_is_no_error(tmp_path, unbroken, point):
    def die():
        os.kill(os.getpid(), signal.SIGTERM)
        raise RuntimeError("A worker was killed.")

    with pytest.raises(SystemExit) as caught:
        fit(tmp_path, Trap(point, die))
    assert caught.value.run.interrupted
    assert_same_run(fit(tmp_path), unbroken[0])


def test_an_error_from_a_childs_death_waits_for_a_safe_point(tmp_path, unbroken):
    before = signal.signal(signal.SIGCHLD, lambda *_: raising(Crash)())
    trap = Trap(("first step", 3), lambda: signal.raise_signal(signal.SIGCHLD))
    try:
        with pytest.raises(Crash):
            fit(tmp_path, trap)
    finally:
        signal.signal(signal.SIGCHLD, before)
    assert trap.passed.count("second step") == 3
    assert_same_run(fit(tmp_path), unbroken[0])


def test_a_run_whose_checkpoint_cannot_be_written_is_on_the_error(tmp_path):
    options = {"loss": "mse", "optimizer": optax.sgd(0.1, momentum=0.9), "progress": False}
    hooks = [lambda event: event.memory.update(thing=object())]
    with refused("cannot keep.*'thing'") as caught:
        nk.fit(MODEL, BATCHES, callbacks=hooks, checkpoint_dir=tmp_path, **options)
    assert_same_run(caught.value.run, nk.fit(MODEL, BATCHES, **options))


def test_a_stop_in_mid_epoch_survives_an_error_in_its_validation(tmp_path):
    def stopping(folder, trap):
        stop = nk.callbacks.Callback(on_step=lambda event: event.stop())
        options = {"loss": "mse", "optimizer": optax.sgd(0.1, momentum=0.9), "progress": False}
        options |= {"validation": Loader(trap, "validation"), "callbacks": [stop]}
        return nk.fit(MODEL, BATCHES, checkpoint_dir=folder, resume=True, **options)

    with pytest.raises(Crash):
        stopping(tmp_path / "a", Trap(("validation", 2), raising(Crash)))
    assert_same_run(*(stopping(tmp_path / name, Trap()) for name in "ab"))


def with_workers(folder, step=None, number=None):
    """A run on a PyTorch loader with workers, which signals its whole process group at `step`."""
    import torch

    signal.signal(signal.SIGINT, signal.default_int_handler)
    rows = torch.utils.data.TensorDataset(*map(torch.tensor, (normal(40, 2), normal(40, 1))))
    loader = torch.utils.data.DataLoader(rows, batch_size=2, num_workers=2)
    kill = nk.callbacks.Callback(on_step=lambda event: event.step == step and os.killpg(0, number))
    options = {"loss": "mse", "optimizer": optax.sgd(0.1), "epochs": 2, "progress": False}
    run = nk.fit(
        MODEL,
        loader,
        validation=loader,
        callbacks=[kill],
        checkpoint_dir=folder,
        resume=True,
        **options,
    )
    print(run.history)


@pytest.mark.slow
@pytest.mark.extras
def test_signals_to_a_process_group_with_workers(tmp_path):
    def start(name, *signalling):
        arguments = (str(tmp_path / name), *map(int, signalling))
        code = f"from tests.training.test_lost_work import with_workers; with_workers(*{arguments})"
        command = [sys.executable, "-c", code]
        return subprocess.run(command, cwd=ROOT, capture_output=True, start_new_session=True)

    for step, number, code in [(3, signal.SIGINT, 0), (25, signal.SIGTERM, 143)]:
        done = start("broken", step, number)
        assert done.returncode == code, done.stderr.decode()
        assert (tmp_path / "broken" / f"step-{step:010d}.safetensors").exists()
    assert start("broken").stdout == start("unbroken").stdout != b""

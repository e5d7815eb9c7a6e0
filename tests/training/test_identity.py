"""A resume refuses the checkpoint of another run, and takes its own after any change to nnkit."""

import ast
import re
import shutil
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit.compiler import caching
from nnkit.compiler.programs import Program
from nnkit.training import identity, optimizers, step
from nnkit.training.data import sketches
from nnkit.training.data.sketches import sketch
from tests.support import ROOT, close, normal, refused, same
from tests.training.runs import (
    ADAM,
    DATA,
    LINE,
    MODEL,
    Crash,
    X,
    Y,
    at_step,
    broken,
    crash,
    files,
    fit,
    line,
)

RULES = {"dense_0": {"kernel": "a", "bias": "b"}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resume": False}, "resume=True"),
        ({"model": nk.replace(MODEL, nk.relu, nk.tanh())}, "another model"),
        ({"optimizer": optax.adamax(optax.constant_schedule(0.1))}, "another optimizer"),
        ({"data": (DATA[0][:70], DATA[1][:70])}, "rows=75, not 70"),
        ({"loss": "focal"}, "'cross_entropy'.*not.*'focal'"),
        ({"batch_size": 8}, "batch_size=16, not 8"),
    ],
)
def test_the_folder_of_another_run_is_refused_and_kept(tmp_path, options, message):
    broken(tmp_path, 8)
    before = [path.read_bytes() for path in files(tmp_path)]
    with refused(message):
        fit(tmp_path, **options)
    assert [path.read_bytes() for path in files(tmp_path)] == before


def weights(seed):
    return nk.build(LINE)[0](seed)


def scaled_by(factor):
    return lambda predictions, targets: factor * (predictions - targets) ** 2


def injected(rate):
    return optax.inject_hyperparams(optax.sgd)(rate)


CHANGES = {
    "targets": ({}, {"data": (X, -Y)}, "data"),
    "one value": ({}, {"data": (X, np.where(Y[3] == Y, Y + 0.01, Y))}, "data"),
    "order": ({}, {"data": (X[::-1], Y[::-1])}, "data"),
    "batches": ({"data": [(X, Y)]}, {"data": [(X, -Y)]}, "data"),
    "validation": ({"validation": (X, Y)}, {"validation": (X, -Y)}, "validation data"),
    "state": ({}, {"state": 1}, "state to start from"),
    "loss option": ({}, {"loss": partial(nk.losses.huber, delta=0.5)}, "loss"),
    "user's loss": ({"loss": scaled_by(1.0)}, {"loss": scaled_by(2.0)}, "loss"),
    "adamw": ({}, {"optimizer": optax.adamw(0.1)}, "optimizer"),
    "in MultiSteps": (
        {"optimizer": optax.MultiSteps(ADAM, 2)},
        {"optimizer": optax.MultiSteps(optax.adamw(0.1), 2)},
        "optimizer",
    ),
    "in partition": (
        {"optimizer": optax.partition({"a": ADAM, "b": ADAM}, RULES)},
        {"optimizer": optax.partition({"a": optax.adamw(0.1), "b": ADAM}, RULES)},
        "optimizer",
    ),
    "rate": ({}, {"optimizer": optax.adam(0.2)}, "optimizer's rate"),
    "injected rate": (
        {"optimizer": injected(0.1)},
        {"optimizer": injected(0.2)},
        "optimizer's init",
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_resume_refuses_what_differs(tmp_path, change):
    before, after, name = CHANGES[change]
    if "state" in after:
        after = {"state": weights(after["state"])}
    first = line(tmp_path, **before)
    line(tmp_path, **before)
    with refused(f'differs in its {name}.*resume="anyway"'):
        line(tmp_path, **after)
    assert line(tmp_path, resume="anyway", **after).history == first.history


@pytest.mark.parametrize(
    "other",
    [
        {"data": (X[:5], Y[:5])},
        {"loss": "mae", "batch_size": 2},
        {"optimizer": optax.adamax(0.1)},
        {"transform": lambda batch, key: batch, "validation": (X, Y)},
    ],
    ids=["rows", "loss", "optimizer", "transform"],
)
def test_a_run_goes_on_anyway_from_mid_epoch(tmp_path, other):
    with pytest.raises(Crash):
        line(tmp_path, batch_size=3, epochs=2, callbacks=[at_step(4, crash)])
    reached = nk.load_weights(files(tmp_path)[-1], LINE)
    options = {"batch_size": 3, "epochs": 2} | other
    with refused('resume="anyway"'):
        line(tmp_path, **options)
    watcher = nk.callbacks.Callback(on_start=lambda event: same(event.state, reached))
    run = line(tmp_path, resume="anyway", callbacks=[watcher], **options)
    assert run.train_state.step > 4 and np.isfinite(run.history["loss"]).tolist() == [True] * 2
    assert line(tmp_path, **options).history == run.history


def test_no_run_goes_on_from_arrays_that_do_not_fit(tmp_path):
    line(tmp_path)
    with refused("optimizer keeps another state"):
        line(tmp_path, optimizer=optax.sgd(0.1), resume="anyway")
    with refused("model has other leaves"):
        line(tmp_path, state=weights(0).freeze("*/bias"), resume="anyway")
    with refused("ema=None, not 0.5. Go back to that, or use another folder"):
        line(tmp_path, ema=0.5, resume="anyway")
    with refused('True, False or "anyway"'):
        line(tmp_path, resume="yes")


def test_one_other_value_in_a_large_array_is_other_data(tmp_path):
    x, y = normal(600_000, 2), np.zeros(600_000, np.float32)
    line(tmp_path, (x, y), batch_size=len(x))
    line(tmp_path, (np.asfortranarray(x, np.float64), y), batch_size=len(x))
    x[12_345, 1] += 1
    with refused("differs in its data"):
        line(tmp_path, (x, y), batch_size=len(x))


def test_a_resume_refuses_other_loss_weights(tmp_path):
    options = {"loss": "mse", "optimizer": ADAM, "checkpoint_dir": tmp_path, "resume": True}
    nk.fit({"y": LINE}, (X, Y), progress=False, **options)
    with refused("differs in its loss_weights"):
        nk.fit({"y": LINE}, (X, Y), loss_weights={"y": 2}, progress=False, **options)


def test_the_same_run_in_other_words_is_no_other_run(tmp_path):
    line(tmp_path)
    line(tmp_path, (X.astype(np.float64), Y.tolist()), loss=nk.losses.huber, state=weights(0))
    line(tmp_path, state=line(tmp_path).state)


def test_a_run_that_goes_on_takes_a_new_rate_and_refuses_a_new_optimizer(tmp_path):
    first = line(tmp_path)
    close(line(tmp_path, optimizer=optax.adam(0.0), epochs=2).state, first.state, 0)
    with refused("differs in its optimizer"):
        line(tmp_path, optimizer=optax.adamw(0.1), epochs=3)


def test_traces_of_another_version_are_not_compared(tmp_path, monkeypatch):
    line(tmp_path, loss=scaled_by(1.0))
    monkeypatch.setattr(optax, "__version__", "9")
    line(tmp_path, loss=lambda predictions, targets: (targets - predictions) ** 2)


def test_a_sketch_reads_little_of_a_large_array():
    endless = np.broadcast_to(np.arange(1000.0), (10**9, 1000))
    assert sketch(endless) != sketch(np.broadcast_to(-np.arange(1000.0), endless.shape))


def test_a_small_array_is_read_once_for_its_sketches(monkeypatch):
    expected, reads = sketch((X, Y)), []
    project = sketches._project
    monkeypatch.setattr(sketches, "_project", lambda values: reads.append(1) or project(values))
    assert sketches.data_sketches("data", [(X, Y)])["data"] == expected
    assert len(reads) == 2


def squared_error(net, batch, key):
    return (net(batch[0])[:, 0] - batch[1]) ** 2


def loop_of_train_steps(folder, epochs):
    init, train = nk.train_step(LINE, loss="mse", optimizer=ADAM)
    start = init(0, start=jax.tree.map(jnp.ones_like, weights(0)))
    options = {"epochs": epochs, "checkpoint_dir": folder, "resume": True, "progress": False}
    return nk.loop(lambda state, batch, key: train(state, *batch), start, (X, Y), **options)


RUNS = {
    "loss": partial(line, metrics=["mae"], validation=(X, Y), ema=0.5),
    "user's loss": partial(line, loss=lambda *pair: nk.losses.mse(*pair, reduction="none")),
    "objective": partial(line, loss=None, objective=squared_error),
    "transform": partial(
        line, transform=lambda batch, key: (nk.functional.relu(batch[0]), batch[1])
    ),
    "lookahead": partial(line, optimizer=optax.lookahead(ADAM, 2, 0.5)),
    "some given": partial(line, state={"dense_0": {"bias": np.ones(1, np.float32)}}),
    "loop": loop_of_train_steps,
}


@pytest.fixture
def upgrade(monkeypatch):
    """A function that gives nnkit's layers and its step other traces, and draws other weights."""
    apply, apply_updates, initialize = Program.apply, optimizers.apply_updates, step.initialize

    def with_copies(function):
        def copy(leaf):
            return jnp.copy(leaf) if isinstance(leaf, jax.Array) else leaf

        return lambda *args, **options: jax.tree.map(copy, function(*args, **options))

    def change():
        monkeypatch.setattr(identity, "_nnkit_checksum", lambda: 0)
        monkeypatch.setattr(Program, "apply", with_copies(apply))
        monkeypatch.setattr(optimizers, "apply_updates", with_copies(apply_updates))
        monkeypatch.setattr(step, "initialize", lambda a, b, _, *rest: initialize(a, b, 99, *rest))
        caching.clear()

    yield change
    caching.clear()


@pytest.mark.parametrize("kind", RUNS)
def test_a_run_resumes_after_a_change_to_nnkits_code(tmp_path, upgrade, kind):
    expected = RUNS[kind](tmp_path / "unbroken", epochs=2)
    RUNS[kind](tmp_path, epochs=1)
    upgrade()
    close(RUNS[kind](tmp_path, epochs=2).history, expected.history)


def test_after_such_a_change_another_run_is_still_refused(tmp_path, upgrade):
    line(tmp_path)
    line(tmp_path / "given", state=weights(1))
    upgrade()
    with refused("differs in its state to start from"):
        line(tmp_path, state=weights(1))
    with refused("differs in its state to start from"):
        line(tmp_path / "given")
    with refused("differs in its optimizer"):
        line(tmp_path, optimizer=optax.adamw(0.1))
    with refused("differs in its data"):
        line(tmp_path, (X, -Y))


def resume_all(folder, epochs):
    return [RUNS[kind](f"{folder}/{kind}", epochs=epochs).history for kind in RUNS]


@pytest.mark.slow
def test_a_run_resumes_after_internal_names_have_changed(tmp_path):
    """A copy of nnkit has other names for the private functions and the classes of `training`."""
    shutil.copytree(ROOT / "nnkit", tmp_path / "nnkit", ignore=shutil.ignore_patterns("*.pyc"))
    paths = list((tmp_path / "nnkit" / "training").rglob("*.py"))
    source = "".join(path.read_text() for path in paths)
    names = re.findall(r"^(?:class (\w+)|def (_[a-z]\w+))", source, re.MULTILINE)
    internal = {"".join(name) for name in names} - {"Run", "TrainState"}
    for path in paths:
        path.write_text(re.sub(rf"\b({'|'.join(internal)})\b", r"\1_2", path.read_text()))
    expected = resume_all(tmp_path / "unbroken", 2)
    resume_all(tmp_path, 1)
    code = (
        f"import sys, nnkit; sys.path.append({str(ROOT)!r}); assert nnkit.training.loop.Loop_2; "
        "from tests.training.test_identity import resume_all; print(resume_all('.', 2))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    close(ast.literal_eval(done.stdout), expected, 1e-5)
    assert all(len(files(tmp_path / kind)) == 2 for kind in RUNS)

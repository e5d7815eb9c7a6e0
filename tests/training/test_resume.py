"""A broken run resumes to the weights and history of an unbroken one."""

import errno
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grain
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit.training.data.sketches import sketch
from nnkit.training.run import locking
from tests.support import ROOT, close, normal, refused, same
from tests.training import kills
from tests.training.runs import (
    DATA,
    MODEL,
    Crash,
    assert_same_run,
    at_step,
    crash,
    fit,
    sending,
    unbroken,
)


def broken(folder, step, **options):
    with pytest.raises(Crash):
        fit(folder, at_step(step, crash), **options)


def files(folder):
    return sorted(folder.glob("step-*"))


@pytest.mark.parametrize("step", [2, 8, 16, 20])
@pytest.mark.parametrize(
    "options",
    [{}, {"precision": "float16", "accumulate": 2, "batch_size": 8}],
    ids=["plain", "scaled"],
)
def test_resuming_on_arrays_is_exact(tmp_path, step, options):
    broken(tmp_path, step, **options)
    assert_same_run(fit(tmp_path, **options), fit(**options))
    assert len(files(tmp_path)) == 2


@pytest.mark.parametrize("kind", ["list", "grain", "grain iterator"])
def test_resuming_on_batches_is_exact(tmp_path, kind):
    stream = grain.MapDataset.source(list(zip(*DATA, strict=True))).shuffle(0).batch(16)
    data = {"list": list(stream), "grain": stream, "grain iterator": stream.to_iter_dataset()}[kind]
    broken(tmp_path, 8, data=data)
    assert_same_run(fit(tmp_path, data=data), fit(data=data))


def test_resuming_does_not_reread_a_grain_data_set(tmp_path):
    read = []
    rows = grain.MapDataset.range(1600).map(
        lambda i: read.append(i) or (DATA[0][i % 75], DATA[1][i % 75])
    )
    options = {"data": rows.batch(16).to_iter_dataset(grain.ReadOptions(0, 0)), "epochs": 1}
    broken(tmp_path, 91, checkpoint_every=90, **options)
    read.clear()
    fit(tmp_path, **options)
    assert len(read) < 300


@pytest.mark.sweep
def test_killed_processes_resume_bit_for_bit(tmp_path):
    assert kills.check(3, tmp_path) > 0


def test_a_finished_run_is_returned_and_can_be_extended(tmp_path):
    short = fit(tmp_path, epochs=2)
    assert_same_run(fit(tmp_path, epochs=2), short)
    assert_same_run(fit(tmp_path), unbroken())


def test_ctrl_c_finishes_the_step_and_returns_the_run(tmp_path):
    with pytest.warns(UserWarning, match="interrupted after step 7"):
        run = fit(tmp_path, at_step(7, sending(signal.SIGINT)))
    assert run.interrupted and run.train_state.step == 7
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert files(tmp_path)[-1].name == "step-0000000007.safetensors"
    assert_same_run(fit(tmp_path), unbroken())


@pytest.mark.parametrize("step", [7, 10])
def test_sigterm_writes_a_checkpoint_and_exits(tmp_path, step):
    with pytest.raises(SystemExit) as caught:
        fit(tmp_path, at_step(step, sending(signal.SIGTERM)))
    assert (caught.value.code, caught.value.run.train_state.step) == (143, step)
    assert_same_run(fit(tmp_path), unbroken())


def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path):
    broken(tmp_path, 8)
    newest = files(tmp_path)[-1]
    newest.write_bytes(newest.read_bytes()[:-9])
    with pytest.warns(UserWarning, match="damaged.*step-0000000008"):
        assert_same_run(fit(tmp_path), unbroken())
    for path in files(tmp_path):
        path.write_bytes(b"")
    with refused("No checkpoint .* is whole"):
        fit(tmp_path)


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


def test_a_second_live_run_is_refused(tmp_path):
    with refused("Another run is using", OSError):
        fit(tmp_path, at_step(1, lambda: fit(tmp_path)))
    fit(tmp_path)


def test_a_loss_that_is_not_finite_spoils_no_checkpoint(tmp_path):
    x = DATA[0].copy()
    x[70] = np.inf
    with refused("step 5", FloatingPointError):
        fit(tmp_path, data=(x, DATA[1]), shuffle=False, checkpoint_every=1)
    assert files(tmp_path)[-1].name == "step-0000000004.safetensors"
    with refused('differs in its data.*resume="anyway"'):
        fit(tmp_path, shuffle=False)
    assert_same_run(fit(tmp_path, shuffle=False, resume="anyway"), fit(shuffle=False))


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    golden = ROOT / "tests" / "golden" / "format-1" / "run"
    shutil.copytree(golden / "checkpoints", tmp_path, dirs_exist_ok=True)
    close(fit(tmp_path).state, nk.load_weights(golden / "weights", MODEL), 1e-3)


LINE = nk.input("x", (None, 2)) >> nk.dense(1)
X = DATA[0][:8, :2]
Y = X.sum(1)
ADAM = optax.adam(0.1)
RULES = {"dense_0": {"kernel": "a", "bias": "b"}}


def line(folder, data=(X, Y), **options):
    defaults = {"loss": "huber", "optimizer": ADAM, "epochs": 1, "progress": False}
    return nk.fit(LINE, data, checkpoint_dir=folder, **defaults | {"resume": True} | options)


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


def counting(name, seen):
    def count(event):
        event.memory[name] = event.memory.get(name, 0) + 1
        seen[name] = dict(event.memory)

    return count


def test_callbacks_keep_their_memory_when_others_are_dropped_or_added(tmp_path):
    seen = {}

    def stopper():
        return nk.callbacks.early_stopping("loss", patience=3, min_delta=99)

    hooks = [counting("a", seen), counting("b", seen), lambda e: e.epoch == 2 and crash()]
    with pytest.raises(Crash):
        line(tmp_path, epochs=9, callbacks=[*hooks, stopper(), counting("c", seen)])
    hooks = [nk.callbacks.reduce_lr_on_plateau("loss", patience=9), counting("c", seen), stopper()]
    run = line(tmp_path, epochs=9, callbacks=[*hooks, counting("b", seen)])
    assert len(run.history["loss"]) == 4
    assert seen == {"a": {"a": 2}, "b": {"b": 4}, "c": {"c": 4}}


def test_a_checkpoint_of_release_2_resumes_without_its_first_callback(tmp_path):
    from tests.storage import test_golden_format_2 as golden

    shutil.copy(golden.FOLDER / "runs" / "monitors" / "step-0000000004.safetensors", tmp_path)
    options = {"loss": "cross_entropy", "optimizer": golden.SGD, "batch_size": 4, "epochs": 3}
    options |= {"validation": 0.25, "checkpoint_dir": tmp_path, "resume": True, "progress": False}
    stopper = nk.callbacks.early_stopping(patience=1, min_delta=99)
    run = nk.fit(golden.MODEL, (golden.X, golden.Y), callbacks=[stopper], **options)
    assert len(run.history["loss"]) == 2  # it remembers the best of the first epoch


def test_without_flock_a_killed_run_is_succeeded_and_a_live_one_is_not(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(locking, "LEASE_SECONDS", 0.4)
    left = {}

    def rival():
        left.update({path: path.read_text() for path in tmp_path.glob(".l*")})
        with refused("Another run is using", OSError), ThreadPoolExecutor(1) as pool:
            pool.submit(locking.FolderLock, tmp_path).result()

    line(tmp_path, callbacks=[at_step(1, rival)])
    assert any(socket.gethostname() in text for text in left.values())
    for path, text in left.items():  # as a kill on another machine would leave them
        path.write_text(text.replace(socket.gethostname(), "elsewhere"))
    assert len(line(tmp_path, epochs=2).history["loss"]) == 2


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


def test_paths_are_local(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    hooks = [nk.callbacks.csv_logger("~/log.csv"), nk.callbacks.keep_best("~/best", "loss")]
    line("~/run", callbacks=hooks)
    assert {path.name for path in tmp_path.iterdir()} >= {"run", "log.csv", "best"}
    takers = [nk.callbacks.csv_logger, nk.callbacks.keep_best, nk.callbacks.tensorboard, line]
    for take in [*takers, lambda path: nk.callbacks.live_plot(path=path)]:
        with refused("gs://"):
            take("gs://bucket/run")

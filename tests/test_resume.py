"""A broken run resumes to the weights and history of an unbroken one."""

import shutil
import signal
from functools import partial
from pathlib import Path

import grain
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit.training.run.identity import sketch
from tests import kills
from tests.runs import DATA, MODEL, Crash, assert_same_run, at_step, crash, fit, sending, unbroken
from tests.support import close, refused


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
    with pytest.warns(UserWarning, match="differs in its data"):
        assert_same_run(fit(tmp_path, shuffle=False), fit(shuffle=False))


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    golden = Path(__file__).parent / "golden" / "format-1" / "run"
    shutil.copytree(golden / "checkpoints", tmp_path, dirs_exist_ok=True)
    close(fit(tmp_path).state, nk.load_weights(golden / "weights", MODEL), 1e-3)


LINE = nk.input("x", (None, 2)) >> nk.dense(1)
X = DATA[0][:8, :2]
Y = X.sum(1)
ADAM = optax.adam(0.1)
RULES = {"dense_0": {"kernel": "a", "bias": "b"}}


def line(folder, data=(X, Y), **options):
    defaults = {"loss": "huber", "optimizer": ADAM, "epochs": 1, "progress": False}
    return nk.fit(LINE, data, checkpoint_dir=folder, resume=True, **defaults | options)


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
def test_a_resume_says_what_differs(tmp_path, change):
    before, after, name = CHANGES[change]
    if "state" in after:
        after = {"state": weights(after["state"])}
    first = line(tmp_path, **before)
    line(tmp_path, **before)
    with pytest.warns(UserWarning, match=f"differs in its {name}.*finished"):
        assert line(tmp_path, **after).history == first.history


def test_a_resume_says_that_loss_weights_differ(tmp_path):
    options = {"loss": "mse", "optimizer": ADAM, "checkpoint_dir": tmp_path, "resume": True}
    nk.fit({"y": LINE}, (X, Y), progress=False, **options)
    with pytest.warns(UserWarning, match="loss_weights.*finished"):
        nk.fit({"y": LINE}, (X, Y), loss_weights={"y": 2}, progress=False, **options)


def test_the_same_run_in_other_words_is_no_other_run(tmp_path):
    line(tmp_path)
    line(tmp_path, (X.astype(np.float64), Y.tolist()), loss=nk.losses.huber, state=weights(0))
    line(tmp_path, state=line(tmp_path).state)


def test_a_run_that_goes_on_takes_a_new_rate_and_says_a_new_optimizer(tmp_path):
    first = line(tmp_path)
    close(line(tmp_path, optimizer=optax.adam(0.0), epochs=2).state, first.state, 0)
    with pytest.warns(UserWarning, match="differs in its optimizer. That run goes on"):
        assert len(line(tmp_path, optimizer=optax.adamw(0.1), epochs=3).history["loss"]) == 3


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

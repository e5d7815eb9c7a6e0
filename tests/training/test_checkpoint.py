"""A broken run resumes to the weights and history of an unbroken one."""

import errno
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import grain
import numpy as np
import pytest

import nnkit as nk
from nnkit.storage import locks
from tests.support import refused
from tests.training import kills
from tests.training.runs import (
    DATA,
    Crash,
    assert_same_run,
    at_step,
    broken,
    crash,
    files,
    fit,
    line,
    sending,
    unbroken,
)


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


@pytest.mark.slow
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


def test_without_flock_a_killed_run_is_succeeded_and_a_live_one_is_not(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.4)
    left = {}

    def rival():
        left.update({path: path.read_text() for path in tmp_path.glob(".l*")})
        with refused("Another run is using", OSError), ThreadPoolExecutor(1) as pool:
            pool.submit(locks.lock_folder, tmp_path).result()

    line(tmp_path, callbacks=[at_step(1, rival)])
    assert any(socket.gethostname() in text for text in left.values())
    for path, text in left.items():  # as a kill on another machine would leave them
        path.write_text(text.replace(socket.gethostname(), "elsewhere"))
    assert len(line(tmp_path, epochs=2).history["loss"]) == 2


def test_paths_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    hooks = [nk.callbacks.csv_logger("~/log.csv"), nk.callbacks.keep_best("~/best", "loss")]
    line("~/run", callbacks=hooks)
    assert {path.name for path in tmp_path.iterdir()} >= {"run", "log.csv", "best"}

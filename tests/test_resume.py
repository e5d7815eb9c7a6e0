"""A broken run resumes to the weights and history of an unbroken one."""

import shutil
import signal
from pathlib import Path

import grain
import numpy as np
import optax
import pytest

import nnkit as nk
from tests import kills
from tests.runs import DATA, MODEL, at_step, fit, sending
from tests.support import close, refused, same


class Crash(Exception):
    pass


def crash():
    raise Crash


def broken(folder, step, **options):
    with pytest.raises(Crash):
        fit(folder, at_step(step, crash), **options)


def assert_same_run(run, expected):
    same((run.state, run.train_state.opt_state), (expected.state, expected.train_state.opt_state))
    assert run.history == expected.history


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
    rows = grain.MapDataset.range(7500).map(
        lambda i: read.append(i) or (DATA[0][i % 75], DATA[1][i % 75])
    )
    options = {"data": rows.batch(16).to_iter_dataset(grain.ReadOptions(0, 0)), "epochs": 1}
    broken(tmp_path, 401, checkpoint_every=400, **options)
    read.clear()
    fit(tmp_path, **options)
    assert len(read) < 1200


@pytest.mark.slow
def test_killed_processes_resume_bit_for_bit(tmp_path):
    assert kills.check(3, tmp_path) > 0


def test_a_finished_run_is_returned_and_can_be_extended(tmp_path):
    short = fit(tmp_path, epochs=2)
    assert_same_run(fit(tmp_path, epochs=2), short)
    assert_same_run(fit(tmp_path), fit())


def test_ctrl_c_finishes_the_step_and_returns_the_run(tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts out deaf
    with pytest.warns(UserWarning, match="interrupted after step 7"):
        run = fit(tmp_path, at_step(7, sending(signal.SIGINT)))
    assert run.interrupted and run.train_state.step == 7
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert files(tmp_path)[-1].name == "step-0000000007.safetensors"
    assert_same_run(fit(tmp_path), fit())


@pytest.mark.parametrize("step", [7, 10])
def test_sigterm_writes_a_checkpoint_and_exits(tmp_path, step):
    with pytest.raises(SystemExit) as caught:
        fit(tmp_path, at_step(step, sending(signal.SIGTERM)))
    assert (caught.value.code, caught.value.run.train_state.step) == (143, step)
    assert_same_run(fit(tmp_path), fit())


def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path):
    broken(tmp_path, 8)
    newest = files(tmp_path)[-1]
    newest.write_bytes(newest.read_bytes()[:-9])
    with pytest.warns(UserWarning, match="damaged.*step-0000000008"):
        assert_same_run(fit(tmp_path), fit())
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

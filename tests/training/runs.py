"""A small run with all that makes resuming hard, to be started in other processes too.

    python -m tests.training.runs FOLDER [--port P --process I] [--stop-at STEP]

It resumes from FOLDER/checkpoints, and at its end writes FOLDER/weights and FOLDER/history.
"""

import argparse
import json
import os
import signal
from functools import cache
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
from jax.experimental.multihost_utils import process_allgather

import nnkit as nk
from nnkit.storage import locks

MODEL = (
    nk.input("x", (None, 8))
    >> nk.dense(16, use_bias=False)
    >> nk.batch_norm()
    >> nk.relu()
    >> nk.dropout(0.3)
    >> nk.dense(8)
)
_rng = np.random.default_rng(0)
DATA = _rng.normal(size=(75, 8)).astype(np.float32), _rng.integers(8, size=75)  # 5 steps


def fit(folder=None, *hooks, model=MODEL, data=DATA, **options):
    watchers = [
        nk.callbacks.reduce_lr_on_plateau(patience=1, min_delta=0.05, factor=0.7),
        nk.callbacks.early_stopping(patience=100),
        *(hooks or [nk.callbacks.Callback()]),
    ]
    defaults = {
        "loss": "cross_entropy",
        "optimizer": optax.adam(optax.linear_schedule(0.02, 0.01, 20)),
        "epochs": 4,
        "batch_size": 16,
        "metrics": ["accuracy"],
        "validation": DATA,
        "progress": False,
    }
    if folder is not None:
        defaults |= {"checkpoint_dir": folder, "checkpoint_every": 3, "resume": True}
    return nk.fit(model, data, callbacks=watchers, **defaults | options)


@cache
def unbroken():
    return fit()


class Crash(Exception):
    pass


def crash():
    raise Crash


def assert_same_run(run, expected):
    from tests.support import same  # which starts JAX's backend, too early for `main`

    same((run.state, run.train_state.opt_state), (expected.state, expected.train_state.opt_state))
    assert run.history == expected.history


def at_step(step, action):
    return nk.callbacks.Callback(on_step=lambda event: event.step == step and action())


def broken(folder, step, **options):
    with pytest.raises(Crash):
        fit(folder, at_step(step, crash), **options)


def files(folder):
    return sorted(folder.glob("step-*"))


LINE = nk.input("x", (None, 2)) >> nk.dense(1)
X = DATA[0][:8, :2]
Y = X.sum(1)
ADAM = optax.adam(0.1)


def line(folder, data=(X, Y), **options):
    defaults = {"loss": "huber", "optimizer": ADAM, "epochs": 1, "progress": False}
    return nk.fit(LINE, data, checkpoint_dir=folder, **defaults | {"resume": True} | options)


def sending(number):
    return lambda: os.kill(os.getpid(), number)


def result(folder):
    return safetensors.numpy.load_file(folder / "weights"), json.loads(
        (folder / "history").read_text()
    )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    for option in ("--port", "--process", "--stop-at"):
        parser.add_argument(option, type=int)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--source", help="run by steps, on this kind of data")
    parser.add_argument("--checkpoints", help="a URL, in place of FOLDER/checkpoints")
    given = parser.parse_args()
    options = {"epochs": given.epochs, "progress": True}
    if given.source:
        from tests.training.sources import KILLED

        locks.LEASE_SECONDS = 1.0
        options |= {"epochs": None, "steps": 180, "validate_every": 4, "checkpoint_every": None}
        options |= KILLED[given.source]()
    if given.port:
        jax.config.update("jax_num_cpu_devices", 2)
        address = f"127.0.0.1:{given.port}"
        jax.distributed.initialize(address, 2, given.process, coordinator_bind_address=address)
        options["sharding"] = "fsdp"
    run = fit(
        given.checkpoints or given.folder / "checkpoints",
        at_step(given.stop_at, sending(signal.SIGTERM)),
        **options,
    )
    state = process_allgather(run.state, tiled=True)
    if not given.process:
        given.folder.mkdir(exist_ok=True)
        nk.save_weights(given.folder / "weights", state)
        (given.folder / "history").write_text(json.dumps(run.history))


if __name__ == "__main__":
    main()

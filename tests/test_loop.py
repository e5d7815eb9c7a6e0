"""The loop runs any step on any pytree."""

from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nnkit import callbacks
from nnkit.compiler.keys import tag
from nnkit.training.data.arrays import Arrays
from nnkit.training.data.formats import Format
from nnkit.training.data.streams import Stream
from nnkit.training.loop import run_loop
from nnkit.training.placement import Placement
from nnkit.training.run.identity import Identity, digest, layout
from nnkit.training.run.options import checked_options
from nnkit.training.run.steps import Steps
from nnkit.training.run.tasks import Task
from tests.runs import Crash, at_step, crash
from tests.support import close, refused, same

VALUES = np.arange(7, dtype=np.float32)
Result = namedtuple("Result", "state history")


def step(state, batch, key):
    """Each step's sum counts twice as much as the next one's, so the order of the data shows."""
    total = batch["values"].sum()
    new = {"digits": 2 * state["digits"] + total, "last": (key,)}
    return new, {"mean": (total, jnp.float32(len(batch["values"])))}


STEPS = Steps(step)


def loop(batches=None, **options):
    state = {"digits": jnp.zeros((), jnp.float32), "last": (jax.random.key(9),)}
    if batches is None:
        data = Arrays(Format(), Placement(), {"values": VALUES}, 3, seed=options.get("seed", 0))
    else:
        data = Stream(Format(), Placement(), batches)
    return run_loop(
        Task(STEPS, Placement()),
        state,
        data,
        checked_options(**{"epochs": 2, "progress": False} | options),
        identify=lambda: Identity({"state": digest(layout(state))}),
        report=lambda run, _: Result(run.state, run.history),
    )


def comparable(result):
    return result.state["digits"], jax.random.key_data(result.state["last"][0]), result.history


def test_the_order_and_the_keys_follow_from_the_seed():
    digits = 0
    for epoch in range(2):
        order = np.random.RandomState([5, epoch]).permutation(7)
        for start in (0, 3, 6):
            digits = 2 * digits + VALUES[order[start : start + 3]].sum()
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(5), tag("train")), 5)
    same(comparable(loop(seed=5)), (digits, jax.random.key_data(key), {"mean": [3, 3]}))


def test_batches_of_an_iterable():
    result = loop([{"values": VALUES[:3]}, {"values": VALUES[6:]}], epochs=1)
    close((result.state["digits"], result.history), (12, {"mean": [2.25]}))


def test_an_error_is_checkpointed_and_the_run_resumes(tmp_path):
    options = {"checkpoint_dir": tmp_path, "resume": True}
    with pytest.raises(Crash) as caught:
        loop(callbacks=[at_step(4, crash)], **options)
    assert caught.value.run.history == {"mean": [3]}
    same(comparable(loop(callbacks=[callbacks.Callback()], **options)), comparable(loop()))


def test_early_stopping_restores_the_pytree():
    result = loop(epochs=9, callbacks=[callbacks.early_stopping("mean", mode="min", patience=1)])
    same(comparable(result)[:2], comparable(loop(epochs=1))[:2])


def test_there_is_no_rate_to_scale():
    with refused("no lr_scale"):
        loop(callbacks=[lambda event: event.lr_scale])

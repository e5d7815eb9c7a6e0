"""`nk.loop` runs any step on any pytree."""

import signal
from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit import callbacks
from nnkit.compiler.keys import stable_hash
from tests.support import close, no_compilation, normal, refused, same
from tests.training.runs import Crash, at_step, crash, sending

VALUES = np.arange(7, dtype=np.float32)
Last = namedtuple("Last", "key")
START = {"digits": 0.0, "last": Last(jax.random.key(9))}


def step(state, batch, key):
    """Each step's sum counts twice as much as the next one's, so the order of the data shows."""
    new = {"digits": 2 * state["digits"] + batch["values"].sum(), "last": Last(key)}
    return new, {"mean": batch["values"].mean()}


def loop(data=None, step=step, state=START, **options):
    defaults = {"epochs": 2, "batch_size": 3, "progress": False}
    return nk.loop(step, state, {"values": VALUES} if data is None else data, **defaults | options)


def comparable(state):
    return state["digits"], jax.random.key_data(state["last"].key)


def test_the_order_and_the_keys_follow_from_the_seed():
    digits = 0
    for epoch in range(2):
        order = np.random.RandomState([5, epoch]).permutation(7)
        for start in (0, 3, 6):
            digits = 2 * digits + VALUES[order[start : start + 3]].sum()
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(5), stable_hash("train")), 5)
    run = loop(seed=5)
    same(comparable(run.state), (digits, jax.random.key_data(key)))
    close(run.history, {"mean": [3, 3]})
    assert isinstance(run, nk.Run) and run.train_state is None
    assert repr(run) == "Run(epochs=2, mean=3)"


def test_the_given_state_stays_and_a_second_run_compiles_nothing():
    state = {"digits": jnp.ones(()), "last": Last(jax.random.key(1))}
    first = loop(state=state)
    with no_compilation():
        second = loop(state=state)
    same(comparable(first.state), comparable(second.state))
    assert state["digits"] == 1


def test_batches_of_an_iterable_weigh_equally_and_need_no_one_length():
    batches = [{"values": VALUES[:3], "n": 1, "edges": [0, 1]}, {"values": VALUES[6:]}]
    run = loop(batches, epochs=1)
    close((run.state["digits"], run.history), (12, {"mean": [3.5]}))


def test_a_bare_array_for_the_state_and_a_range_for_the_data():
    run = loop(range(5), lambda total, number, key: (total + number, {}), np.zeros(2, np.int64))
    same(run.state, [20, 20])
    assert run.history == {}


def test_an_error_is_checkpointed_and_the_run_resumes(tmp_path):
    options = {"checkpoint_dir": tmp_path, "resume": True}
    with pytest.raises(Crash) as caught:
        loop(callbacks=[at_step(4, crash)], **options)
    close(caught.value.run.history, {"mean": [3]})
    resumed, unbroken = loop(callbacks=[callbacks.Callback()], **options), loop()
    same(
        (comparable(resumed.state), resumed.history), (comparable(unbroken.state), unbroken.history)
    )
    loaded = nk.load_weights(max(tmp_path.glob("step-*")), START)
    same(comparable(loaded), comparable(unbroken.state))


def test_the_best_pytree_is_kept_across_an_interruption(tmp_path):
    def watched(last):
        best = {"monitor": "digits", "mode": "min"}
        watchers = [
            lambda event: event.logs.update(digits=event.state["digits"]),
            callbacks.early_stopping(**best, patience=2),
            callbacks.keep_best(tmp_path / "best", **best),
        ]
        return loop(epochs=9, callbacks=[*watchers, last], checkpoint_dir=tmp_path, resume=True)

    with pytest.warns(UserWarning, match="interrupted after step 4"):
        assert watched(at_step(4, sending(signal.SIGINT))).interrupted
    run, first = watched(callbacks.Callback()), loop(epochs=1)
    assert len(run.history["digits"]) == 3
    same(comparable(run.state), comparable(first.state))
    same(comparable(nk.load_weights(tmp_path / "best", START)), comparable(first.state))


def test_a_checkpoint_knows_its_step_and_its_state(tmp_path):
    def other(state, batch, key):
        return step(state, {"values": jnp.sin(batch["values"])}, key)

    options = {"checkpoint_dir": tmp_path, "resume": True}
    loop(**options)
    with refused("differs in its step"):
        loop(step=other, **options)
    with refused("another state"):
        loop(state=START | {"digits": np.zeros(2)}, **options)
    with refused("different run, with .*step='a function'"):
        model = nk.input("x", (None, 1)) >> nk.dense(1)
        nk.fit(model, (VALUES[:, None], VALUES), loss="mse", optimizer=optax.sgd(1), **options)


def test_what_a_callback_sees():
    def look(event):
        assert event.model is None and event.train_state is None
        with refused("no lr_scale"):
            event.lr_scale = 0.5
        with refused("'digits' was float32.. and is float32.2."):
            event.state = START | {"digits": np.zeros(2, np.float32)}
        event.state = event.state | {"digits": -1.0}

    assert loop(epochs=1, callbacks=[look]).state["digits"] == -1


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda s, x: (s | {"n": x.sum()}, {}), r"'n' was int32\[\] and is float32\[\]"),
        (
            lambda s, x: (s | {"w": x}, {}),
            r"(?s)'w' was float32\[3\] and is float32\[1\].*only 1 rows",
        ),
        (lambda s, x: (s | {"more": [x]}, {}), "'more/0' is new"),
        (lambda s, x: ({"n": 1}, {}), "'w' is gone"),
        (lambda s, x: (s | {"more": None}, {}), "it was PyTreeDef"),
        (lambda s, x: (s | {"n": "one"}, {}), "'n' is of type str"),
        (lambda s, x: (s, {f"of {len(x)}": 1}), "only some have 'of 1', 'of 3'"),
        (lambda s, x: s, r"must return \(state, logs\)"),
        (lambda s, x: (s, x.sum()), "dict of scalars"),
        (
            lambda s, x: (s, {"errors": x}),
            r"'errors' of the step must be a scalar, got float32\[3\]",
        ),
    ],
)
def test_a_bad_step_is_refused_before_the_first(returned, message):
    steps = []
    with refused(message, Exception):
        state = {"n": 0, "w": np.zeros(3)}
        watch = callbacks.Callback(on_step=steps.append)
        loop(VALUES, lambda state, batch, key: returned(state, batch), state, callbacks=[watch])
    assert not steps


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": lambda state, batch: None}, r"function of \(state, batch, key\)"),
        ({"state": {"f": print}}, "'f' is of type builtin"),
        ({"data": (VALUES, VALUES[1:])}, r"batch\[1\] has 6 rows.*in a list"),
        ({"data": np.array([0, 2**40])}, "cannot hold"),
        ({"data": 7}, "Data must be an array"),
        ({"data": iter([VALUES])}, "one-shot"),
        ({"sharding": "fsdp"}, "cannot tell which leaves"),
        ({"callbacks": [callbacks.reduce_lr_on_plateau("mean", mode="min")]}, "no lr_scale"),
        ({"verbose": 0}, "progress=False"),
        ({"callbacks": [callbacks.early_stopping("loss")]}, "Cannot monitor 'loss'"),
    ],
)
def test_bad_arguments(options, message):
    with refused(message, Exception):
        loop(**options)


def test_values_that_are_not_finite():
    def logging(name):
        return lambda state, batch, key: (state, {name: jnp.log(batch).sum()})

    data = {"data": VALUES[:6][::-1], "state": 0, "shuffle": False}
    with refused(r"'g_loss' is non-finite \(-inf\) at step 2", FloatingPointError):
        loop(step=logging("g_loss"), **data)
    assert loop(step=logging("score"), **data).history["score"][0] == -np.inf

    def overflowing(moments, batch, key):
        return optax.scale_by_rms().update(jnp.float32(1e25), moments)[1], {}

    with refused("optimizer's state is infinite, in 'nu'", FloatingPointError):
        loop(VALUES[:6], overflowing, optax.scale_by_rms().init(jnp.float32(0)))
    with refused("By step 2, the state holds a NaN in 'w'", FloatingPointError):
        loop(VALUES[:6], lambda state, *_: ({"w": jnp.log(state["w"])}, {}), {"w": 0.5})


@pytest.mark.slow
def test_a_sharded_loop_of_train_steps_is_fit(tmp_path):
    model = nk.input("x", (None, 4)) >> nk.dense(4) >> nk.batch_norm() >> nk.dropout()
    data = normal(35, 4), normal(35, 4, seed=1)
    options = {"loss": "mse", "optimizer": optax.sgd(0.1, momentum=0.9)}
    init, inner = nk.train_step(model, **options)

    def sharded(epochs):
        return loop(
            data,
            lambda state, batch, key: inner(state, *batch),
            init(0),
            **{"batch_size": 16, "epochs": epochs, "sharding": "data"},
            **{"checkpoint_dir": tmp_path, "resume": True},
        )

    sharded(1)
    run, fitted = (
        sharded(2),
        nk.fit(model, data, batch_size=16, epochs=2, progress=False, **options),
    )
    close((run.state.model_state, run.history), (fitted.state, fitted.history))
    assert len(run.state.step.sharding.device_set) == 8

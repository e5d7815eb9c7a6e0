"""Weights that come in half precision train as float32 ones do, and averages move with updates."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit import models
from tests.support import close, normal, refused, same
from tests.training.runs import Crash, assert_same_run, at_step, crash

HALVES = ["bfloat16", "float16"]
SEEN = set()


@nk.layer
def noting_dtype(*, name=None):
    def forward(ctx, x):
        if ctx.training:
            SEEN.add(x.dtype.name)
        return x

    return forward


LINE = nk.input("x", (None, 1)) >> nk.dense(1, use_bias=False) >> noting_dtype()
ONES = np.ones((400, 1), np.float32)
# The gradient of this loss is always 1, so each step of Adam lowers the weight by its rate.
FALLING = {"loss": "mae", "optimizer": optax.adam(1e-5)}


def line(dtype):
    return nk.ModelState({"dense_0": {"kernel": jnp.ones((1, 1), dtype)}})


def kernel(state):
    return state.params["dense_0"]["kernel"]


def fit(model, state, **options):
    options = {"batch_size": 1, "progress": False, **FALLING, **options}
    return nk.fit(model, (ONES, -ONES), state=state, **options)


@pytest.mark.parametrize("dtype", HALVES)
def test_small_updates_add_up(dtype):
    SEEN.clear()
    run = fit(LINE, line(dtype))
    assert kernel(run.state).dtype == np.float32 and {dtype} == SEEN
    close(kernel(run.state), [[1 - 400e-5]], 2e-5)
    assert (run.train_state.loss_scale is not None) == (dtype == "float16")


@pytest.mark.parametrize("dtype", HALVES)
def test_so_do_those_of_train_step(dtype):
    SEEN.clear()
    init, step = nk.train_step(LINE, **FALLING)
    state = init(0, start=line(dtype))
    for _ in range(100):
        state, _ = step(state, ONES[:1], -ONES[:1])
    assert {dtype} == SEEN
    close(kernel(state.model_state), [[1 - 100e-5]], 1e-5)


@pytest.mark.parametrize("dtype", HALVES)
def test_adapters_are_float32_and_their_base_computes_as_it_did(dtype):
    model, state = models.lora(LINE, line(dtype), "*", rank=1)
    assert nk.build(model)[1](state, ONES).dtype == dtype
    SEEN.clear()
    trained = fit(model, state).state
    assert {dtype} == SEEN and trained.frozen["dense_0"]["kernel"].dtype == dtype
    expected = fit(*models.lora(LINE, line("float32"), "*", rank=1)).state
    assert all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(trained.params))
    close(trained.params, expected.params, 1e-4)


def test_statistics_are_float32_and_the_run_resumes(tmp_path):
    model = LINE >> nk.batch_norm(decay=0.999)
    half = jax.tree.map(lambda leaf: leaf.astype("bfloat16"), nk.build(model)[0](0))
    options = {"batch_size": 4, "checkpoint_dir": tmp_path, "resume": True}
    with pytest.raises(Crash):
        fit(model, half, callbacks=[at_step(30, crash)], **options)
    run = fit(model, half, **options)
    assert_same_run(run, fit(model, half, batch_size=4))
    close(run.state.buffers["batch_norm_0"]["var"], [0.999**100], 1e-4)


def test_the_average_moves_once_for_each_update_of_multi_steps():
    steps = optax.MultiSteps(optax.sgd(0.01), 150)  # so 400 batches make two updates
    for optimizer in (steps, optax.chain(optax.clip(9.0), steps.gradient_transformation())):
        run = fit(LINE, line("float32"), optimizer=optimizer, ema=0.5)
        close(kernel(run.state), [[(0.5 * 0.99 + 0.98) / 1.5]])
    with refused("apply_every.*accumulate="):
        fit(LINE, None, optimizer=optax.chain(optax.sgd(1), optax.apply_every(2)), ema=0.5)


def test_sam_is_never_judged_on_its_ascent():
    sam = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.5))
    run = fit(LINE, line("float32"), optimizer=sam, batch_size=134)  # up, down and up again
    close(kernel(run.state), [[0.9]])
    close(kernel(run.train_state.model_state), [[1.4]])


def test_a_run_must_be_able_to_change_something():
    model = LINE >> nk.batch_norm()
    state, data = nk.build(model)[0](0), (normal(8, 1), normal(8, 1))
    run = nk.fit(model, data, state=state.freeze("*", statistics=False), progress=False, **FALLING)
    same(run.state.frozen, state.params)
    mean = kernel(state)[0] * data[0].mean()
    close(run.state.buffers["batch_norm_0"]["mean"], 0.1 * mean)
    with refused("would change nothing.*unfreeze"):
        fit(model, state.freeze("*"))
    kept = LINE >> nk.block(nk.batch_norm(), training=False)
    with refused("would change nothing"):
        fit(kept, nk.build(kept)[0](0).freeze("*", statistics=False))
    with refused("no weights: use nk.evaluate"):
        fit(nk.input("x", (None, 1)), None)


def test_statistics_that_start_as_nan_are_refused():
    model = LINE >> nk.batch_norm()
    state = nk.build(model)[0](0)
    state = state.replace(buffers=jax.tree.map(lambda leaf: leaf * np.nan, state.buffers))
    with refused("statistics that hold a NaN, in 'batch_norm_0/mean'", FloatingPointError):
        fit(model, state)

"""Debug mode names the first layer that makes a NaN or an infinity, forward and backward."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnkit as nk
from tests.layers.table import TABLE, case
from tests.support import KEY, close, labels, normal, random_state, refused, run, swept

X = nk.input("x", (None, 2))
STEPS = nk.input("x", (None, 3, 2))
NOTHING = nk.ModelState()


def log(name="culprit"):
    return nk.fn(jnp.log, name=name)


def root(name="culprit"):
    """Finite at zero, where its derivative is not."""
    return nk.fn(jnp.sqrt, name=name)


def non_finite(match):
    return refused(f"(?s){match}", FloatingPointError)


def gradient(model, x, **options):
    init, predict = nk.build(model, debug=True, **options)
    return jax.grad(lambda x: predict(init(0, x), x).sum())(jnp.asarray(x, jnp.float32))


def test_the_error_has_the_layer_its_line_and_the_range_of_its_input():
    model = X >> nk.identity() >> nk.fn(jnp.log, name="culprit") >> nk.dense(2)
    line = inspect.currentframe().f_lineno - 1
    with non_finite(f"culprit.*test_debug.py:{line}.*made NaN.*input: from -3 to 5.*1 NaN"):
        run(model, [[1, 5], [-3, 2]], debug=True)


@pytest.mark.parametrize(
    ("layer", "value", "kind"), [(nk.exp(name="culprit"), 100, "inf"), (log(), 0, "-inf")]
)
def test_an_infinity_is_found(layer, value, kind):
    with non_finite(f"culprit.*made {kind}:"):
        run(X >> layer >> nk.dense(2), [[1, value]], debug=True)


def test_a_nan_is_found_though_a_later_layer_hides_it():
    with non_finite("culprit"):
        run(X >> log() >> nk.fn(jnp.nan_to_num), [[1, -1]], debug=True)


def test_a_bad_input_or_weight_is_named():
    model = X >> nk.dense(2) >> nk.dense(2)
    with non_finite("input 'x' holds NaN"):
        run(model, jnp.array([[1, np.nan]]), debug=True)
    state = random_state(model)
    state.params["dense_1"]["kernel"][0, 0] = np.nan
    with non_finite("dense_1.*dense_1/kernel: from .*, 1 NaN"):
        nk.build(model, debug=True)[1](state, normal(3, 2))


def test_an_id_out_of_range_on_the_device_is_named():
    with refused("embedding_0.*id 7.*\\[0, 5\\)", IndexError):
        run(nk.input("x") >> nk.embedding(5, 2), jnp.array([[1, 7]]), debug=True)


def test_masks_and_the_padding_behind_them_are_no_alarm():
    x, keep = nk.input("x"), nk.input("keep", dtype=bool)
    hidden = nk.fn(lambda x, keep: jnp.where(keep, x, -jnp.inf))(x, keep)
    data = {"x": np.float32([[0, np.nan, 0]]), "keep": np.array([[True, False, True]])}
    close(run(hidden >> nk.identity() >> nk.softmax(), data, debug=True), [[0.5, 0, 0.5]])
    logs = run(nk.log_softmax()(x, where=keep), data, debug=True)
    close(logs, [[np.log(0.5), -np.inf, np.log(0.5)]])
    with non_finite("culprit"):
        run(hidden >> log(), data, debug=True)


def test_the_iteration_of_a_repeat_is_named():
    model = X >> nk.repeat(20, log("log"))  # 1e9, 20.7, 3.03, 1.11, 0.103, -2.27, NaN
    with non_finite("repeat_0/5/log.*from -2.26"):
        run(model, [[1e9, 1e9]], debug=True)


def test_the_time_in_a_scan_is_named():
    x = np.ones((1, 3, 2), np.float32)
    scanned = lambda layer: STEPS >> nk.scan(lambda h, x: nk.add(h, x >> layer), state_size=2)  # noqa: E731
    x[0, 2, 1] = -1
    with non_finite("culprit.*at index 2 of its scan"):
        run(scanned(log()), x, debug=True)
    x[0, 1:, 1] = 0, 1
    with non_finite("culprit.*at index 1 of its scan.*in its gradient"):
        gradient(scanned(root()), x)


def test_only_the_branch_that_is_taken_counts():
    model = X >> nk.cond(nk.input("flag", (), bool), log(), nk.tanh())
    close(run(model, {"x": [[-1, 0]], "flag": False}, debug=True), np.tanh([[-1, 0]]))
    with non_finite("culprit"):
        run(model, {"x": [[-1, 0]], "flag": True}, debug=True)


WRAPPERS = {
    "plain": lambda layer: layer,
    "remat": nk.remat,
    "repeat": lambda layer: nk.repeat(1, layer),
    "shared": nk.shared,
    "cond": lambda layer: nk.cond(nk.constant(True), layer, nk.tanh()),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_gradient_that_is_not_finite_is_found(wrap):
    model = X >> nk.identity() >> wrap(root()) >> nk.scale()
    close(gradient(model, [[1, 4]]), [[0.5, 0.25]])
    with non_finite("culprit.*inf in its gradient.*input: from 0 to 4.*gradient of output: from 1"):
        gradient(model, [[0, 4]])


def test_under_an_outer_jit_the_runtime_passes_the_error_on():
    predict = jax.jit(nk.build(X >> log(), debug=True)[1])
    close(predict(NOTHING, jnp.ones((1, 2))), [[0, 0]])
    with pytest.raises(Exception, match=r"(?s)culprit.*made NaN"):
        jax.block_until_ready(predict(NOTHING, -jnp.ones((1, 2))))
        jax.effects_barrier()


def test_switched_off_the_program_is_the_bare_arithmetic():
    def operations(function):
        text = jax.jit(function).lower(jnp.ones((1, 2))).as_text()
        return [word for word in text.split() if word.startswith("stablehlo.")]

    predict = nk.build(X >> log() >> nk.tanh())[1]
    assert operations(lambda x: predict(NOTHING, x)) == operations(lambda x: jnp.tanh(jnp.log(x)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    "attention-cross pad-infinite softmax-where embedding lstm scan cond shared fallback".split(),
)
def test_a_sound_model_gives_its_usual_results(name):
    assert name in TABLE
    model, x = case(name)
    state = random_state(model)

    def results(debug):
        predict = nk.build(model, mode="train", debug=debug)[1]

        def total(params):
            y, new = predict(state.replace(params=params), x, key=KEY)
            return jax.tree.leaves(y)[0].sum(), (y, new)

        return jax.grad(total, has_aux=True)(state.params)

    close(results(True), results(False))


OPTIONS = {"loss": "mse", "optimizer": optax.sgd(0.1)}


def test_fit_points_to_debug_mode_which_names_the_step_and_layer():
    x = np.ones((10, 2), np.float32)
    x[9, 0] = -1
    model, options = X >> log() >> nk.dense(2), {"batch_size": 4, "shuffle": False, **OPTIONS}
    with non_finite("step 3.*debug=True"):
        nk.fit(model, (x, x), progress=False, **options)
    with non_finite("Step 3: .*culprit"):
        nk.fit(model, (x, x), progress=False, debug=True, **options)


def test_train_step_finds_a_gradient_or_a_loss_that_is_not_finite():
    model = X >> nk.scale() >> root()
    init, step = nk.train_step(model, debug=True, **OPTIONS)
    with non_finite("Step 1: .*culprit.*in its gradient"):
        step(init(0), [[0.0, 1]], [[1.0, 1]])
    init, step = nk.train_step(
        model, debug=True, loss=lambda a, b: jnp.log(a - b), optimizer=optax.sgd(1)
    )
    with non_finite("loss is nan, and no layer made it so"):
        step(init(0), [[1.0, 1]], [[2.0, 2]])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    swept(
        [{}, {"accumulate": 2}, {"precision": "float16"}, {"sharding": "data"}],
        [{}, {"precision": "float16"}],
    ),
    ids=str,
)
def test_a_sound_run_is_the_same_under_watch(options):
    body = nk.embedding(5, 4) >> nk.batch_norm() >> nk.dropout(0.2) >> nk.dense(5, use_bias=False)
    model = nk.tie(nk.input("x") >> body, "dense_0/kernel", "embedding_0/table", transpose=True)
    data, options = (labels(5, 20, 3), labels(5, 20, 3, seed=1)), OPTIONS | options
    options |= {"loss": "cross_entropy", "batch_size": 8, "progress": False}
    watched, plain = (nk.fit(model, data, debug=debug, **options) for debug in (True, False))
    close((watched.state, watched.history), (plain.state, plain.history), 2e-3)

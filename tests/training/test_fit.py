"""`train_step`, `fit` and `evaluate` do the arithmetic that they promise."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit.training.sums import Totals
from tests.support import (
    close,
    compilations,
    differ,
    labels,
    no_compilation,
    normal,
    random_state,
    refused,
    same,
)

X = nk.input("x", (None, 4))
LOGITS = X >> nk.dense(8) >> nk.relu() >> nk.dropout(0.2) >> nk.dense(3)
DATA = normal(37, 4), labels(3, 37)
UNIT = nk.input("x", (None, 1)) >> nk.dense(1, use_bias=False, kernel_init="ones")
SCALED = nk.input("x") >> nk.scale()
STILL = optax.sgd(0.0)


def fit(model=LOGITS, data=DATA, **options):
    defaults = {"loss": "cross_entropy", "optimizer": optax.adam(0.01), "batch_size": 8}
    return nk.fit(model, data, progress=False, **defaults | options)


def weight(state):
    return state.params["dense_0"]["kernel"].item()


def test_fit_equals_a_loop_written_with_jax_and_optax():
    model, optimizer = X >> nk.dense(3), optax.adam(0.01)
    state = nk.build(model)[0](0)
    run = fit(model, epochs=2, shuffle=False, state=state)

    @jax.jit
    @jax.numpy_dtype_promotion("standard")
    def step(params, moments, x, y):
        def loss(params):
            logits = x @ params["dense_0"]["kernel"] + params["dense_0"]["bias"][None]
            return -jax.nn.log_softmax(logits)[jnp.arange(len(y)), y].mean()

        value, gradient = jax.value_and_grad(loss)(params)
        updates, moments = optimizer.update(gradient, moments)
        return optax.apply_updates(params, updates), moments, value * len(y) / 37

    params, moments, history = state.params, optimizer.init(state.params), np.zeros(2)
    for epoch in range(2):
        for start in range(0, 37, 8):
            params, moments, share = step(params, moments, *(a[start : start + 8] for a in DATA))
            history[epoch] += share
    close(run.state.params, params)
    close(np.array(run.history["loss"]), history)


def test_train_step_takes_the_steps_of_fit():
    init, step = nk.train_step(LOGITS, loss="cross_entropy", optimizer=optax.adam(0.01))
    state = init(0)
    for start in range(0, 37, 8):
        state, _ = step(state, *(a[start : start + 8] for a in DATA))
    close(state.model_state, fit(shuffle=False).state)


def test_the_result_does_not_depend_on_how_many_steps_share_a_call(monkeypatch):
    options = {"epochs": 3, "metrics": ["accuracy"], "validation": DATA}
    together = fit(**options)
    monkeypatch.setattr("nnkit.training.loop.CALL_SECONDS", 0)
    apart = fit(**options)
    same((apart.state, apart.history), (together.state, together.history))
    assert list(apart.history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert differ(fit(**options, seed=1).state, apart.state)


def test_each_epoch_sees_every_example_once_in_a_new_order():
    seen = []
    watch = nk.callbacks.Callback(on_step=lambda event: seen.append(event.logs["loss"]))
    data = np.arange(9.0)[:, None], np.zeros(9)
    fit(UNIT, data, loss="mae", optimizer=STILL, epochs=2, batch_size=1, callbacks=[watch])
    assert sorted(seen[:9]) == sorted(seen[9:]) == list(range(9)) and seen[:9] != seen[9:]


def test_steps_draw_their_own_masks():
    init, step = nk.train_step(SCALED >> nk.dropout(), loss="mae", optimizer=STILL)
    x = normal(10, 10)
    first, logs = step(init(0, x), x, 0 * x)
    assert logs["loss"] != step(first, x, 0 * x)[1]["loss"]


@pytest.mark.parametrize("model", [LOGITS, LOGITS >> nk.fn(jnp.tanh)], ids=["padded", "unpadded"])
def test_nothing_compiles_after_the_first_epoch_or_in_a_second_fit(model):
    counts = []
    options = {"epochs": 10, "metrics": ["accuracy"], "validation": DATA}
    fit(model, callbacks=[lambda _: counts.append(compilations())], **options)
    assert set(counts) == {compilations()}
    with no_compilation():
        fit(model, **options)


@pytest.mark.parametrize("donate", [False, True])
def test_nothing_compiles_after_the_first_step(donate):
    optimizer = optax.inject_hyperparams(optax.adamw)(optax.cosine_decay_schedule(0.1, 10))
    init, step = nk.train_step(LOGITS, loss="cross_entropy", optimizer=optimizer, donate=donate)
    first = init(0)
    state, _ = step(first, *DATA)
    with no_compilation():
        for index in range(9):
            state, _ = step(state.replace(lr_scale=0.9**index), *DATA)
    assert state.step == 10
    assert first.model_state.params["dense_0"]["kernel"].is_deleted() == donate


def test_a_changed_loss_or_rate_is_not_served_from_the_cache():
    def final(rate, factor):
        options = {"loss": lambda p, t: factor * p, "optimizer": optax.sgd(rate)}
        return weight(fit(UNIT, ([[1.0]], [0.0]), **options).state)

    close([final(0.1, 1), final(0.2, 1), final(0.2, 2)], [0.9, 0.8, 0.6])


def test_a_list_of_metrics_that_changes_later_spoils_no_cache():
    def logs(metrics):
        options = {"loss": "mse", "optimizer": optax.sgd(0.1), "progress": False}
        return list(nk.fit(UNIT, ([[1.0]], [2.0]), metrics=metrics, **options).history)

    metrics = ["mae"]
    logs(metrics)
    metrics.append("mse")
    assert (logs(metrics), logs(["mae"])) == (["loss", "mae", "mse"], ["loss", "mae"])


def test_the_platform_is_that_of_the_weights_or_the_mesh(monkeypatch):
    platforms = []

    def note(graph, platform):
        platforms.append(platform)
        return graph

    monkeypatch.setattr("nnkit.compiler.passes.for_speed", note)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    state = jax.device_put(nk.build(UNIT, optimize=False)[0](0), jax.devices()[1])
    options = {"loss": lambda y, t: (y - t) ** 2, "optimizer": optax.sgd(0.1), "progress": False}
    for given in ({"state": state}, {"sharding": "data"}, {}):
        nk.fit(UNIT, ([[1.0]], [2.0]), **options, **given)
    assert platforms == ["cpu", "cpu", "gpu"]


def test_the_callers_arrays_survive_even_under_two_names():
    model, array = X >> nk.dense(4) >> nk.dense(4), jnp.eye(4)
    state = nk.ModelState({"dense_0": {"kernel": array}, "dense_1": {"kernel": array}})
    assert differ(fit(model, state=state).state.params["dense_1"]["kernel"], array)
    init, step = nk.train_step(model, loss="cross_entropy", optimizer=optax.sgd(1), donate=True)
    step(init(0, start=state), *DATA)
    same(array, np.eye(4))


def test_a_frozen_weight_is_not_decayed():
    model = UNIT >> nk.bias()
    start = nk.build(model)[0](0).freeze("dense_0/*")
    optimizer = optax.adamw(0.1, weight_decay=0.1)
    run = fit(model, ([[1.0]], [5.0]), loss="mse", optimizer=optimizer, state=start)
    assert run.state.frozen["dense_0"]["kernel"].item() == 1
    assert "dense_0" not in run.train_state.opt_state[0].mu


@pytest.mark.parametrize(
    ("batch_size", "accumulate"),
    [
        (1, 2),
        (2, 1),
        (5, 1),
        *(
            pytest.param(*case, marks=pytest.mark.sweep)
            for case in [(1, 1), (2, 2), (3, 1), (3, 2)]
        ),
    ],
)
def test_means_are_over_examples_and_tokens(batch_size, accumulate):
    rows = np.array([[0.0], [0], [9]]), np.zeros(3)
    tokens = np.array([[0.0, 0], [9, 5]]), np.zeros((2, 2)), np.array([[1, 1], [1, 0]], bool)
    batches = [tuple(a[:2] for a in rows), tuple(a[2:] for a in rows)]
    options = {"loss": "mae", "batch_size": batch_size}
    for data in (rows, tokens, batches):
        run = fit(SCALED, data, optimizer=STILL, accumulate=accumulate, shuffle=False, **options)
        assert run.history["loss"] == [3]
        assert nk.evaluate(SCALED, run.state, data, **options) == {"loss": 3}


@pytest.mark.parametrize("streamed", [False, True])
def test_accumulation_equals_the_large_batch(streamed):
    model = nk.input("x", (None, 5, 4)) >> nk.dense(8) >> nk.dropout(0.2) >> nk.dense(3)
    data = normal(29, 5, 4), labels(3, 29, 5), labels(2, 29, 5).astype(bool)
    options = {"shuffle": False, "epochs": 2, "optimizer": optax.sgd(0.5), "metrics": ["accuracy"]}
    large = fit(model, data, batch_size=12, **options)
    if streamed:
        data = [tuple(a[start : start + 4] for a in data) for start in range(0, 29, 4)]
    parts = fit(model, data, batch_size=4, accumulate=3, **options)
    close((parts.state, parts.history), (large.state, large.history))


@pytest.mark.parametrize("mixing", [nk.identity(), nk.fn(lambda x: x)], ids=["padded", "unpadded"])
def test_batch_norm_with_a_short_last_batch(mixing):
    model, x = X >> mixing >> nk.batch_norm(), normal(11, 4) + 5
    for rows, expected in [
        (9, 0.1 * x[:8].mean(0)),
        (11, 0.09 * x[:8].mean(0) + 0.1 * x[8:].mean(0)),
    ]:
        run = fit(model, (x[:rows], labels(4, rows)), shuffle=False)
        close(run.state.buffers["batch_norm_0"]["mean"], expected)


def test_a_layer_that_mixes_rows_sees_no_padding():
    x = np.arange(5.0)[:, None] ** 2
    for centered in (
        nk.fn(lambda x: x - x.mean(0, keepdims=True)),
        lambda x: nk.subtract(x, x >> nk.mean(0)),
    ):
        logs = nk.evaluate(
            nk.input("x") >> centered, nk.ModelState(), (x, 0 * x), loss="mae", batch_size=3
        )
        close(logs["loss"], (np.abs(x[:3] - x[:3].mean()).sum() + 7) / 5)


@pytest.mark.parametrize(
    "model",
    [
        LOGITS >> nk.softmax(),
        LOGITS >> nk.log_softmax(),
        LOGITS >> nk.block(nk.softmax()),
        nk.replace(LOGITS, "dense_1", nk.dense(3, activation="softmax", name="dense_1")),
    ],
)
def test_a_final_softmax_changes_nothing_in_training(model):
    options = {"metrics": ["accuracy", "perplexity"], "validation": DATA}
    squashed, plain = fit(model, **options), fit(**options)
    same((squashed.state, squashed.history), (plain.state, plain.history))


def test_a_saturated_sigmoid_still_learns():
    model = nk.input("x", (None, 1)) >> nk.bias() >> nk.sigmoid()
    init, step = nk.train_step(model, loss="binary_cross_entropy", optimizer=optax.sgd(1))
    state, logs = step(init(0), [[20.0]], [0])
    close((logs["loss"], state.model_state.params["bias_0"]["bias"].item()), (20, -1))


def test_softmax_is_never_applied_twice():
    model, cross_entropy = LOGITS >> nk.softmax(), nk.losses.cross_entropy
    with refused("softmax_0.*functools.partial"):
        fit(model, loss=lambda p, t: cross_entropy(p, t, reduction="none"))
    with refused("from_logits=False"):
        fit(model >> nk.flatten())
    with refused("suits a model that ends in softmax"):
        fit(LOGITS >> nk.sigmoid())

    def on_logits(p, t, from_logits=True):
        return cross_entropy(p, t, reduction="none")

    expected = fit().history
    close(fit(model, loss=partial(cross_entropy, reduction="none")).history, expected)
    close(fit(model, loss=on_logits).history, expected)
    close(
        fit(model >> nk.flatten(), loss=partial(cross_entropy, from_logits=False)).history, expected
    )


def test_weighted_losses_on_several_outputs():
    model = {"class": LOGITS >> nk.softmax(), "size": X >> nk.dense(1), "ignored": X >> nk.relu()}
    y = {"class": DATA[1], "size": DATA[0].sum(1)}
    loss = {"class": "cross_entropy", "size": "mse"}
    metrics = {"class": ["accuracy"], "size": ["mae"]}
    history = fit(
        model, (DATA[0], y), loss=loss, loss_weights={"size": 0.5}, metrics=metrics
    ).history
    assert set(history) == {"loss", "class_loss", "size_loss", "class_accuracy", "size_mae"}
    close(history["loss"][0], history["class_loss"][0] + 0.5 * history["size_loss"][0])
    with refused("no targets for the output 'size'"):
        fit(model, (DATA[0], {"class": DATA[1]}), loss=loss)


def vgg(stages):
    body = nk.identity()
    for widths in stages:
        stage = nk.identity()
        for width in widths:
            stage = stage >> nk.conv(width, 3, padding="same") >> nk.relu()
        body = body >> nk.block(stage) >> nk.block(nk.max_pool(2))
    features = nk.input("x", (None, 8, 8, 1)) >> body >> nk.flatten()
    return {"class": features >> nk.dense(2), "unused": features >> nk.dense(5)}


@pytest.mark.parametrize(
    "name",
    [
        "adamax",
        *(
            pytest.param(name, marks=pytest.mark.sweep)
            for name in "amsgrad adam adamw sgd adafactor lion".split()
        ),
    ],
)
def test_every_optimizer_trains_a_model_made_from_lists_and_follows_a_lowered_rate(name):
    y = labels(2, 16)
    x, seen = normal(16, 8, 8, 1) + y[:, None, None, None], []

    def lower(event):
        seen.append((event.state, compilations()))
        event.lr_scale = float(event.epoch < 10)

    options = {"loss": {"class": "cross_entropy"}, "optimizer": getattr(optax, name)(0.02)}
    run = fit(vgg([[4], [], [4, 4]]), (x, y), epochs=12, callbacks=[lower], **options)
    assert run.history["loss"][9] < 0.9 * run.history["loss"][0]
    same(run.state, seen[9][0])
    assert seen[1][1] == seen[-1][1]


def test_a_schedule_takes_effect():
    optimizer = optax.sgd(optax.piecewise_constant_schedule(0.1, {1: 0.5}))
    run = fit(UNIT, ([[1.0]], [0.0]), loss=lambda p, t: p, optimizer=optimizer, epochs=2)
    close(weight(run.state), 0.85)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_keeps_small_updates(precision):
    options = {"loss": lambda p, t: p, "optimizer": optax.adam(1e-3), "precision": precision}
    close(weight(fit(UNIT, ([[1.0]], [0.0]), **options).state), 0.999, 1e-6)


def test_loss_scaling_rescues_small_gradients_and_skips_overflows():
    def stepped(factor, rate):
        options = {"loss": lambda p, t: factor * p, "optimizer": optax.sgd(rate)}
        init, step = nk.train_step(UNIT, precision="float16", **options)
        return step(init(0), [[1.0]], [0.0])[0]

    close(weight(stepped(1e-8, 1e7).model_state), 0.9, 1e-3)
    skipped = stepped(100.0, 0.1)
    assert (weight(skipped.model_state), skipped.loss_scale.factor) == (1, 2**14)


def test_a_loss_that_is_not_finite_stops_the_run_at_its_step():
    x = DATA[0].copy()
    x[20, 1] = np.nan
    with refused("at step 3, in epoch 1.*input 'x' holds a NaN", FloatingPointError):
        fit(data=(x, DATA[1]), shuffle=False)


@pytest.mark.parametrize(
    ("options", "message", "kind"),
    [
        ({"loss": "crossentropy"}, "Did you mean 'cross_entropy'", ValueError),
        ({"metrics": ["acuracy"]}, "Did you mean 'accuracy'", ValueError),
        ({"loss": partial(nk.losses.mse, delta=1)}, "no option 'delta'", TypeError),
        ({"loss": lambda p, t: p.mean()}, "unreduced values", ValueError),
        ({"loss": None}, "no loss", ValueError),
        ({"optimizer": "adam"}, "optax.adam", TypeError),
        ({"optimizer": optax.adam}, "optax.adam", TypeError),
        ({"epochs": 0}, "epochs", ValueError),
        ({"batch_size": 0.5}, "batch_size", TypeError),
        ({"resume": True}, "checkpoint_dir", ValueError),
        ({"loss_weights": {"a": 1}}, "not an output", ValueError),
        ({"sharding": "ddp"}, "Unknown sharding", ValueError),
    ],
)
def test_bad_options(options, message, kind):
    with refused(message, kind):
        fit(**options)


def test_a_run_with_nothing_to_train_is_refused():
    frozen = nk.build(UNIT)[0](0).freeze("*")
    with refused("no trainable parameter.*unfreeze"):
        fit(UNIT, ([[1.0]], [0.0]), loss="mae", state=frozen)


def spoiled(value):
    x = DATA[0].copy()
    x[20, 1] = value
    return x, DATA[1]


def test_statistics_that_overflow_stop_the_run_and_reach_no_checkpoint(tmp_path):
    with refused("statistics 'batch_norm_0/var.*huge value", FloatingPointError):
        fit(X >> nk.batch_norm(), spoiled(1e20), batch_size=37, checkpoint_dir=tmp_path)
    assert not list(tmp_path.glob("step-*"))


def test_moments_that_overflow_stop_the_run():
    with refused("optimizer's state is non-finite, in '0/nu/dense_0", FloatingPointError):
        fit(UNIT, ([[1e25]], [0.0]), loss="mae")


def test_weights_that_start_out_non_finite_are_refused():
    state = nk.ModelState({"dense_0": {"kernel": np.full((1, 1), np.nan, np.float32)}})
    with refused("start from non-finite weights, in 'dense_0/kernel'", FloatingPointError):
        fit(UNIT, ([[1.0]], [0.0]), loss="mae", state=state)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_validation_data_that_is_not_finite_is_refused_before_any_step(value):
    steps = []
    watch = nk.callbacks.Callback(on_step=steps.append)
    with refused("batch 2 of the validation data.*input 'x' holds a NaN", FloatingPointError):
        fit(metrics=["accuracy"], validation=spoiled(value), callbacks=[watch])
    assert steps == []


def test_evaluate_says_why_its_loss_is_nan():
    options = {"loss": "cross_entropy", "metrics": ["accuracy"], "batch_size": 8}
    with refused("batch 2 of the data.*input 'x' holds a NaN", FloatingPointError):
        nk.evaluate(LOGITS, random_state(LOGITS), spoiled(np.nan), **options)


def test_a_validation_target_without_weight_may_be_nan():
    held_out = [[1.0], [1.0]], [3.0, np.nan], [1.0, 0.0]
    run = fit(UNIT, ([[1.0]], [0.0]), loss="mae", optimizer=STILL, validation=held_out)
    assert run.history["val_loss"] == [2]


def test_a_validation_loss_that_overflows_is_refused():
    with refused("non-finite, though the validation data is finite", FloatingPointError):
        fit(UNIT, ([[1.0]], [0.0]), loss="mae", optimizer=STILL, validation=([[3e38]], [-3e38]))


@pytest.mark.parametrize("form", [tuple, lambda batch: [batch]], ids=["arrays", "list"])
def test_validation_in_which_nothing_counts_is_refused_before_any_step(form):
    steps = []
    watch = nk.callbacks.Callback(on_step=steps.append)
    with refused("No example counts"):
        fit(validation=form((*DATA, np.zeros(len(DATA[0])))), callbacks=[watch])
    assert steps == []


def test_training_cuts_a_regression_at_a_half():
    data = np.array([[0.2], [0.4], [0.6], [0.8]]), np.array([0, 0, 1, 1])
    options = {"loss": "mse", "metrics": ["accuracy"], "optimizer": STILL, "batch_size": 2}
    history = fit(UNIT, data, validation=data, **options).history
    assert history["accuracy"] == history["val_accuracy"] == [1]


def test_totals_that_lack_a_group_of_sums_go_on_from_zero():
    sums = {"loss": (np.float32(6), np.float32(2)), "group": {"a": np.float32(1)}}
    totals = Totals.zeros({"loss": sums["loss"]}).plus({"loss": sums["loss"]})
    same(totals.completed(sums).plus(sums).on_host(), {"loss": (12, 4), "group": {"a": 1}})

"""`transform=`, `ema=`, a validation fraction, loss weights, and further logs and metrics."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from sklearn import metrics as reference

import nnkit as nk
from nnkit.functional.arrays import lenient
from nnkit.training.data.sources import split_rows
from tests.support import close, differ, labels, normal, random_state, refused, same
from tests.training.objective.test_custom import sized
from tests.training.runs import Crash, assert_same_run, at_step, crash

X = nk.input("x", (None, 2))
LINE = X >> nk.dense(1)
NORMED = X >> nk.batch_norm() >> nk.dense(1)
DATA = normal(11, 2), normal(11, 1)
STILL = optax.sgd(0.0)
slow = partial(pytest.param, marks=pytest.mark.slow)
sweep = partial(pytest.param, marks=pytest.mark.sweep)


@pytest.fixture(autouse=True)
def _as_a_user():
    with lenient():
        yield


def fit(model=LINE, data=DATA, **options):
    defaults = {"loss": "mse", "optimizer": optax.sgd(0.1), "batch_size": 4}
    return nk.fit(model, data, progress=False, **defaults | options)


def each_step(read):
    """A callback, and the list in which it gathers what it reads after each step."""
    values = []
    return nk.callbacks.Callback(on_step=lambda event: values.append(read(event))), values


def in_batches(data, size=4):
    return [[a[start : start + size] for a in data] for start in range(0, len(data[0]), size)]


# transform=


def centered(batch, key=None):
    """It mixes rows, changes both shapes, and doubles the rows."""
    x, y = batch
    x = x[:, :2] - x[:, :2].mean(0)
    return jnp.concatenate([x, -x]), jnp.concatenate([y, y])[:, None]


@pytest.mark.parametrize(
    ("options", "streamed"),
    [
        ({}, False),
        slow({"accumulate": 2}, False),
        slow({"accumulate": 2}, True),
        sweep({"sharding": "data"}, False),
        sweep({"precision": "bfloat16"}, False),
        sweep({"debug": True, "accumulate": 3}, False),
        sweep({"debug": True, "accumulate": 3}, True),
        sweep({"optimizer": optax.lbfgs(), "accumulate": 3}, False),
    ],
)
def test_a_transform_gets_each_batch_whole_and_without_padding(options, streamed):
    raw = normal(11, 3), normal(11)
    expected = [centered(batch) for batch in in_batches(raw)]
    data = in_batches(raw) if streamed else raw
    run = fit(data=data, transform=centered, shuffle=False, validation=DATA, **options)
    plain = fit(data=expected, validation=DATA, **options)
    close((run.state, run.history), (plain.state, plain.history), 1e-4)


@pytest.mark.slow
def test_a_transform_has_a_new_key_for_each_batch_and_may_make_the_targets():
    def draw(x, key):
        return x, jnp.full(len(x), jax.random.uniform(key))

    watch, logs = each_step(lambda event: event.logs)
    moments = {"mean": lambda _, t: t, "square": lambda _, t: t**2}
    fit(data=normal(16, 2), transform=draw, metrics=moments, accumulate=2, callbacks=[watch])
    assert logs[0]["mean"] != logs[1]["mean"]
    assert all(step["square"] > step["mean"] ** 2 + 1e-6 for step in logs)


@pytest.mark.slow
def test_an_objective_and_a_step_take_a_transform():
    def halved(batch, key):
        return jax.tree.map(lambda a: a / 2, batch)

    def squares(net, batch, key):
        return (net(batch[0]) - batch[1]) ** 2

    options = {"optimizer": STILL, "transform": halved}
    run = fit(loss=None, objective=squares, batch_size=11, validation=DATA, **options)
    init, step = nk.train_step(LINE, loss="mse", **options)
    quarter = run.history["val_loss"][0] / 4  # the bias starts at 0
    close((run.history["loss"][0], step(init(0), *DATA)[1]["loss"]), (quarter, quarter))


@pytest.mark.slow
def test_transformed_frames_are_matched_with_the_validation_data_by_name():
    frame = pd.DataFrame(DATA[0], columns=["a", "b"])
    options = {"transform": lambda batch, key: batch, "optimizer": STILL}
    run = fit(data=(frame, DATA[1]), validation=(frame[["b", "a"]], DATA[1]), **options)
    close(run.history["val_loss"], run.history["loss"])


@pytest.mark.slow
def test_a_label_that_a_transform_spoils_is_named():
    options = {"loss": "cross_entropy", "shuffle": False, "transform": lambda batch, key: batch}
    for place in (0, 10):
        with refused("Label 3", IndexError):
            fit(X >> nk.dense(3), (DATA[0], 3 * (np.arange(11) == place)), **options)


# ema=


def weighted_mean(states, decay):
    weights = decay ** np.arange(len(states))[::-1]
    return jax.tree.map(lambda *leaves: np.average(leaves, 0, weights), *states)


@pytest.mark.parametrize(
    "options",
    [
        {},
        slow({"sharding": "fsdp", "accumulate": 2}),
        sweep({"precision": "float16"}),
        sweep({"precision": "bfloat16"}),
    ],
)
def test_the_average_is_unbiased_and_is_what_users_get(options, tmp_path):
    watch, seen = each_step(lambda event: (event.train_state.model_state, event.state))
    data = normal(12, 2), normal(12, 1)
    more = {"epochs": 2, "validation": data, "callbacks": [watch], "checkpoint_dir": tmp_path}
    run = fit(NORMED, data, ema=0.9, **more, **options)
    trained, averaged = zip(*seen, strict=True)
    same(averaged[0], trained[0])
    close(run.state, weighted_mean(trained, 0.9))
    same((run.train_state.averaged, run.train_state.model_state), (run.state, trained[-1]))
    same(nk.load_weights(max(tmp_path.glob("step-*")), NORMED), run.state)
    precision = options.get("precision")
    scores = nk.evaluate(NORMED, run.state, data, loss="mse", batch_size=4, precision=precision)
    close(run.history["val_loss"][-1], scores["loss"])


@pytest.mark.slow
def test_assigning_a_state_sets_both_copies_and_frozen_leaves_stay():
    start = random_state(NORMED).freeze("batch_norm_0/*")
    ends = []

    def reset(event):
        ends.append(event.state)
        event.state = start

    run = fit(NORMED, state=start, ema=0.5, callbacks=[reset])
    same((run.state, run.train_state.model_state), (start, start))
    same((ends[0].frozen, ends[0].buffers), (start.frozen, start.buffers))


@pytest.mark.slow
def test_the_average_of_a_schedule_free_optimizer_is_of_the_weights_to_evaluate():
    optimizer = optax.contrib.schedule_free_sgd(0.1)
    watch, states = each_step(lambda event: event.state)
    fit(optimizer=optimizer, callbacks=[watch])
    close(fit(optimizer=optimizer, ema=0.5).state, weighted_mean(states, 0.5))


@pytest.mark.parametrize("dtype", [slow(jnp.bfloat16), sweep(jnp.float32)])
def test_every_option_at_once_resumes_exactly(dtype, tmp_path):
    model = X >> nk.batch_norm() >> sized() >> nk.dropout() >> nk.dense(2)
    rate = optax.inject_hyperparams(optax.sgd)(learning_rate=optax.linear_schedule(0.1, 0, 9))
    options = {
        "loss": "cross_entropy",
        "optimizer": rate,
        "state": jax.tree.map(lambda a: a.astype(dtype), random_state(model)),
        "transform": nk.transforms.mixup(2),
        "loss_weights": {"size": optax.linear_schedule(0, 1, 5)},
        "metrics": ["learning_rate", "gradient_norm", nk.metrics.on_host(lambda t, p: p.max())],
        "ema": 0.99,
        "validation": 0.2,
        "accumulate": 2,
        "epochs": 3,
    }

    def run(last, **changes):
        return fit(model, (normal(20, 2), labels(2, 20)), callbacks=[last], **options | changes)

    folder = {"checkpoint_dir": tmp_path, "resume": True}
    nothing = nk.callbacks.Callback()
    with pytest.raises(Crash):
        run(at_step(3, crash), **folder)
    resumed, unbroken = run(nothing, **folder), run(nothing)
    assert_same_run(resumed, unbroken)
    same(resumed.train_state._averages, unbroken.train_state._averages)
    with refused("ema=0.99, not None"):
        run(nothing, ema=None, **folder)
    with refused("its loss_weights, and its transform"):
        weights = {"size": optax.linear_schedule(0, 1, 6)}
        run(nothing, transform=nk.transforms.mixup(2, 0.4), loss_weights=weights, **folder)


# validation=0.2


def test_a_split_gives_each_class_its_share_and_each_row_a_chance():
    classes = np.repeat([0, 1, 2, 3], [60, 30, 9, 1])
    chosen = np.zeros(100)
    for seed in range(200):
        trained, held = split_rows(100, 0.2, seed, classes)
        assert sorted([*trained, *held]) == list(range(100)) and len(held) == 20
        assert (abs(np.bincount(classes[held], minlength=4) - [12, 6, 1.8, 0.2]) < 1).all()
        chosen[held] += 1 / 200
    assert 0.1 < chosen.min() < chosen.max() < 0.3


def test_a_fraction_is_held_out_by_the_seed():
    x = np.stack([2.0 ** np.arange(20), np.zeros(20)], 1)  # so a sum tells its rows
    y = (np.arange(20) < 4).astype(int)
    logs = {"rows": lambda p, _: p[:, 0], "share": lambda _, t: t}

    def held_out(seed):
        options = {"loss": lambda p, _: 0 * p, "metrics": logs, "validation": 0.25, "seed": seed}
        history = fit(X >> nk.bias(), (x, y), batch_size=5, **options).history
        trained, held = round(history["rows"][0] * 15), round(history["val_rows"][0] * 5)
        assert (trained + held, trained & held) == (2**20 - 1, 0)
        close((history["share"], history["val_share"]), ([0.2], [0.2]))
        return held

    assert held_out(0) == held_out(0) != held_out(1)


# loss_weights=


@pytest.mark.parametrize(
    "options", [{}, slow({"accumulate": 2, "batch_size": 2}), sweep({"sharding": "data"})]
)
def test_a_schedule_weighs_each_step_and_the_validation(options):
    model = {"y": X >> sized() >> nk.dense(1, kernel_init="zeros")}
    x, ones = np.full((12, 2), 3.0), np.ones(12)
    weights = {"y": lambda step: 1 + step, "size": optax.linear_schedule(0, 1, 10)}
    data = x, {"y": ones}
    run = fit(model, data, loss_weights=weights, optimizer=STILL, validation=data, **options)
    expected = {"loss": [2 + 0.1 * 9], "y_loss": [1], "size": [9], "val_loss": [4 + 0.3 * 9]}
    close({name: run.history[name] for name in expected}, expected)


def test_the_gradient_follows_the_weight_of_a_layers_loss():
    model = X >> nk.scale() >> sized()
    weights = {"size": lambda step: step / 4}
    init, step = nk.train_step(model, loss_weights=weights, optimizer=optax.sgd(1))
    state, _ = step(init(0).replace(step=1), np.ones((1, 2)))
    close(jax.tree.leaves(state.model_state.params)[0], [0.75, 0.75])


# learning_rate and gradient_norm


@pytest.mark.parametrize(
    "options",
    [{}, slow({"precision": "float16"}), sweep({"accumulate": 2}), sweep({"sharding": "fsdp"})],
)
def test_the_rate_and_the_norm_are_those_of_each_step(options):
    schedule = optax.linear_schedule(0.3, 0.1, 2)
    optimizer = optax.inject_hyperparams(optax.sgd)(learning_rate=schedule)
    watch, steps = each_step(lambda event: (event.logs, event.state.params))
    halve = nk.callbacks.Callback(on_start=lambda event: setattr(event, "lr_scale", 0.5))
    start = random_state(LINE)
    asked = ["learning_rate", "gradient_norm"]
    more = {"state": start, "callbacks": [halve, watch], "validation": DATA, "epochs": 2}
    run = fit(optimizer=optimizer, metrics=asked, **more, **options)
    assert sorted(run.history) == ["gradient_norm", "learning_rate", "loss", "val_loss"]
    before, taken = start.params, 0
    for logs, params in steps:
        close(logs["learning_rate"], schedule(taken) / 2)
        distance = optax.tree.norm(optax.tree.sub(params, before))
        close(logs["gradient_norm"] * logs["learning_rate"], distance)
        taken += differ(params, before)  # a float16 step that overflows is skipped
        before = params
    assert taken


# Metrics on the host, and of several outputs


@pytest.mark.parametrize("options", [{}, slow({"sharding": "data"})])
def test_a_metric_on_the_host_gets_each_example_once(options):
    model, data = X >> nk.dense(1) >> nk.sigmoid(), (DATA[0], labels(2, 11).astype(int))
    given = []
    asked = {
        "auc": nk.metrics.on_host(reference.roc_auc_score),
        "spy": nk.metrics.on_host(lambda *arrays: given.append(arrays) or np.ones(2)),
    }
    stop = nk.callbacks.early_stopping("val_auc", mode="max")
    more = {"loss": "binary_cross_entropy", "metrics": asked, "callbacks": [stop]}
    run = fit(model, data, validation=data, **more, **options)
    probabilities = nk.build(model)[1](run.state, data[0])
    close(given, [(data[1], probabilities)])
    assert all(type(array) is np.ndarray for array in given[0]) and given[0][0].dtype == np.int32
    assert sorted(run.history) == ["loss", "val_auc", "val_loss", "val_spy"]
    close(run.history["val_auc"][0], reference.roc_auc_score(data[1], probabilities))


def test_a_metric_on_the_host_follows_masks_and_weights():
    def score(function, data):
        logs = nk.evaluate(
            nk.input("x"), nk.ModelState(), data, metrics=nk.metrics.on_host(function)
        )
        (value,) = logs.values()
        return value

    x, y, weights = normal(5, 2), normal(5, 2, seed=1), labels(3, 5, 2)
    errors = abs(x - y)
    close(score(reference.max_error, (x, y, weights > 0)), errors[weights > 0].max())
    close(
        score(reference.mean_absolute_error, (x, y, weights)), np.average(errors, weights=weights)
    )
    with refused("max_error would ignore"):
        score(reference.max_error, (x, y, weights))
    with refused("must return a number", TypeError):
        score(lambda targets, predictions: "good", (x, y, weights > 0))


def test_a_metric_may_read_several_outputs():
    def both(outputs, targets):
        return (outputs["a"] > targets["a"]) & (outputs["b"] > targets["b"])

    x, y = normal(11, 2), {"a": normal(11), "b": normal(11, seed=1)}
    on_host = nk.metrics.on_host(lambda targets, outputs: both(outputs, targets).mean())
    asked = {"a": ["mae"], "both": both, "again": on_host}
    model = {"a": X[:, 0], "b": X[:, 1]}
    logs = nk.evaluate(model, nk.ModelState(), (x, y), loss="mse", metrics=asked, batch_size=4)
    share = both({"a": x[:, 0], "b": x[:, 1]}, y).mean()
    close(
        (logs["both"], logs["again"], logs["a_mae"]), (share, share, abs(x[:, 0] - y["a"]).mean())
    )


ON_HOST = nk.metrics.on_host(reference.max_error)
TWO_RATES = optax.chain(*[optax.inject_hyperparams(optax.sgd)(learning_rate=1.0)] * 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation_data": DATA}, r"no option validation_data=. Write validation=\(x, y\)"),
        ({"validation_split": 0.2}, "Write validation=0.2"),
        ({"verbose": 0}, "progress=False"),
        ({"class_weight": {}}, "class_weights="),
        ({"epoch": 2}, "Did you mean 'epochs'"),
        ({"ema": 1}, r"ema must be a number in \[0, 1\)"),
        ({"ema": True}, "ema must be a number"),
        ({"validation": 2}, r"as a fraction, must be a number in \(0, 1\)"),
        ({"validation": 0.01}, "leaves none to validate on"),
        ({"validation": 0.2, "data": [DATA]}, "needs arrays to split"),
        ({"transform": lambda batch: batch}, r"function of \(batch, key\)"),
        ({"transform": lambda batch, key: batch[0]}, "The transform returned float32"),
        ({"transform": lambda batch, key: (batch[0][1:], batch[1])}, "must have one length"),
        ({"loss_weights": 0.5}, "must be a dict"),
        ({"loss_weights": {"sise": 1}, "model": LINE >> sized()}, "Did you mean 'size'"),
        ({"loss_weights": {"size": lambda _: np.ones(2)}, "model": LINE >> sized()}, "one number"),
        ({"metrics": ["learning_rate"]}, "optax.inject_hyperparams"),
        ({"metrics": ["learning_rate"], "optimizer": TWO_RATES}, "more than one"),
        ({"metrics": ["grad_norm"]}, "Did you mean 'gradient_norm'"),
        ({"metrics": [ON_HOST]}, "pass validation="),
        ({"metrics": {"loss": ON_HOST}}, "Two logs"),
        ({"loss": ON_HOST}, "A loss is a name"),
        ({"metrics": [ON_HOST], "validation": (*DATA, np.arange(11))}, "would ignore"),
    ],
)
def test_bad_options_are_refused_before_the_first_step(options, message):
    watch, steps = each_step(id)
    with refused(message, Exception):
        fit(callbacks=[watch], **options)
    assert not steps


def test_what_only_fit_can_do():
    state = random_state(LINE)
    with refused("takes no step"):
        nk.evaluate(LINE, state, DATA, loss="mse", metrics=["gradient_norm"])
    with refused("is a schedule"):
        nk.evaluate(LINE >> sized(), state, DATA, loss_weights={"size": lambda step: step})
    with refused("nor a loss that a layer adds"):
        nk.evaluate(LINE, state, DATA, loss="mse", loss_weights={"size": 1})
    with refused("use nk.evaluate"):
        nk.train_step(LINE, loss="mse", optimizer=STILL, metrics=[ON_HOST])
    with refused(r"Pass the data as one argument: \(x, y\)", TypeError):
        nk.fit(LINE, *DATA, loss="mse", optimizer=STILL)
    with refused("needs optimizer=", TypeError):
        nk.fit(LINE, DATA, loss="mse")


def test_a_metric_on_the_host_may_not_meet_each_row_with_every_other():
    def score(function):
        data, asked = (normal(9, 1), normal(9)), {"score": nk.metrics.on_host(function)}
        return nk.evaluate(nk.input("x"), nk.ModelState(), data, metrics=asked)["score"]

    for crossing in (lambda t, p: abs(t - p).mean(), lambda t, p: np.mean((p > 0) == (t > 0))):
        with refused(r"broadcasts the batch axis.*\(9,\).*\(9, 1\)"):
            score(crossing)
    expected = abs(normal(9) - normal(9, 1)[:, 0]).mean()
    close(score(lambda t, p: abs(t - p[:, 0]).mean()), expected)
    close(score(reference.mean_absolute_error), expected)

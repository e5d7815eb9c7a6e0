"""Losses and metrics that nnkit did not write: their shapes line up, and their results are checked."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit.functional.arrays import lenient
from nnkit.training.metrics import configure_metric, make_measure
from tests.support import close, labels, normal, refused

P, T, W = normal(6), normal(6, seed=1), np.abs(normal(6, seed=2))
YES, TABLE = labels(2, 6).astype(np.float32), normal(6, 6)
SQUARES = (P - T) ** 2
PASS_ON = nk.input("x")


@pytest.fixture(autouse=True)
def _as_a_user():
    with lenient():
        yield


def scored(function, predictions, targets, weights=None):
    """What `evaluate` gives for one batch, without its compiled loop."""
    metric = configure_metric(make_measure(function, "metric"), None, None)
    predictions, targets, weights = jax.device_put((predictions, targets, weights))
    return metric.result(metric.sums(predictions, None, targets, weights))


def evaluated(data, **options):
    return nk.evaluate(PASS_ON, nk.ModelState(), data, **options)


def huber(delta):
    error = np.abs(P - T)
    return np.where(error < delta, error**2 / 2, delta * (error - delta / 2))


ELEMENTWISE = {
    "optax": (optax.huber_loss, T, huber(1)),
    "partial": (partial(optax.huber_loss, delta=0.3), T, huber(0.3)),
    "strict": (optax.squared_error, T, SQUARES),
    "binary": (optax.sigmoid_binary_cross_entropy, YES, np.logaddexp(0, P) - YES * P),
    "lambda": (lambda p, t: (p - t) ** 2, T, SQUARES),
    "jitted": (jax.jit(lambda p, t: ((p - t) ** 2).sum(-1)), T, SQUARES),
    "last axis": (lambda p, t: ((p - t) ** 2).mean(-1), T, SQUARES),
    "where": (lambda p, t: jnp.where(t > 0, p, -p), YES, P * (2 * YES - 1)),
    "comparison": (lambda p, t: (p > 0) == t, YES, (P > 0) == YES),
    "squeezing": (lambda p, t: (p.reshape(-1) - t) ** 2, T, SQUARES),
    "flattening": (lambda p, t: ((p - t) ** 2).ravel(), T, SQUARES),
}


@pytest.mark.parametrize("name", ELEMENTWISE)
@pytest.mark.parametrize("column", ["predictions", "targets"])
def test_a_last_axis_of_one_on_either_side(name, column):
    function, targets, values = ELEMENTWISE[name]
    data = (P[:, None], targets) if column == "predictions" else (P, targets[:, None])
    close(scored(function, *data, W), np.average(values, weights=W))


def test_sequences_as_long_as_the_batch():
    expected = ((TABLE - TABLE.T) ** 2).mean()
    close(scored(lambda p, t: (p - t) ** 2, TABLE[..., None], TABLE.T), expected)


def test_a_column_that_the_function_takes_itself():
    both, ids = np.stack([P, T], 1), YES.astype(np.int32)
    close(scored(lambda p, t: (p[:, :1] - t) ** 2, both, T), SQUARES.mean())
    close(scored(lambda p, t: p.argmax(-1) == t, both, ids[:, None]), ((T > P) == ids).mean())


def test_a_last_axis_that_the_function_drops_itself():
    for function in (lambda p, t: (p[..., 0] - t) ** 2, lambda p, t: (p.squeeze(-1) - t) ** 2):
        close(scored(function, P[:, None], T[:, None]), SQUARES.mean())


def test_trees_of_outputs():
    def gaussian(outputs, targets):
        mean, scale = outputs
        return (mean - targets) ** 2 * scale

    def joint(outputs, targets):
        return (outputs["a"] - targets["a"]) ** 2 + (outputs["b"] - targets["b"]) ** 2

    close(scored(gaussian, (P[:, None], W[:, None]), T), (SQUARES * W).mean())
    outputs = {"a": P[:, None], "b": T[:, None]}
    close(scored(joint, outputs, {"a": T, "b": P}), 2 * SQUARES.mean())


def ranking(p, t):
    return jax.nn.relu(-(p - p.T) * jnp.sign(t.reshape(-1, 1) - t.T))


def both_ways(p, t):
    return sum(optax.softmax_cross_entropy_with_integer_labels(x, t) for x in (p, p.T))


AS_WRITTEN = {
    "labels": (optax.softmax_cross_entropy_with_integer_labels, TABLE, labels(6, 6)),
    "indexing": (lambda p, t: (p[:, 0] - t) ** 2, P[:, None], T),
    "expanding": (lambda p, t: (p - t[:, None]) ** 2, P[:, None], T),
    "vmapped": (jax.vmap(lambda p, t: (p[0] - t) ** 2), P[:, None], T),
    "quantiles": (lambda p, t: jax.nn.relu(t - p) * jnp.arange(6.0), TABLE, T[:, None]),
    "ranking": (ranking, P[:, None], T),
    "ranking columns": (ranking, P[:, None], T[:, None]),
    "nearest": (lambda p, t: jnp.abs(p[:, None] - t[None]).min(1), P, T),
    "nearest of a row": (lambda p, t: jnp.abs(p[:, None] - t).min(1), P, T),
    "nearest vector": (lambda p, t: jnp.abs(p[:, None] - t).sum(2).min(1), TABLE, TABLE.T),
    "transposing": (lambda p, t: jnp.abs(p - t.T), P[:, None], T[:, None]),
    "both ways": (both_ways, TABLE, np.arange(6)),
    "tokens": (lambda p, t: (p - t).ravel(), TABLE, TABLE.T),
    "one size": (lambda p, t: (p.reshape(6) - t) * W, P[:, None], T),
    "pairs of rows": (lambda p, t: p[::2] - p[1::2], P[:, None], None),
    "tuple": (lambda p, t: (p[0][:, 0] - t[0]) * t[1], (P[:, None], TABLE), (T, W)),
}


@pytest.mark.parametrize("name", AS_WRITTEN)
def test_a_function_written_for_its_shapes_gets_them(name):
    function, *data = AS_WRITTEN[name]
    close(scored(function, *data), np.mean(function(*data)))


def test_a_function_of_one_batch_size_is_lined_up_too():
    close(scored(lambda p, t: (p - t) ** 2 * W[:, None], P[:, None], T), (SQUARES * W).mean())


def test_only_the_leaves_that_cross_are_reshaped():
    def both(outputs, targets):
        surprise = optax.softmax_cross_entropy_with_integer_labels(outputs["id"], targets["id"])
        return surprise + ((outputs["size"] - targets["size"]) ** 2).mean(-1)

    outputs, targets = {"id": 0 * TABLE, "size": P[:, None]}, {"id": labels(6, 6), "size": T}
    close(scored(both, outputs, targets), np.log(6) + SQUARES.mean())
    difference = scored(lambda p, _: (p[0] - p[1]) ** 2, (P[:, None], T), None)
    close(difference, SQUARES.mean())


CROSSING = {
    "no shape suits it": (lambda p, t: (p - t).mean(-1) * t, P[:, None], T),
    "columns": (lambda p, t: (p - t).mean(-1) * t, P[:, None], T[:, None]),
    "written for a column": (lambda p, t: p - t[:, None], P, T),
    "as many columns as rows": (lambda p, t: p - t, TABLE, T),
    "fewer columns": (lambda p, t: p - t, TABLE[:, :2], T),
    "one row": (lambda p, t: p - t, TABLE[:1], T[:1]),
    "as many steps as rows": (lambda p, t: p - t, normal(6, 6, 2), TABLE[:, :2]),
    "equal ranks": (lambda p, t: p.sum(-1) * t, TABLE, TABLE),
}


@pytest.mark.parametrize("name", CROSSING)
def test_a_broadcast_that_cannot_be_mended_is_refused(name):
    with refused("broadcasts the batch axis"):
        scored(*CROSSING[name])


@pytest.mark.parametrize(
    "loss",
    [
        optax.huber_loss,
        optax.l2_loss,
        optax.softmax_cross_entropy,
        jax.jit(optax.log_cosh),
        partial(optax.sigmoid_focal_loss, gamma=1),
    ],
)
def test_optax_gets_one_target_for_each_output(loss):
    for data in [(TABLE[:, :3], T[:, None]), (T[:, None], TABLE[:, :3]), (TABLE, T)]:
        with refused("would broadcast"):
            scored(loss, *data)


@pytest.mark.parametrize("rows", [6, 2, 1])
@pytest.mark.parametrize(
    "function",
    [
        lambda p, t: jnp.abs(p - t).mean(0),
        lambda p, t: jnp.abs(p - t).max(0, keepdims=True),
        lambda p, t: jnp.full(len(p), jnp.abs(p - t).max()),
        lambda p, t: jnp.ones_like(p) * jnp.std(p - t),
    ],
    ids=["columns", "keepdims", "repeated", "spread"],
)
def test_a_reduction_over_the_batch_is_refused(function, rows):
    for role in ({"loss": function}, {"metrics": [function]}):
        with refused("reduces over the batch axis"):
            evaluated((TABLE[:rows], TABLE.T[:rows]), **role)


summed = nk.metrics.metric(lambda sums: sums[0] / sums[1])
BY_BATCH_SIZE = {
    "variance": lambda p, t: (p - t) ** 2 / t.var(),
    "product": lambda p, t: p / (p @ t),
    "median": lambda p, t: jnp.abs(p - jnp.median(t)),
    "length": lambda p, t: jnp.abs(p - t) / len(p),
    "running": lambda p, t: jnp.cumsum(p),
    "sum of maxima": summed(lambda p, t, weights: ((p - t).max(), 1.0)),
    "sum of means": summed(lambda p, t, weights: (jnp.abs(p - t).mean(), 1.0)),
    "centered": summed(lambda p, t, weights: (((t - t.mean()) ** 2).sum(), len(t))),
    "pairs": summed(lambda p, t, weights: ((p[:, None] > t[None]).sum(), len(t) ** 2)),
}


@pytest.mark.parametrize("name", BY_BATCH_SIZE)
def test_a_metric_that_would_depend_on_the_batch_size_is_refused(name):
    with refused("would depend on batch_size"):
        evaluated((P, T), metrics=[BY_BATCH_SIZE[name]], batch_size=4)


def test_a_step_refuses_such_a_metric_too():
    options = {"loss": "mse", "metrics": [BY_BATCH_SIZE["median"]], "optimizer": optax.sgd(0.1)}
    init, step = nk.train_step(nk.input("x", (None,)) >> nk.scale(), **options)
    with refused("would depend on batch_size"):
        jax.eval_shape(lambda: step(init(0, P), P, T))


def test_metrics_that_no_proof_covers_give_the_figure_of_the_whole_data():
    def seen(p, t):
        jax.debug.callback(lambda p: rows.extend(p), p)
        return (p - t) ** 2

    rows = []
    metrics = {
        "mean": summed(lambda p, t, weights: (((p - t) ** 2).mean() * len(p), len(p))),
        "indexed": lambda p, t: ((p - t) ** 2)[np.arange(len(p))],
        "seen": seen,
        "like a row": lambda p, t: (p - t) ** 2 + jnp.zeros_like(p[0]),
    }
    logs = evaluated((P, T), metrics=metrics, batch_size=4)
    close(logs, dict.fromkeys(metrics, SQUARES.mean()))
    close(np.array(rows), P)


def test_a_metric_may_divide_by_zero():
    logs = evaluated((P, YES), loss="mse", metrics={"relative": lambda p, t: jnp.abs(p / t)})
    assert logs["relative"] == np.inf


def test_losses_and_metrics_of_pairs_are_sound():
    def contrastive(p, ids):
        similarity = p @ p.T * jnp.ones(len(p))
        return -jnp.where(ids[:, None] == ids, jax.nn.log_softmax(similarity), 0).sum(1)

    metrics = {
        "retrieved": lambda p, _: (p @ p.T).argmax(1) == jnp.arange(len(p)),
        "repeated": lambda p, ids: jnp.full(len(p), contrastive(p, ids).mean()),
    }
    data = TABLE[:, :4], labels(2, 6)
    loss = contrastive(*data).mean()
    retrieved = ((data[0] @ data[0].T).argmax(1) == np.arange(6)).mean()
    expected = {"loss": loss, "retrieved": retrieved, "repeated": loss}
    close(evaluated(data, loss=contrastive, metrics=metrics), expected)


def test_results_that_cannot_be_averaged():
    for function in (lambda p, t: p.mean(), lambda p, t: (p, t), lambda p, t: None):
        with refused("unreduced values"):
            scored(function, P, T)
    with refused("unreduced values"):
        scored(lambda p, t: (p - t).mean(0), TABLE, TABLE, W)


@nk.metrics.metric(lambda sums: sums[0] / sums[1])
def flat_error(predictions, targets, *, weights=None):
    weights = jnp.ones(len(targets)) if weights is None else weights
    return jnp.sum(weights * (predictions - targets) ** 2), weights.sum()


@nk.metrics.metric(lambda sums: sums[0] / sums[1])
def row_error(predictions, targets, *, weights=None):
    weights = jnp.ones(len(targets)) if weights is None else weights
    return jnp.sum(weights * ((predictions - targets) ** 2).mean(-1)), weights.sum()


@pytest.mark.parametrize("metric", [flat_error, row_error])
@pytest.mark.parametrize("shapes", [((6, 1), 6), (6, (6, 1)), ((6, 1), (6, 1))], ids=str)
def test_metrics_of_sums_are_lined_up(metric, shapes):
    data = P.reshape(shapes[0]), T.reshape(shapes[1])
    close(metric(*data), SQUARES.mean())
    close(scored(metric, *data, W), np.average(SQUARES, weights=W))


def test_what_a_metric_of_sums_returns_is_checked():
    summed = nk.metrics.metric(jnp.sum)
    with refused("keep the batch axis"):
        scored(summed(lambda p, t, weights: (p - t).sum(1)), TABLE, TABLE)
    close(scored(summed(lambda p, t, weights: p.sum(0)), TABLE, TABLE), TABLE.sum())
    with refused("add up over batches", TypeError):
        scored(summed(lambda p, t, weights: None), P, T)
    with refused("must take weights", TypeError):
        scored(summed(lambda p, t: p.sum()), P, T)


def test_an_optax_loss_learns_from_flat_targets():
    x, model = normal(33, 1), nk.input("x", (None, 1)) >> nk.dense(1, use_bias=False)
    run = nk.fit(
        model,
        (x, 2 * x[:, 0]),
        loss=optax.huber_loss,
        metrics=[flat_error, lambda p, t: jnp.abs(p - t)],
        optimizer=optax.sgd(0.3),
        epochs=30,
        batch_size=11,
        progress=False,
    )
    close(jax.tree.leaves(run.state.params)[0], [[2]], 1e-3)
    close((run.history["flat_error"][-1], run.history["lambda"][-1]), (0, 0), 1e-3)


def test_the_targets_of_an_optax_loss_are_checked():
    def evaluate(loss, targets):
        nk.evaluate(PASS_ON, nk.ModelState(), (TABLE, targets), loss=loss)

    with refused("are no distributions"):
        evaluate(optax.softmax_cross_entropy, np.sign(TABLE))
    with refused("must lie in"):
        evaluate(optax.sigmoid_binary_cross_entropy, np.sign(TABLE))
    with refused("Label -1", IndexError):
        evaluate(optax.softmax_cross_entropy_with_integer_labels, np.arange(6) - 1)


def test_a_loss_may_compare_the_rows_of_a_batch():
    logs = nk.evaluate(PASS_ON, nk.ModelState(), (P, T), loss=lambda p, t: (p - t) ** 2 / t.var())
    close(logs["loss"], SQUARES.mean() / T.var())


def test_a_measure_keeps_no_list_or_dict_of_its_caller():
    class_weights = {0: 2.0}
    loss = partial(nk.losses.cross_entropy, class_weights=class_weights)
    kept = make_measure(loss, "loss")
    class_weights[0] = 5.0
    loss.keywords["label_smoothing"] = 0.5
    assert kept.options == {"class_weights": {0: 2.0}}

"""Losses and metrics that nnkit did not write: their shapes line up, and their results are checked."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit.functional.arrays import lenient
from nnkit.training.objective.measures import measure
from nnkit.training.objective.suiting import suited_metric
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
    metric = suited_metric(measure(function, "metric"), None, None)
    predictions, targets, weights = jax.device_put((predictions, targets, weights))
    return metric.result(metric.sums(predictions, None, targets, weights))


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


@pytest.mark.parametrize(
    ("function", "predictions"),
    [(lambda p, t: (p - t).mean(-1) * t, P[:, None]), (optax.huber_loss, TABLE)],
    ids=["no shape suits it", "as many columns as rows"],
)
def test_a_broadcast_that_cannot_be_mended_is_said(function, predictions):
    with pytest.warns(UserWarning, match="mixes examples"):
        scored(function, predictions, T)


def test_targets_do_not_spread_over_columns():
    with pytest.raises((TypeError, ValueError), match="broadcast"):
        scored(optax.huber_loss, TABLE[:, :2], T)


@pytest.mark.parametrize("rows", [6, 2, 1])
@pytest.mark.parametrize(
    "function",
    [
        lambda p, t: jnp.abs(p - t).mean(0),
        lambda p, t: jnp.abs(p - t).max(0, keepdims=True),
        lambda p, t: jnp.full(len(p), jnp.abs(p - t).max()),
    ],
    ids=["columns", "keepdims", "repeated"],
)
def test_a_reduction_over_the_batch_is_said(function, rows):
    with pytest.warns(UserWarning, match="reduces over the batch axis"):
        scored(function, TABLE[:rows], TABLE.T[:rows])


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
    with pytest.warns(UserWarning, match="keep the batch axis"):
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

    with pytest.warns(UserWarning, match="are no distributions"):
        evaluate(optax.softmax_cross_entropy, np.sign(TABLE))
    with pytest.warns(
        UserWarning, match=r"output of shape \(6,\) against its target of shape \(1,\)"
    ):
        evaluate(optax.huber_loss, T[:, None])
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
    kept = measure(loss, "loss")
    class_weights[0] = 5.0
    loss.keywords["label_smoothing"] = 0.5
    assert kept.options == {"class_weights": {0: 2.0}}

"""Metrics equal scikit-learn's, at any batch size."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn import metrics as reference

import nnkit as nk
from tests.support import close, labels, normal, refused, swept

SCORES, IDS, WEIGHTS = normal(53, 4), labels(4, 53), np.abs(normal(53))
PASS_ON = nk.input("x")


def measured(data, metrics, batch_size=8, loss="cross_entropy", model=PASS_ON):
    options = {"loss": loss, "metrics": metrics, "batch_size": batch_size}
    return nk.evaluate(model, nk.ModelState(), data, **options)


def test_one_logit_an_example_is_a_yes_or_no(call):
    assert call(nk.metrics.accuracy, np.array([[5.0], [5], [-5]]), np.array([1, 1, 0])) == 1


@pytest.mark.parametrize(
    ("batch_size", "weights"),
    [
        pytest.param(7, WEIGHTS, id="7-weighted"),
        pytest.param(1, None, id="1-plain"),
        pytest.param(100, None, id="100-plain", marks=pytest.mark.sweep),
        pytest.param(7, None, id="7-plain", marks=pytest.mark.sweep),
        pytest.param(1, WEIGHTS, id="1-weighted", marks=pytest.mark.sweep),
        pytest.param(100, WEIGHTS, id="100-weighted", marks=pytest.mark.sweep),
    ],
)
def test_multiclass(batch_size, weights):
    said, given = SCORES.argmax(1), {"sample_weight": weights}
    probabilities = np.exp(SCORES) / np.exp(SCORES).sum(1, keepdims=True)
    log_loss = reference.log_loss(IDS, probabilities, **given)
    metrics = {name: name for name in ("accuracy", "confusion_matrix", "perplexity")}
    metrics["top"] = partial(nk.metrics.top_k_accuracy, k=2)
    metrics["specificity"] = partial(nk.metrics.specificity, average=None)
    expected = {
        "loss": log_loss,
        "accuracy": reference.accuracy_score(IDS, said, **given),
        "confusion_matrix": reference.confusion_matrix(IDS, said, **given),
        "perplexity": np.exp(log_loss),
        "top": reference.top_k_accuracy_score(IDS, SCORES, k=2, **given),
        "specificity": np.array(
            [reference.recall_score(c != IDS, said != c, **given) for c in range(4)]
        ),
    }
    for name in ("precision", "recall", "f1"):
        for average in ("macro", "micro", "weighted", None):
            metrics[f"{name} {average}"] = partial(getattr(nk.metrics, name), average=average)
            score = getattr(reference, f"{name}_score")
            expected[f"{name} {average}"] = score(IDS, said, average=average, **given)
    close(measured((SCORES, IDS, weights), metrics, batch_size), expected)


@pytest.mark.parametrize("model", [PASS_ON, PASS_ON >> nk.sigmoid()], ids=["logits", "sigmoid"])
@pytest.mark.parametrize("columns", [1, 4])
def test_binary_and_multilabel(model, columns):
    scores, truth = SCORES[:, :columns], labels(2, 53, columns)
    names = ["accuracy", "precision", "recall", "f1"]
    logs = measured((scores, truth.astype(float)), names, 8, "binary_cross_entropy", model)
    for name in names:
        close(logs[name], getattr(reference, f"{name}_score")(truth.ravel(), scores.ravel() > 0))


def test_metrics_ignore_what_the_loss_ignores():
    ids, loss = np.where(IDS == 0, -100, IDS), partial(nk.losses.cross_entropy, ignore_index=-100)
    accuracy = measured((SCORES, ids), ["accuracy"], loss=loss)["accuracy"]
    close(accuracy, (SCORES.argmax(1) == IDS)[IDS != 0].mean())


def test_metrics_that_the_user_wrote():
    @nk.metrics.metric(lambda sums: 1 - sums[0] / (sums[2] - sums[1] ** 2 / sums[3]))
    def r2(predictions, targets, *, weights=None):
        weights = jnp.ones_like(targets) if weights is None else weights
        terms = (predictions - targets) ** 2, targets, targets**2, 1
        return tuple(jnp.sum(weights * term) for term in terms)

    def bias(predictions, targets):
        return predictions - targets

    x, y = SCORES[:, 0], SCORES[:, :2].sum(1)
    logs = measured((x, y), [r2, bias], loss="mse")
    close((logs["r2"], logs["bias"]), (reference.r2_score(y, x), (x - y).mean()))


def test_a_nan_score_is_not_counted_as_a_class():
    assert np.isnan(jax.jit(nk.metrics.accuracy)(np.array([[np.nan, 0.0]]), np.array([0])))


def test_counts_stay_exact_past_what_float32_holds():
    weights = np.array([2.0**24, *[1] * 9])
    logs = measured((np.eye(2)[[0] * 10], np.zeros(10, int), weights), ["confusion_matrix"], 1)
    assert logs["confusion_matrix"][0, 0] == 2**24 + 9


@pytest.mark.parametrize("way", ["call", pytest.param("evaluate", marks=pytest.mark.sweep)])
def test_millions_of_examples_in_one_batch(way):
    rows = 20_000_000
    scores, truth = np.tile(np.float32([-1, *[1] * 9]), rows // 10), np.ones(rows, bool)
    if way == "call":
        close(jax.jit(nk.metrics.recall)(scores, truth), 0.9, 1e-6)
    else:
        logs = measured((scores, truth), ["recall", "accuracy"], rows, loss=None)
        close((logs["recall"], logs["accuracy"]), (0.9, 0.9), 1e-6)


def test_many_small_weights_add_up():
    weights = np.full(1_000_000, 0.1, np.float32)
    matrix = jax.jit(nk.metrics.confusion_matrix)(weights, weights > 0, weights=weights)
    close(matrix, [[0, 0], [0, 100_000]], 1e-4)


def test_a_few_negatives_among_many_positives():
    scores, truth, weights = np.array([1.0, 1, -1]), np.array([1, 0, 0]), np.array([1e9, 1, 3])
    close(jax.jit(nk.metrics.specificity)(scores, truth, weights=weights), 0.75)


# Sorted, so that some batches hold only ones.
TRUTH = np.array([1, 1, 1, 1, 0, 0, 1, 0])
OUTPUTS = np.array([[0.3], [0.9], [-0.2], [0.6], [0.2], [0.7], [0.4], [-0.1]], np.float32)
LOSSES = {
    "mse": ("mse", 0.5),
    "huber": ("huber", 0.5),
    "optax": (optax.l2_loss, 0.5),
    "own": (lambda p, t: jnp.abs(p[:, 0] - t), 0.5),
    "own, of logits": (lambda p, t: jax.nn.softplus(p[:, 0]) - t * p[:, 0], 0),
    "hinge": ("hinge", 0),
}


@pytest.mark.parametrize("name", swept(LOSSES, ["mse", "own", "own, of logits"]))
def test_a_regression_on_zeros_and_ones_is_cut_at_a_half(name):
    loss, cut = LOSSES[name]
    logs = measured((OUTPUTS, TRUTH.astype(np.float32)), ["accuracy", "f1"], 4, loss)
    said = OUTPUTS[:, 0] > cut
    close(logs["accuracy"], reference.accuracy_score(TRUTH, said))
    close(logs["f1"], reference.f1_score(TRUTH, said))


def test_a_regression_is_cut_at_zero_for_signs_or_where_asked():
    expected = reference.accuracy_score(TRUTH, OUTPUTS[:, 0] > 0)
    close(measured((OUTPUTS, 2 * TRUTH - 1), ["accuracy"], 4, "mse")["accuracy"], expected)
    of_logits = partial(nk.metrics.accuracy, from_logits=True)
    close(measured((OUTPUTS, TRUTH), [of_logits], 4, "mse")["accuracy"], expected)


@pytest.mark.parametrize("metric", ["accuracy", "top_k_accuracy", "f1", "roc_auc"])
def test_several_labels_are_not_read_as_one_class(metric):
    with refused("multilabel=True"):
        measured((SCORES, labels(2, 53, 4).astype(float)), [metric], loss=None)


def test_built_in_metrics_pickle():
    metrics = [getattr(nk.metrics, name) for name in nk.metrics.__all__]
    assert pickle.loads(pickle.dumps(metrics)) == metrics


def test_a_score_at_the_threshold_says_no():
    data = np.float32([[0], [0], [0.5], [1]]), np.array([0, 0, 0, 1])
    for model in (PASS_ON >> nk.sigmoid(), PASS_ON):
        state = nk.build(model)[0](0, data[0])
        logs = nk.evaluate(model, state, data, loss="binary_cross_entropy", metrics=["accuracy"])
        assert logs["accuracy"] == 0.75

"""The areas under curves and the sketch that gathers them, against scikit-learn."""

from functools import partial, reduce

import jax
import numpy as np
import optax
import pytest
from scipy.special import softmax
from sklearn import metrics as reference

import nnkit as nk
from nnkit.metrics.sketch import CAPACITY
from nnkit.metrics.totals import merge_totals, zero_totals
from tests.metrics.test_classification import CLASS_FORMS, IDS, ONE_HOT, SCORES, WEIGHTS, YES
from tests.support import close, labels, normal, refused, swept

CURVES = {
    "roc_auc": reference.roc_auc_score,
    "average_precision": reference.average_precision_score,
}
AVERAGES = ["macro", "micro", "weighted", None]


def check_curves(scores, targets, truth, ranked, weights=WEIGHTS, average="auto", **options):
    for name, theirs in CURVES.items():
        ours = getattr(nk.metrics, name)(
            scores, targets, weights=weights, average=average, **options
        )
        chosen = "macro" if average == "auto" else average
        close(ours, theirs(truth, ranked, sample_weight=weights, average=chosen))


@pytest.mark.parametrize("average", swept(AVERAGES, ["weighted"]))
@pytest.mark.parametrize("form", swept(CLASS_FORMS, ["ids"]))
def test_each_class_against_the_rest(form, average):
    scores, targets = CLASS_FORMS[form]
    shares = softmax(SCORES, -1)
    check_curves(scores, targets, ONE_HOT, shares, average=average)
    check_curves(softmax(scores, -1), targets, ONE_HOT, shares, average=average, from_logits=False)


@pytest.mark.parametrize("average", swept(["auto", *AVERAGES], ["auto"]))
def test_labels_with_ties(average):
    scores = SCORES.round()
    check_curves(scores, YES, YES, scores, average=average, multilabel=True)


@pytest.mark.slow
def test_forms_of_one_yes_or_no():
    scores, truth = SCORES[:, 0], YES[:, 0]
    for targets in (truth, truth > 0, 2.0 * truth - 1, truth[:, None]):
        check_curves(scores, targets, truth, scores)
    check_curves(scores[:, None], truth, truth, scores, weights=None)
    check_curves(1e9 + scores.astype(float), truth, truth, scores)
    saturating = 100 * SCORES[:, :2]
    check_curves(saturating, truth, truth, saturating[:, 1] - saturating[:, 0])
    kept = IDS > 0
    for name, theirs in CURVES.items():
        ours = getattr(nk.metrics, name)
        close(
            ours(scores, np.where(kept, truth, -1), ignore_index=-1),
            theirs(truth[kept], scores[kept]),
        )
        rest = theirs(ONE_HOT[kept, 1:], softmax(SCORES, -1)[kept, 1:])
        close(ours(SCORES, IDS, ignore_index=0), rest)
        close(ours(SCORES[kept], IDS[kept]), rest)
        assert np.isnan(ours(np.where(kept, scores, np.nan), truth))
    assert np.isnan(nk.metrics.roc_auc(scores, 0 * truth))
    with refused("multilabel=True"):
        nk.metrics.roc_auc(SCORES, YES)


def streamed(metric, scores, targets, size):
    """The figure and the totals of a loop over batches."""

    def add(totals, batch):
        return merge_totals(totals, metric.batch_sums(*batch)), None

    batches = scores.reshape(-1, size), targets.reshape(-1, size)
    start = zero_totals(jax.eval_shape(metric.batch_sums, batches[0][0], batches[1][0]))
    totals, _ = jax.jit(partial(jax.lax.scan, add))(start, batches)
    return metric.finish(totals, {}), totals


STREAMS = {
    "a large offset": (0.5, lambda z: 1e4 + z),
    "tiny": (0.5, lambda z: 1e-20 * z),
    "saturated": (0.5, lambda z: 1 / (1 + np.exp(-8 * z))),
    "heavy tails": (0.2, lambda z: np.sign(z) * np.exp(10 * np.abs(z))),
    "two far clusters": (0.5, lambda z: np.where(z > 0, 1e3, -1e3) + z / 10),
    "ties": (0.3, np.round),
    "rare": (0.0003, lambda z: z),
    "common": (0.999, lambda z: z),
}


@pytest.mark.parametrize(
    "order", swept(["shuffled", "rising", "falling", "by class"], ["shuffled"])
)
@pytest.mark.parametrize("name", swept(STREAMS, ["a large offset"]))
def test_a_long_stream_in_bounded_memory(name, order, request):
    rate, shaped = STREAMS[name]
    rows = 600_000 if request.config.getoption("--everything") else 40_000
    targets = np.random.default_rng(0).random(rows) < rate
    scores = shaped(normal(rows, dtype=np.float64) + (3 if rate < 0.01 else 1) * targets).astype(
        np.float32
    )
    keys = {"shuffled": np.arange(rows), "rising": scores, "falling": -scores, "by class": targets}
    rank = np.argsort(keys[order], kind="stable")
    _, totals = streamed(nk.metrics.roc_auc, scores[rank], targets[rank], 200)
    assert sum(leaf.size for leaf in jax.tree.leaves(totals)) <= 2 * CAPACITY + 2
    # Average precision comes out up to 4e-4 high on these two, of the 1e-3 that is promised.
    tolerance = 5e-4 if name == "heavy tails" and order in ("rising", "falling") else 2e-4
    for curve, theirs in CURVES.items():
        close(getattr(nk.metrics, curve).finish(totals, {}), theirs(targets, scores), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(100, 50), (5000, 3000), (9000, 10), (10, 9000, 4096, 9000, 7)])
def test_batches_of_any_sizes_merge(sizes):
    targets = labels(2, sum(sizes))
    scores = normal(sum(sizes)) + targets
    batches = zip(*(np.split(a, np.cumsum(sizes)[:-1]) for a in (scores, targets)), strict=True)
    totals = reduce(
        merge_totals, [jax.jit(nk.metrics.roc_auc.batch_sums)(*batch) for batch in batches]
    )
    tolerance = 1e-6 if sum(sizes) <= CAPACITY else 2e-4
    close(
        nk.metrics.roc_auc.finish(totals, {}), reference.roc_auc_score(targets, scores), tolerance
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"accumulate": 3}, {"sharding": "data"}], ids=str)
def test_in_training_and_validation(options):
    """At a rate of 0, each epoch's figure is that of the first weights."""
    x, y = normal(61, 3), labels(2, 61)
    model = nk.input("x", (None, 3)) >> nk.dense(1)
    run = nk.fit(
        model,
        (x, y),
        loss="binary_cross_entropy",
        optimizer=optax.sgd(0),
        metrics=["roc_auc", "r2"],
        validation=(x[:40], y[:40]),
        batch_size=8,
        progress=False,
        **options,
    )
    scores = x @ run.state.params["dense_0"]["kernel"]
    for prefix, rows in [("", 61), ("val_", 40)]:
        close(run.history[f"{prefix}roc_auc"][0], reference.roc_auc_score(y[:rows], scores[:rows]))
        close(run.history[f"{prefix}r2"][0], reference.r2_score(y[:rows], scores[:rows]))

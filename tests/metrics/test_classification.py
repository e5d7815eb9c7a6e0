"""Every option of every metric of classes, in every form of target, against scikit-learn.

The calls are eager and have few shapes, so the whole grid compiles each operation once.
"""

from functools import partial

import jax
import numpy as np
import pytest
from sklearn import metrics as reference

import nnkit as nk
from tests.support import close, labels, normal, refused

ROWS = 24
SCORES, IDS, WEIGHTS = normal(ROWS, 4), labels(4, ROWS), np.abs(normal(ROWS))
YES = labels(2, ROWS, 4)
ONE_HOT = np.eye(4, dtype=np.float32)[IDS]
AVERAGED = {"precision": 0, "recall": 1, "f1": 2}  # places in scikit-learn's result

swept = partial(pytest.param, marks=pytest.mark.sweep)
weighted = pytest.mark.parametrize("weights", [WEIGHTS, swept(None)], ids=["weighted", "plain"])
logits_or_not = pytest.mark.parametrize("from_logits", [swept(True), False])


def squashed(scores, from_logits):
    return scores if from_logits else 1 / (1 + np.exp(-scores))


def kept_weights(weights, keep):
    rows = np.ones(ROWS) if weights is None else weights
    return (rows * keep.T).T


def check_averages(measure, truth, said, weights, averages, classes=None):
    for average in averages:
        chosen = None if average is None else classes
        expected = reference.precision_recall_fscore_support(
            truth, said, labels=chosen, average=average, sample_weight=weights, zero_division=0
        )
        for name, place in AVERAGED.items():
            close(measure(name, average=average), expected[place])
        options = {"labels": chosen, "average": average, "sample_weight": weights}
        close(measure("iou", average=average), reference.jaccard_score(truth, said, **options))


def check_pooled(measure, truth, said, weights):
    matrix = reference.confusion_matrix(truth, said, sample_weight=weights)
    close(measure("confusion_matrix"), matrix)
    close(measure("accuracy"), reference.accuracy_score(truth, said, sample_weight=weights))


def measuring(scores, targets, **shared):
    return lambda name, **options: getattr(nk.metrics, name)(scores, targets, **shared, **options)


CLASS_FORMS = {
    "ids": (SCORES, IDS),
    "bytes": (SCORES, IDS.astype(np.uint8)),
    "column": (SCORES, IDS[:, None]),
    "tokens": (SCORES[:, None], IDS[:, None]),
    "one-hot": (SCORES, ONE_HOT),
    "bools": (SCORES, ONE_HOT > 0),
    "smoothed": (SCORES, 0.8 * ONE_HOT + 0.05),
}


@weighted
@pytest.mark.parametrize("ignored", [swept(None), 0, swept(-100)])
@pytest.mark.parametrize(
    "form", [swept(form) if form == "tokens" else form for form in CLASS_FORMS]
)
def test_classes(form, ignored, weights):
    measure = measuring(*CLASS_FORMS[form], weights=weights, ignore_index=ignored)
    said, kept = SCORES.argmax(1), kept_weights(weights, ignored != IDS)
    classes = [index for index in range(4) if index != ignored]
    check_pooled(measure, IDS, said, kept)
    check_averages(measure, IDS, said, kept, ["macro", "micro", "weighted", None], classes)
    close(measure("f1"), measure("f1", average="macro"))
    top = reference.top_k_accuracy_score(IDS, SCORES, k=2, sample_weight=kept)
    close(measure("top_k_accuracy", k=2), top)
    tables = reference.multilabel_confusion_matrix(IDS, said, labels=classes, sample_weight=kept)
    true_negatives, negatives = tables[:, 0, 0], tables[:, 0].sum(1)
    close(measure("specificity"), (true_negatives / negatives).mean())
    close(measure("specificity", average="micro"), true_negatives.sum() / negatives.sum())
    if form != "smoothed":
        shares = np.exp(SCORES) / np.exp(SCORES).sum(1, keepdims=True)
        close(measure("perplexity"), np.exp(reference.log_loss(IDS, shares, sample_weight=kept)))


BINARY_FORMS = {
    "flat": lambda scores, truth: (scores, truth),
    "column of scores": lambda scores, truth: (scores[:, None], truth),
    "column of floats": lambda scores, truth: (scores, truth[:, None].astype(np.float32)),
    "signs": lambda scores, truth: (scores, np.where(truth == 0, -1, truth)),
}


@weighted
@logits_or_not
@pytest.mark.parametrize("ignored", [swept(None), -100, swept(255)])
@pytest.mark.parametrize("form", BINARY_FORMS)
def test_yes_or_no(form, ignored, from_logits, weights):
    truth, keep = YES[:, 0], (IDS != 0) | (ignored is None)
    data = BINARY_FORMS[form](
        squashed(SCORES[:, 0], from_logits), np.where(keep, truth, ignored or 0)
    )
    measure = measuring(*data, weights=weights, from_logits=from_logits, ignore_index=ignored)
    said, kept = SCORES[:, 0] > 0, kept_weights(weights, keep)
    check_pooled(measure, truth, said, kept)
    check_averages(measure, truth, said, kept, ["binary", "macro", "micro", "weighted", None])
    close(measure("specificity"), reference.recall_score(1 - truth, ~said, sample_weight=kept))


@weighted
@logits_or_not
@pytest.mark.parametrize("dtype", [np.int32, swept(np.float32), swept(bool)])
def test_several_labels(dtype, from_logits, weights):
    options = {"weights": weights, "from_logits": from_logits, "multilabel": True}
    measure = measuring(squashed(SCORES, from_logits), YES.astype(dtype), **options)
    said, kept = SCORES > 0, kept_weights(weights, np.ones((ROWS, 4)))
    check_pooled(measure, YES.ravel(), said.ravel(), kept.ravel())
    check_averages(measure, YES, said, weights, ["macro", "micro", "weighted", None])
    close(measure("f1"), measure("f1", average="micro"))
    expected = reference.recall_score(1 - YES, ~said, average=None, sample_weight=weights)
    close(measure("specificity", average=None), expected)


@weighted
def test_several_labels_of_which_some_are_unknown(weights):
    known = labels(3, ROWS, 4, seed=1) > 0
    options = {"weights": weights, "multilabel": True, "ignore_index": -1}
    measure = measuring(SCORES, np.where(known, YES, -1), **options)
    said, kept = SCORES > 0, kept_weights(weights, known)
    check_pooled(measure, YES.ravel(), said.ravel(), kept.ravel())
    each = [reference.f1_score(YES[:, i], said[:, i], sample_weight=kept[:, i]) for i in range(4)]
    close(measure("f1", average=None), each)
    close(measure("f1", average="macro"), np.mean(each))


def test_ignored_yes_or_no_labels():
    accuracy = partial(nk.metrics.accuracy, ignore_index=-1)
    logits, targets = np.array([3.0, -2, 4, 1]), np.array([1, 0, -1, -1])
    assert jax.jit(accuracy)(logits, targets) == 1
    assert jax.jit(partial(accuracy, multilabel=True))(logits[None], targets[None]) == 1


def test_the_ignored_class_is_in_no_average():
    targets, said = np.array([1, 1, 1, 1, 2, 2, 2, 2, 0, 0]), [1, 1, 1, 0, 2, 2, 2, 2, 1, 2]
    recall = jax.jit(partial(nk.metrics.recall, average="macro", ignore_index=0))
    close(recall(np.eye(3)[said], targets), 0.875)


def test_targets_that_do_not_name_one_class():
    with refused("multilabel=True"):
        nk.metrics.accuracy(SCORES, YES.astype(np.float32))
    assert np.isnan(jax.jit(nk.metrics.accuracy)(SCORES, YES.astype(np.float32)))
    assert jax.jit(nk.metrics.accuracy)(np.eye(3), np.diag([0.0, 0, 1])) == 1
    with refused("ambiguous"):
        nk.metrics.accuracy(SCORES, YES)
    with refused("needs two classes"):
        nk.metrics.f1(SCORES, IDS, average="binary")
    assert np.isnan(nk.metrics.accuracy(SCORES, np.where(ONE_HOT, np.nan, ONE_HOT)))

"""Every option of the losses over classes and of the binary ones, in every form of target.

The calls are eager and have few shapes, so the whole grid compiles each operation once.
"""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as T

from nnkit import losses
from tests.support import close, labels, normal

SCORES, IDS, YES = normal(8, 3), labels(3, 8), labels(2, 8, 3)
ONE_HOT, FACTORS = np.eye(3, dtype=np.float32)[IDS], np.float32([0.5, 2, 1])
ROW_OPTIONS = [{}, {"mask": np.arange(8) < 6, "weights": np.abs(normal(8))}]
CLASS_FORMS = {
    "ids": IDS,
    "bytes": IDS.astype(np.uint8),
    "column": IDS[:, None],
    "one-hot": ONE_HOT,
    "bools": ONE_HOT > 0,
}


def sampled(cases, sample):
    """All the cases, of which only one runs outside a sweep."""
    return [pytest.param(case, marks=[pytest.mark.sweep] * (case != sample)) for case in cases]


def check_reductions(loss, values, counts=1):
    """`values` are PyTorch's, unreduced, and `counts` what each adds to the divisor of a mean."""
    values = values.numpy()
    for rows in ROW_OPTIONS:
        factors = (rows.get("mask", 1) * rows.get("weights", 1) * np.ones(values.T.shape)).T
        total = (values * factors).sum()
        close(loss(reduction="none", **rows), values * factors)
        close(loss(reduction="sum", **rows), total)
        close(loss(**rows), total / (counts * factors).sum())


@pytest.mark.parametrize("form", sampled(CLASS_FORMS, "one-hot"))
@pytest.mark.parametrize("name", sampled(["cross_entropy", "focal"], "cross_entropy"))
def test_classes(name, form):
    loss = partial(losses.focal, gamma=0) if name == "focal" else losses.cross_entropy
    logits, ids = torch.tensor(SCORES), torch.tensor(IDS).long()
    grid = product([True, False], [None, FACTORS, {0: 0.5, 1: 2}], [0, 0.2], [None, 1, -100])
    for from_logits, class_weights, smoothing, ignored in grid:
        values = T.cross_entropy(
            logits,
            ids,
            None if class_weights is None else torch.tensor(FACTORS),
            ignore_index=ignored or -100,
            label_smoothing=smoothing,
            reduction="none",
        )
        # As in PyTorch, class weights enter the divisor only for ids.
        by_class = class_weights is not None and form not in ("one-hot", "bools")
        ours = partial(
            loss,
            SCORES if from_logits else logits.softmax(-1).numpy(),
            CLASS_FORMS[form],
            from_logits=from_logits,
            class_weights=class_weights,
            label_smoothing=smoothing,
            ignore_index=ignored,
        )
        check_reductions(ours, values, (ignored != IDS) * (FACTORS[IDS] if by_class else 1))


@pytest.mark.parametrize("form", sampled(CLASS_FORMS, "one-hot"))
def test_divergence_and_focus(form):
    log_shares, one_hot = torch.tensor(SCORES).log_softmax(-1), torch.tensor(ONE_HOT)
    surprise = T.kl_div(log_shares, one_hot, reduction="none").sum(-1)
    for from_logits, scores in [(True, SCORES), (False, log_shares.exp().numpy())]:
        data = (scores, CLASS_FORMS[form])
        check_reductions(partial(losses.kl_divergence, *data, from_logits=from_logits), surprise)
        focal = partial(losses.focal, *data, from_logits=from_logits, gamma=1.5)
        check_reductions(focal, (1 - (-surprise).exp()) ** 1.5 * surprise)


BINARY_FORMS = {
    "integers": (SCORES, YES),
    "bools": (SCORES, YES > 0),
    "shares": (SCORES, np.float32(0.1 + 0.6 * YES)),
    "column of scores": (SCORES[:, :1], YES[:, 0]),
    "column of targets": (SCORES[:, 0], YES[:, :1]),
}


@pytest.mark.parametrize("form", sampled(BINARY_FORMS, "shares"))
@pytest.mark.parametrize("from_logits", [True, False])
def test_yes_or_no(form, from_logits):
    scores, targets = BINARY_FORMS[form]
    logits, truth = torch.tensor(scores).squeeze(), torch.tensor(targets).squeeze().float()
    data = (scores if from_logits else 1 / (1 + np.exp(-scores)), targets)
    entropy = partial(T.binary_cross_entropy_with_logits, logits, reduction="none")
    for factor, smoothing in product([1.0, 3.0, FACTORS[: truth[0].numel()]], [0, 0.2]):
        smoothed = truth * (1 - smoothing) + smoothing / 2
        options = {"positive_weight": factor, "label_smoothing": smoothing}
        ours = partial(losses.binary_cross_entropy, *data, from_logits=from_logits, **options)
        check_reductions(ours, entropy(smoothed, pos_weight=torch.tensor(factor)))
    miss = truth * (-logits).sigmoid() + (1 - truth) * logits.sigmoid()
    for alpha, balance in [(None, 1), (0.25, 0.75 - truth / 2)]:
        ours = partial(losses.binary_focal, *data, from_logits=from_logits, alpha=alpha)
        check_reductions(ours, balance * miss**2 * entropy(truth))


@pytest.mark.parametrize("targets", [YES, YES > 0, 2.0 * YES - 1], ids=["0 1", "bools", "signs"])
def test_margins(targets):
    scores, signs = torch.tensor(SCORES), torch.tensor(2.0 * YES - 1).float()
    ranking = partial(T.margin_ranking_loss, scores, target=signs, reduction="none")
    check_reductions(partial(losses.hinge, SCORES, targets), ranking(0 * scores, margin=1))
    ours = partial(losses.margin_ranking, (SCORES, SCORES**2), targets, margin=0.3)
    check_reductions(ours, ranking(scores**2, margin=0.3))
    soft = T.soft_margin_loss(scores, signs, reduction="none")
    check_reductions(partial(losses.soft_margin, SCORES, targets), soft)

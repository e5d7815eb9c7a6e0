"""The Dice loss, with each option and form of target."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score

from nnkit import losses
from tests.losses.peers.test_classification import FACTORS, check_reductions, sampled
from tests.support import close, labels, normal

SCORES, PIXELS = normal(8, 4, 5, 3), labels(3, 8, 4, 5)
ONE_HOT = np.eye(3, dtype=np.float32)[PIXELS]
REGIONS = {
    "ids": (SCORES, PIXELS, False),
    "bytes in a channel": (SCORES, PIXELS[..., None].astype(np.uint8), False),
    "one-hot": (SCORES, ONE_HOT, False),
    "labels": (SCORES, ONE_HOT.astype(int), True),
    "one channel": (SCORES[..., :1], PIXELS == 0, False),
}


def soft_dice(shares, truth, smooth):
    overlap = (shares * truth).sum((1, 2))
    return 1 - (2 * overlap + smooth) / ((shares + truth).sum((1, 2)) + smooth)


@pytest.mark.parametrize("form", sampled(REGIONS, "ids"))
def test_dice(form):
    scores, targets, multilabel = REGIONS[form]
    count = scores.shape[-1]
    logits, truth = torch.tensor(scores), torch.tensor(ONE_HOT[..., :count])
    shares = logits.sigmoid() if multilabel or count == 1 else logits.softmax(-1)
    for from_logits, smooth, factors in product([True, False], [0, 1], [None, FACTORS[:count]]):
        options = {"from_logits": from_logits, "smooth": smooth, "class_weights": factors}
        given = scores if from_logits else shares.numpy()
        values = np.average(soft_dice(shares, truth, smooth), axis=1, weights=factors)
        loss = partial(losses.dice, given, targets, multilabel=multilabel, **options)
        check_reductions(loss, torch.tensor(values))


def test_dice_of_hard_predictions_is_one_less_f1_over_the_places_that_count():
    said = SCORES.argmax(-1)
    hard = partial(losses.dice, smooth=0, from_logits=False, reduction="none")
    keep = labels(4, 8, 4, 5, seed=1) > 0

    def expected(said, truth, keep, **options):
        rows = zip(truth, said, keep, strict=True)
        return [1 - f1_score(a[k], b[k], zero_division=1, **options) for a, b, k in rows]

    macro = expected(said, PIXELS, keep, average="macro", labels=[0, 1, 2])
    close(hard(np.eye(3)[said], PIXELS, mask=keep), macro)
    close(hard(np.eye(3)[said], np.where(keep, PIXELS, 255), ignore_index=255), macro)
    foreground = expected(said, PIXELS, PIXELS > 0, average="macro", labels=[1, 2])
    close(hard(np.eye(3)[said], PIXELS, ignore_index=0), foreground)
    binary = expected(said == 1, PIXELS == 1, keep)
    marked = np.where(keep, PIXELS == 1, 255)
    close(hard((said == 1)[..., None], marked, ignore_index=255), binary)
    flat = [a.reshape(8, -1) for a in (said == 1, PIXELS == 1, keep)]
    close(hard(flat[0], flat[1], mask=flat[2], multilabel=True), binary)

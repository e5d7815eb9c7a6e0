"""The losses over embeddings, regions and quantiles, with each option and form of target."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as T
from sklearn.metrics import f1_score, mean_pinball_loss

from nnkit import losses
from tests.layers.peers.agreement import agree, doubles
from tests.losses.peers.test_loss_options import FACTORS, check_reductions, sampled
from tests.support import close, labels, normal

IDS = np.array([0, 1, 0, 2, 1, 0, 3])
PRESENT = np.array([1, 1, 0, 1, 1, 1, 1], bool)
WEIGHTS = np.arange(1.0, 8)


def cosines(first, second):
    return T.normalize(first) @ T.normalize(second).T


def weighted(values, weights):
    return (values * torch.tensor(weights)).sum() / weights.sum()


def test_info_nce_of_pairs_with_a_learned_temperature():
    def theirs(queries, keys, temperature):
        logits = cosines(queries, keys) / temperature
        forward, backward = (T.cross_entropy(a, torch.arange(7)) for a in (logits, logits.T))
        return forward, (forward + backward) / 2

    def ours(queries, keys, temperature):
        loss = partial(losses.info_nce, temperature=temperature)
        return loss(queries, keys), loss((queries, keys), symmetric=True)

    agree(ours, theirs, *doubles((7, 3), (7, 3)), np.array(0.3))


def test_info_nce_with_ids_a_mask_and_weights():
    ids, weights = IDS[PRESENT], WEIGHTS[PRESENT]
    alike = torch.tensor(ids[:, None] == ids).double()

    def theirs(queries, keys):
        queries, keys = queries[PRESENT], keys[PRESENT]
        shares = alike / alike.sum(1, keepdim=True)
        of_pairs = T.cross_entropy(cosines(queries, keys) / 0.1, shares, reduction="none")
        others = ~torch.eye(6, dtype=bool)
        logits, friends = (a[others].reshape(6, 5) for a in (cosines(queries, queries), alike))
        kept = friends.any(1)
        within = T.cross_entropy(logits[kept] / 0.1, friends[kept], reduction="none")
        return weighted(of_pairs, weights), weighted(within, weights[kept])

    loss = partial(losses.info_nce, mask=PRESENT, weights=WEIGHTS)
    agree(lambda q, k: (loss((q, k), IDS), loss(q, IDS[:, None])), theirs, *doubles((7, 3), (7, 3)))


@pytest.mark.parametrize("p", sampled([1, 2, 3], 2))
def test_triplet(p):
    options = {"margin": 0.4, "p": p}
    margin_loss = partial(T.triplet_margin_loss, eps=0, **options)

    def theirs(anchors, positives, negatives):
        rows, ids = anchors[PRESENT], IDS[PRESENT]
        table = torch.cdist(rows, rows, p).detach().numpy()
        farthest = np.where(ids[:, None] == ids, table, -1).argmax(1)
        nearest = np.where(ids[:, None] != ids, table, np.inf).argmin(1)
        kept = ids < 2
        mined = margin_loss(rows[kept], rows[farthest[kept]], rows[nearest[kept]], reduction="none")
        given = margin_loss(anchors, positives, negatives, reduction="none")
        return given, weighted(mined, WEIGHTS[PRESENT][kept])

    def ours(*arrays):
        mined = losses.triplet(arrays[0], IDS, mask=PRESENT, weights=WEIGHTS, **options)
        return losses.triplet(arrays, reduction="none", **options), mined

    agree(ours, theirs, *doubles(*[(7, 3)] * 3))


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


def test_quantile():
    predictions, targets, levels = normal(8, 3), normal(8), (0.1, 0.5, 0.8)
    pinball = np.vectorize(lambda t, p, q: mean_pinball_loss([t], [p], alpha=q))
    expected = torch.tensor(pinball(targets[:, None], predictions, levels))
    for given in (targets, targets[:, None]):
        check_reductions(partial(losses.quantile, predictions, given, q=levels), expected)
    check_reductions(partial(losses.quantile, predictions[:, :1], targets, q=0.1), expected[:, 0])


def test_ctc_with_zero_infinity():
    targets = np.array([[1, 2, 0], [1, 1, 1], [2, 1, 2]])
    lengths = [torch.tensor(a) for a in (targets, [4, 4, 4], [2, 3, 3])]
    options = {"zero_infinity": True, "reduction": "none"}
    agree(
        lambda x: losses.ctc(x, targets, **options),
        lambda x: T.ctc_loss(x.log_softmax(-1).transpose(0, 1), *lengths, **options),
        *doubles((3, 4, 3)),
    )

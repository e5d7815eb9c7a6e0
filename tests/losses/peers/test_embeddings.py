"""The losses over embeddings, with each option and form of target."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as T

from nnkit import losses
from tests.layers.peers.agreement import agree, doubles
from tests.losses.peers.test_classification import sampled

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

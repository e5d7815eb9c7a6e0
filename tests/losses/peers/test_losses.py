"""Losses agree with PyTorch, in values and gradients, over drawn shapes and options."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as T
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import mean_pinball_loss

from nnkit import losses
from tests.layers.peers.agreement import agree, doubles, sizes
from tests.losses.peers.test_classification import check_reductions
from tests.support import labels, normal

reductions = st.sampled_from(["mean", "sum", "none"])
shapes = st.lists(sizes, min_size=1, max_size=2)


@pytest.mark.sweep
@settings(max_examples=30)
@given(
    shapes, st.integers(2, 5), reductions, st.sampled_from([0, 0.2]), st.booleans(), st.booleans()
)
def test_cross_entropy(shape, count, reduction, smoothing, weighted, soft):
    logits, noise, factors = doubles((*shape, count), (*shape, count), (count,))
    targets = np.exp(noise) / np.exp(noise).sum(-1, keepdims=True)
    options = {"reduction": reduction, "label_smoothing": smoothing}
    if not soft:
        targets, options["ignore_index"] = labels(count + 1, *shape).astype(int) - 1, -1
        targets.flat[0] = 0
    given, factors = torch.tensor(targets), np.abs(factors) if weighted else None
    agree(
        lambda x: losses.cross_entropy(x, targets, class_weights=factors, **options),
        lambda x: T.cross_entropy(
            x.movedim(-1, 1),
            given.movedim(-1, 1) if soft else given,
            torch.tensor(factors) if weighted else None,
            **options,
        ),
        logits,
    )


POSITIVE = np.array([0.5, 2.0, 1.0])
ELEMENTWISE = {
    "mse": (losses.mse, T.mse_loss, np.asarray),
    "mae": (losses.mae, T.l1_loss, np.asarray),
    "huber": (partial(losses.huber, delta=0.7), partial(T.huber_loss, delta=0.7), np.asarray),
    "poisson": (partial(losses.poisson, log_input=True), T.poisson_nll_loss, np.abs),
    "soft_margin": (losses.soft_margin, T.soft_margin_loss, np.sign),
    "binary": (
        partial(losses.binary_cross_entropy, positive_weight=POSITIVE),
        partial(T.binary_cross_entropy_with_logits, pos_weight=torch.tensor(POSITIVE)),
        lambda a: np.clip(a, 0, 1),
    ),
    "ranking": (
        lambda x, t, **rest: losses.margin_ranking((x, x * x), t, margin=0.3, **rest),
        lambda x, t, **rest: T.margin_ranking_loss(x, x * x, t, margin=0.3, **rest),
        np.sign,
    ),
}


@pytest.mark.parametrize("name", ELEMENTWISE)
@pytest.mark.sweep
@settings(max_examples=5)
@given(shape=shapes, reduction=reductions)
def test_elementwise_losses(name, shape, reduction):
    ours, theirs, fitting = ELEMENTWISE[name]
    x, noise = doubles(*[(*shape, 3)] * 2)
    agree(
        lambda x: ours(x, fitting(noise), reduction=reduction),
        lambda x: theirs(x, torch.tensor(fitting(noise)), reduction=reduction),
        x,
    )


@pytest.mark.sweep
@settings(max_examples=5)
@given(sizes, st.integers(2, 5))
def test_losses_over_vectors(rows, count):
    x, y = doubles(*[(rows, count)] * 2)
    agree(losses.cosine, lambda a, b: (1 - T.cosine_similarity(a, b)).mean(), x, y)
    shares = np.exp(y) / np.exp(y).sum(-1, keepdims=True)
    agree(
        losses.kl_divergence,
        lambda a, b: T.kl_div(a.log_softmax(-1), b, reduction="batchmean"),
        x,
        shares,
    )
    agree(
        partial(losses.binary_cross_entropy, from_logits=False),
        T.binary_cross_entropy,
        shares,
        shares[::-1].copy(),
    )


@pytest.mark.sweep
@settings(max_examples=5)
@given(st.lists(st.tuples(st.integers(6, 8), st.integers(0, 3)), min_size=1, max_size=3))
def test_ctc(rows):
    steps, lengths = np.array(rows).T
    targets = (1 + labels(3, len(rows), 3)) * (np.arange(3) < lengths[:, None])
    agree(
        lambda x: losses.ctc(x, targets, mask=np.arange(8) < steps[:, None], reduction="none"),
        lambda x: T.ctc_loss(
            x.log_softmax(-1).transpose(0, 1),
            *map(torch.tensor, (targets, steps, lengths)),
            reduction="none",
        ),
        *doubles((len(rows), 8, 4)),
    )


SAMPLES = {
    "ids": (test_cross_entropy, [2, 3], 4, "mean", 0, False, False),
    "weighted ids": (test_cross_entropy, [3], 4, "mean", 0.2, True, False),
    "distributions": (test_cross_entropy, [3], 4, "none", 0.2, True, True),
    **{name: (test_elementwise_losses, name, [2], "mean") for name in ELEMENTWISE},
    "vectors": (test_losses_over_vectors, 2, 3),
    "ctc": (test_ctc, [(6, 3), (8, 0), (7, 2)]),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_of_each_sweep(name):
    sweep, *draws = SAMPLES[name]
    sweep.hypothesis.inner_test(*draws)


def test_quantile():
    predictions, targets, levels = normal(8, 3), normal(8), (0.1, 0.5, 0.8)
    pinball = np.vectorize(lambda t, p, q: mean_pinball_loss([t], [p], alpha=q))
    expected = torch.tensor(pinball(targets[:, None], predictions, levels))
    for shaped in (targets, targets[:, None]):
        check_reductions(partial(losses.quantile, predictions, shaped, q=levels), expected)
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

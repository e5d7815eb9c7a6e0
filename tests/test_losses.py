"""Losses at their edges. tests/peers holds them to PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nnkit import losses
from tests.support import check_gradient, close, labels, normal, refused, same

SCORES = normal(4, 3)
TARGETS = {
    **dict.fromkeys(["cross_entropy", "focal"], labels(3, 4)),
    "kl_divergence": np.full((4, 3), 1 / 3),
    **dict.fromkeys(
        ["binary_cross_entropy", "binary_focal", "hinge", "soft_margin"], labels(2, 4, 3)
    ),
    **dict.fromkeys(["mse", "mae", "huber", "log_cosh", "cosine", "poisson"], normal(4, 3, seed=1)),
}


def test_an_impossible_class_that_is_not_the_target(call):
    loss = jax.value_and_grad(lambda x: losses.cross_entropy(x, jnp.array([0.0, 1.0])))
    same(call(loss, jnp.array([-np.inf, 0])), (0, np.zeros(2)))


def test_binary_cross_entropy_at_logit_zero(call):
    close(call(jax.grad(lambda x: losses.binary_cross_entropy(x, 0.0)), 0.0), 0.5)


@pytest.mark.parametrize("bad", [3, -1])
def test_a_label_out_of_range(bad):
    targets = np.array([0, 1, 2, bad])
    for loss in (losses.cross_entropy, losses.focal, losses.kl_divergence):
        with refused(rf"Label {bad} at index \(3,\)", IndexError):
            loss(SCORES, targets)
        value, gradient = jax.jit(jax.value_and_grad(loss))(SCORES, targets)
        assert np.isnan(value) and np.isnan(gradient[3]).all()


def test_every_label_ignored(call):
    loss = jax.value_and_grad(lambda x, y: losses.cross_entropy(x, y, ignore_index=-100))
    same(call(loss, SCORES, np.full(4, -100)), (0, np.zeros((4, 3))))


def test_a_last_axis_of_one_is_squeezed_and_nothing_else_broadcasts(call):
    column = np.array([[1.0], [2], [3]])
    close(call(losses.mse, column, np.array([1.0, 2, 6])), 3)
    close(call(losses.mse, column[:, 0], column + 1), 1)
    ids = labels(3, 4)
    same(call(losses.cross_entropy, SCORES, ids[:, None]), call(losses.cross_entropy, SCORES, ids))
    for targets in (normal(3), normal(4), normal(4, 1), normal(1, 3)):
        with refused("do not match"):
            call(losses.mse, SCORES, targets)
    with refused("One-hot targets must have a float dtype"):
        losses.cross_entropy(SCORES, np.eye(4, 3, dtype=int))
    with refused("Class ids must have an integer dtype"):
        losses.cross_entropy(SCORES, ids.astype(float))
    with refused("binary_cross_entropy"):
        losses.cross_entropy(column, np.zeros(3, int))
    with refused("not text", TypeError):
        losses.cross_entropy(SCORES, np.array(list("abca")))


@pytest.mark.parametrize("name", TARGETS)
def test_masks_drop_rows_and_weights_repeat_them(name, x64):
    loss, targets, scores = getattr(losses, name), TARGETS[name], np.abs(SCORES.astype(float))
    spoiled = np.where(np.arange(4)[:, None] == 3, np.nan, scores)
    value, gradient = jax.value_and_grad(loss)(spoiled, targets, mask=np.arange(4) < 3)
    close(value, loss(scores[:3], targets[:3]))
    same(gradient[3], np.zeros(3))
    rows = [0, 0, 2, 3]
    close(loss(scores, targets, weights=np.array([2, 0, 1, 1])), loss(scores[rows], targets[rows]))
    close(loss(scores, targets, reduction="sum"), loss(scores, targets, reduction="none").sum())
    assert loss(jnp.asarray(scores, jnp.bfloat16), targets).dtype == np.float32
    check_gradient(lambda scores: loss(scores, targets), scores)


def test_losses_that_pytorch_lacks():
    close(losses.log_cosh(SCORES, 0 * SCORES), np.log(np.cosh(SCORES)).mean())
    close(losses.hinge(np.array([0.5, 0.5, 3]), np.array([1, 0, 1])), 2 / 3)
    close(losses.focal(np.log([[0.25, 0.75]]), np.array([0])), -(0.75**2) * np.log(0.25))
    close(
        losses.binary_focal(np.log([3.0]), np.array([0]), alpha=0.2), -0.8 * 0.75**2 * np.log(0.25)
    )


def test_ctc_sums_over_alignments():
    even = np.zeros((1, 2, 2))
    close(losses.ctc(even, np.array([[1]])), -np.log(3 / 4))
    assert losses.ctc(even, np.array([[1, 1]])) == np.inf

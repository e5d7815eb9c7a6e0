"""Losses at their edges. The tests in peers/ compare them with PyTorch."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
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
    with refused("not text", TypeError):
        losses.dice(column, np.array(list("abc")), ignore_index=0)


@pytest.mark.parametrize("name", TARGETS)
def test_masks_drop_rows_and_weights_repeat_them(name, x64):
    loss, targets, scores = getattr(losses, name), TARGETS[name], np.abs(SCORES.astype(float))
    with_nan = np.where(np.arange(4)[:, None] == 3, np.nan, scores)
    rows = [0, 0, 2, 3]

    @jax.jit
    def equal_pairs(scores, with_nan):
        value, gradient = jax.value_and_grad(loss)(with_nan, targets, mask=np.arange(4) < 3)
        weighted = loss(scores, targets, weights=np.array([2, 0, 1, 1]))
        return gradient[3], [
            (value, loss(scores[:3], targets[:3])),
            (weighted, loss(scores[np.array(rows)], targets[rows])),
            (loss(scores, targets, reduction="sum"), loss(scores, targets, reduction="none").sum()),
        ]

    masked_gradient, pairs = equal_pairs(scores, with_nan)
    same(masked_gradient, np.zeros(3))
    for actual, expected in pairs:
        close(actual, expected)
    assert jax.eval_shape(loss, scores.astype(jnp.bfloat16), targets).dtype == np.float32
    check_gradient(lambda scores: loss(scores, targets), scores)


def test_losses_that_pytorch_lacks():
    close(jax.jit(losses.log_cosh)(SCORES, 0 * SCORES), np.log(np.cosh(SCORES)).mean())
    close(jax.jit(losses.hinge)(np.array([0.5, 0.5, 3]), np.array([1, 0, 1])), 2 / 3)
    close(jax.jit(losses.focal)(np.log([[0.25, 0.75]]), np.array([0])), -(0.75**2) * np.log(0.25))
    balanced = jax.jit(partial(losses.binary_focal, alpha=0.2))
    close(balanced(np.log([3.0]), np.array([0])), -0.8 * 0.75**2 * np.log(0.25))


def test_ctc_sums_over_alignments():
    ctc = jax.jit(partial(losses.ctc, reduction="none"))
    close(ctc(np.zeros((2, 2, 2)), np.array([[1, 0], [1, 1]])), [-np.log(3 / 4), np.inf])


def evaluated(data, loss):
    return nk.evaluate(nk.input("x"), nk.ModelState(), data, loss=loss)["loss"]


def test_an_impossible_ctc_target_is_named():
    even, targets = np.zeros((2, 3, 3), np.float32), np.array([[1, 0, 1], [1, 2, 2]])
    with refused(r"target \[1, 2, 2\] in row 1 needs 4 steps, and the output has 3"):
        evaluated((even, targets), "ctc")
    with refused(r"target \[1, 1\] in row 0 needs 3 steps, and the output has 2"):
        evaluated((even, targets, np.array([[1, 1, 0], [0, 0, 0]])), "ctc")
    with refused(r"target \[0, 0, 0\] in row 0"):
        evaluated((even, 0 * targets), partial(losses.ctc, blank=2))
    close(evaluated((even, targets, np.array([1, 0])), "ctc"), np.log(27))


@pytest.mark.parametrize("loss", [losses.cross_entropy, losses.focal, losses.kl_divergence])
def test_float_targets_that_are_no_distributions(loss):
    def read(targets, **options):
        jax.eval_shape(lambda: loss(SCORES, targets, **options))

    compiled = jax.jit(loss)
    one_hot = np.eye(4, 3, dtype=np.float32)  # its last row is all zeros
    for targets, fault in [(2 * one_hot - 1, "holds -1"), (1 - one_hot, "sums to 2")]:
        with refused(fault):
            read(targets)
        with refused(fault):
            evaluated([(SCORES, one_hot), (SCORES, targets)], loss)
        assert np.isnan(compiled(SCORES, targets))
    with refused("no distributions: all are 0"):
        evaluated((SCORES, 0 * one_hot), loss)
    read(one_hot)
    read(np.where(one_hot.any(1)[:, None], one_hot, -1), mask=np.arange(4) < 3)


def test_class_weights_as_a_dict():
    ids = np.array([0, 1, 2, 1])
    nll = np.log(np.exp(SCORES).sum(1)) - SCORES[np.arange(4), ids]
    expected = np.average(nll, weights=[0.5, 3, 1, 3])
    loss = partial(losses.cross_entropy, class_weights={np.int64(1): 3, 0: 0.5})
    close(jax.jit(loss)(SCORES, ids), expected)
    close(evaluated((SCORES, ids), loss), expected)
    for key in (3, -1, "cat"):
        with refused(f"names the class {key!r}", IndexError):
            jax.jit(partial(losses.focal, class_weights={key: 1.0}))(SCORES, ids)


def test_a_data_set_in_which_nothing_counts():
    ids, ignoring = labels(3, 4), partial(losses.cross_entropy, ignore_index=-100)
    unweighted, ignored = (SCORES, ids, np.zeros(4)), (SCORES, np.full(4, -100), np.ones(4))
    for data in [unweighted, ignored, [unweighted, ignored]]:
        with refused("No example counts toward 'loss'"):
            evaluated(data, ignoring)
    for metric in ["accuracy", "roc_auc", lambda p, _: p, nk.metrics.on_host(lambda t, p: 0)]:
        with refused("No example counts"):
            nk.evaluate(nk.input("x"), nk.ModelState(), unweighted, metrics=[metric])
    with refused("No example counts"):  # no row has a partner
        evaluated((SCORES, np.arange(4)), "triplet")
    batches = [(SCORES, ids, np.zeros(4)), (SCORES, ids, np.ones(4))]
    nll = np.log(np.exp(SCORES).sum(1)) - SCORES[np.arange(4), ids]
    close(evaluated(batches, ignoring), nll.mean())


@pytest.mark.parametrize("loss", [losses.info_nce, losses.triplet])
def test_data_that_is_all_one_group(loss):
    one_group = SCORES, np.zeros(4, int)
    with refused("one group"):
        loss(*one_group)
    for data in [one_group, [one_group, one_group], (SCORES, np.arange(4) // 3, np.arange(4) < 3)]:
        with refused("one group"):
            evaluated(data, loss)


def test_one_batch_of_one_group_stops_nothing():
    # Each row of an identity matrix is equally far from the three others.
    rows, ids = np.tile(np.eye(4), (2, 1)), np.array([0, 0, 0, 0, 1, 1, 2, 2])
    close(evaluated([(rows[:4], ids[:4]), (rows[4:], ids[4:])], "info_nce"), np.log(3))
    logs = nk.evaluate(nk.input("x"), nk.ModelState(), (rows, ids), loss="info_nce", batch_size=4)
    close(logs["loss"], np.log(3))

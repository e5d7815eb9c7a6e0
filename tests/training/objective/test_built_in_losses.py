"""Losses that compare rows or regions, and metrics that merge, give in a run what they give alone."""

from functools import partial

import numpy as np
import optax
import pytest
from sklearn.metrics import roc_auc_score

import nnkit as nk
from tests.support import close, labels, normal
from tests.training.objective.test_independence import freedoms
from tests.training.runs import Crash, assert_same_run, at_step, crash

X = nk.input("x")
ROWS, GROUPS = normal(7, 4), labels(2, 7).astype(np.int64)


def evaluated(model, data, loss, **options):
    return nk.evaluate(model, nk.ModelState(), data, loss=loss, **options)["loss"]


@pytest.mark.parametrize("loss", ["info_nce", "triplet"])
def test_a_loss_that_compares_rows_is_never_sliced(loss):
    assert freedoms(loss, GROUPS) == (False, True)


@pytest.mark.slow
def test_padding_is_nobodys_negative():
    parts = [nk.losses.info_nce((x[:, :2], x[:, 2:])) for x in (ROWS[:4], ROWS[4:])]
    loss = evaluated((X[:, :2], X[:, 2:]), (ROWS, None), "info_nce", batch_size=4)
    close(loss, np.average(parts, weights=[4, 3]))
    close(evaluated(X, (ROWS, GROUPS), "triplet"), nk.losses.triplet(ROWS, GROUPS))


@pytest.mark.slow
def test_dice_gets_the_logits_behind_the_output():
    logits, ids = normal(3, 5, 4), labels(4, 3, 5).astype(np.int64)
    close(evaluated(X >> nk.softmax(), (logits, ids), "dice"), nk.losses.dice(logits, ids))
    one = logits[..., :1], ids > 1
    close(evaluated(X >> nk.sigmoid(), one, "dice"), nk.losses.dice(*one))


@pytest.mark.sweep
def test_an_impossible_target_may_count_as_zero():
    loss = partial(nk.losses.ctc, zero_infinity=True)
    assert evaluated(X, (normal(1, 2, 3), np.array([[1, 2, 1]])), loss) == 0


@pytest.mark.slow
def test_a_summary_is_gathered_over_an_iterable_and_across_a_resume(tmp_path):
    x, y = normal(24, 3), labels(2, 24)

    def run(last, **options):
        return nk.fit(
            nk.input("x", (None, 3)) >> nk.dense(1),
            list(zip(np.split(x, 6), np.split(y, 6), strict=True)),
            loss="binary_cross_entropy",
            optimizer=optax.sgd(0),
            metrics=["roc_auc"],
            accumulate=2,
            callbacks=[nk.callbacks.early_stopping("roc_auc"), last],
            progress=False,
            **options,
        )

    folder = {"checkpoint_dir": tmp_path, "resume": True}
    with pytest.raises(Crash):
        run(at_step(2, crash), **folder)
    resumed = run(nk.callbacks.Callback(), **folder)
    assert_same_run(resumed, run(nk.callbacks.Callback()))
    scores = x @ resumed.state.params["dense_0"]["kernel"]
    close(resumed.history["roc_auc"][0], roc_auc_score(y, scores))

"""The estimators pass scikit-learn's own checks, and work with its tools."""

import functools
import os
import signal

import jax
import joblib
import numpy as np
import optax
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import check_estimator, parametrize_with_checks

import nnkit as nk
from nnkit.sklearn import Classifier, Regressor
from tests.support import close, labels, normal, python, refused, same

X = normal(64, 3)
WORDS = np.where(X[:, 0] > 0, "yes", "no")
QUICK = {"epochs": 20, "learning_rate": 0.02, "random_state": 0}

BY_BATCHES = "repeating a row changes the batches, and so the steps"
CANNOT_PASS = {
    "check_sample_weight_equivalence_on_dense_data": BY_BATCHES,
    "check_sample_weight_equivalence_on_sparse_data": BY_BATCHES,
}


ROUNDING = {
    "check_methods_subset_invariance": "it allows 1e-7, which is less than float32's rounding"
}


def expected_failures(estimator):
    return CANNOT_PASS | ROUNDING if isinstance(estimator, Regressor) else CANNOT_PASS


def test_a_regressor_predicts_a_row_alone_as_in_a_batch():
    regressor = Regressor(**QUICK).fit(X, X[:, 0])
    close(np.concatenate([regressor.predict(row[None]) for row in X[:5]]), regressor.predict(X)[:5])


@pytest.mark.sweep
@parametrize_with_checks([Classifier(), Regressor()], expected_failed_checks=expected_failures)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_scikit_learns_checks_of_the_interface():
    check_estimator(Classifier(nk.identity(), epochs=1), legacy=False)


def test_a_data_frame_with_string_labels(tmp_path):
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    classifier = Classifier(**QUICK).fit(frame, pd.Series(WORDS, dtype="category"))
    assert classifier.classes_.tolist() == ["no", "yes"]
    assert classifier.score(frame, WORDS) > 0.95
    joblib.dump(classifier, tmp_path / "classifier.joblib")
    loaded = joblib.load(tmp_path / "classifier.joblib", mmap_mode="r")
    same(loaded.predict_proba(frame), classifier.predict_proba(frame))
    close(nk.build(loaded.model_)[1](loaded.state_, X), classifier.predict_proba(frame))
    with pytest.raises(ValueError, match="same order"):
        classifier.predict(frame[["b", "a", "c"]])


def test_a_linear_body_finds_the_weighted_least_squares_in_the_targets_units():
    weights = np.float64(labels(4, 64))
    targets = X @ [[300, 0], [-200, 0.001], [0, 0.002]] + [5e4, 0] + normal(64, 2) * [100, 0.001]
    design = np.c_[X, np.ones(64)]
    roots = np.sqrt(weights)[:, None]
    expected = design @ np.linalg.lstsq(design * roots, targets * roots)[0]
    regressor = Regressor(nk.identity(), optimizer="sgd", learning_rate=0.5, batch_size=64)
    predicted = regressor.fit(X.tolist(), targets, weights).predict(X)
    close(predicted / targets.std(0), expected / targets.std(0), 1e-4)


def test_in_one_batch_a_weight_is_a_repeat():
    counts = labels(3, 64)
    classifier = Classifier(**QUICK, batch_size=256, optimizer="sgd")
    repeated = clone(classifier).fit(X.repeat(counts, 0), WORDS.repeat(counts))
    close(classifier.fit(X, WORDS, counts).predict_proba(X), repeated.predict_proba(X))


def test_it_stops_early_on_noise():
    regressor = Regressor(**QUICK, validation_fraction=0.5, patience=2).fit(X, normal(64, seed=1))
    losses = regressor.history_["val_loss"]
    assert len(losses) == np.argmin(losses) + 3 < 20


@pytest.mark.sweep
def test_a_body_may_take_sequences_of_ids():
    ids = labels(5, 64, 4)
    classifier = Classifier(nk.embedding(5, 4), **QUICK).fit(ids, ids[:, 2] == 3)
    assert classifier.predict(ids).tolist() == (ids[:, 2] == 3).tolist()


@pytest.mark.sweep
def test_a_search_over_a_pipeline_in_two_processes():
    frame = pd.DataFrame({"size": 1e3 * X[:, 0], "kind": np.array(list("abcd"))[labels(4, 64)]})
    columns = (StandardScaler(), ["size"]), (OneHotEncoder(), ["kind"])
    optimizer = functools.partial(optax.adamw, weight_decay=0.1)
    pipeline = make_pipeline(
        make_column_transformer(*columns, sparse_threshold=1),
        Classifier(**QUICK, optimizer=optimizer),
    )
    bodies = [nk.fn(lambda x: 0 * x), nk.dense(8) >> nk.relu()]
    search = GridSearchCV(
        pipeline, {"classifier__body": bodies}, cv=2, n_jobs=2, error_score="raise"
    )
    assert search.fit(frame, WORDS).best_index_ == 1 and search.best_score_ > 0.8


@pytest.mark.sweep
def test_ctrl_c_leaves_it_unfitted():
    def interrupt(rate):
        def update(gradients, state, params):
            jax.debug.callback(
                lambda: sent or (sent.append(1), os.kill(os.getpid(), signal.SIGINT))
            )
            return gradients, state

        return optax.GradientTransformation(lambda params: (), update)

    sent = []
    classifier = Classifier(**QUICK).fit(X, WORDS)
    with pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match="interrupted"):
        classifier.set_params(optimizer=interrupt).fit(X, WORDS)
    with pytest.raises(NotFittedError):
        classifier.predict(X)


@pytest.mark.parametrize(
    ("options", "message", "kind"),
    [
        ({"optimizer": "adamm"}, "Did you mean 'adam", ValueError),
        ({"optimizer": optax.adam(0.1)}, "does not pickle", TypeError),
        ({"learning_rate": 0}, "learning_rate", ValueError),
        ({"validation_fraction": 1}, "validation_fraction", ValueError),
        ({"body": nk.models.mlp(3, [4], 2)}, "nk.as_fragment", TypeError),
        ({"body": (64, 64)}, "Expected a layer", TypeError),
    ],
)
def test_bad_options(options, message, kind):
    with refused(message, kind):
        Classifier(**options).fit(X, WORDS)


def test_nnkit_imports_neither_scikit_learn_nor_pytorch():
    code = """if True:
        import sys, nnkit
        assert not {"sklearn", "torch"} & set(sys.modules)
        sys.modules["sklearn"] = None
        try:
            import nnkit.sklearn
        except ImportError as error:
            print(error)
    """
    assert "'sklearn' extra" in python("-c", code)


def test_an_edit_of_the_state_takes_effect():
    classifier = Classifier(**QUICK).fit(X, WORDS)
    classifier.predict(X)
    head = classifier.state_.params["head"]
    head["kernel"][:] = 0
    head["bias"] = np.zeros_like(head["bias"])
    uniform = np.full((len(X), len(classifier.classes_)), 1 / len(classifier.classes_))
    np.testing.assert_allclose(classifier.predict_proba(X), uniform, 1e-6)

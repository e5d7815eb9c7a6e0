"""Networks as scikit-learn estimators. This module needs the `sklearn` extra.

>>> from sklearn.datasets import load_iris
>>> from nnkit.sklearn import Classifier
>>> x, y = load_iris(return_X_y=True)
>>> Classifier(nk.dense(16) >> nk.tanh(), learning_rate=0.01, random_state=0).fit(x, y).score(x, y) > 0.9
True
"""

import functools
import hashlib
import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import numpy as np
import optax

import nnkit as nk
from nnkit import checks
from nnkit.errors import BadTypeError, BadValueError, import_extra, suggestion
from nnkit.graph.nodes import FragmentLike, check_fragment

import_extra("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import Tags, check_array, check_random_state, multiclass, validation  # noqa: E402

__all__ = ["Classifier", "Regressor"]

Data = Any  # whatever scikit-learn takes for an array
Optimizer = str | Callable[[Any], optax.GradientTransformation]

_HEAD = "head"
_SMALL_MLP = nk.dense(128, activation="relu") >> nk.dense(128, activation="relu")


@dataclass(frozen=True)
class _ByValue:
    """A state that compares by what it holds now, since users may change `state_` in place."""

    state: nk.ModelState = field(compare=False)
    digest: Hashable

    @staticmethod
    def of(state: nk.ModelState) -> "_ByValue":
        leaves, structure = jax.tree.flatten(state)
        arrays = map(np.ascontiguousarray, leaves)
        digests = [
            (a.shape, a.dtype, hashlib.sha256(a.view(np.uint8).data).digest()) for a in arrays
        ]
        return _ByValue(state, (structure, *digests))


@functools.lru_cache(maxsize=4)
def _served(model: nk.Node, weights: _ByValue) -> Callable[[np.ndarray], jax.Array]:
    """Compiling for inference takes longer than a prediction, and its result does not pickle."""
    return nk.compile(model, weights.state)


def _is_optimizer(maker: object) -> bool:
    takes = inspect.signature(maker).parameters if inspect.isfunction(maker) else ()
    return next(iter(takes), None) == "learning_rate" and "scale_by" not in repr(maker)


def _optimizer(optimizer: Optimizer, rate: object) -> optax.GradientTransformation:
    if isinstance(optimizer, str):
        names = [name for name, maker in vars(optax).items() if _is_optimizer(maker)]
        if optimizer not in names:
            raise BadValueError(
                f"optax has no optimizer {optimizer!r}. {suggestion(optimizer, names)}"
            )
        optimizer = getattr(optax, optimizer)
    if not callable(optimizer):
        raise BadTypeError(
            'optimizer must be a name such as "adamw", or a function of the learning rate such as '
            f"functools.partial(optax.adamw, weight_decay=0.1); got {type(optimizer).__name__}. "
            "An optimizer that is made already does not pickle."
        )
    return optimizer(rate if callable(rate) else checks.positive("learning_rate", rate))


def _weights(sample_weight: Data, rows: int) -> np.ndarray:
    """One for each row, with a mean of 1 so that float32 holds them."""
    weights = 1.0 if sample_weight is None else sample_weight
    weights = np.full(rows, weights) if np.isscalar(weights) else weights
    weights = check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (rows,):
        raise BadValueError(f"Expected sample_weight of shape {(rows,)}, got {weights.shape}.")
    if (weights < 0).any():
        raise BadValueError("Negative values in data passed to sample_weight.")
    if not weights.any():
        raise BadValueError("sample_weight must not be all zero.")
    return weights / weights.mean()


def _dense(x: Data) -> np.ndarray:
    return x.astype(np.float32).toarray() if hasattr(x, "toarray") else x


class _Network(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        body: FragmentLike | None = None,
        *,
        optimizer: Optimizer = "adamw",
        learning_rate: float | optax.Schedule = 1e-3,
        epochs: int = 100,
        batch_size: int = 32,
        validation_fraction: float | None = None,
        patience: int = 10,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        self.body = body
        self.optimizer = optimizer
        self.learning_rate = learning_rate
        self.epochs = epochs
        self.batch_size = batch_size
        self.validation_fraction = validation_fraction
        self.patience = patience
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.three_d_array = self.body is not None
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "state_")

    def _validated(self, *data: Data, reset: bool = True, **options: bool) -> Data:
        if reset:  # a fit that fails must not leave old weights beside new columns
            self.__dict__.pop("state_", None)
        has_body = self.body is not None
        return validation.validate_data(
            self, *data, accept_sparse="csr", allow_nd=has_body, reset=reset, **options
        )

    def _with_head(self, x: Data, units: int) -> nk.Node:
        body = _SMALL_MLP if self.body is None else self.body
        check_fragment(body)
        features = nk.input("x", (None, *x.shape[1:])) >> body
        return features >> nk.flatten() >> nk.dense(units, name=_HEAD)

    def _train(
        self, model: nk.Node, x: Data, y: np.ndarray, weights: np.ndarray, loss: str
    ) -> nk.ModelState:
        data = (_dense(x), y, weights.astype(np.float32))
        if not weights.all():  # or they would still count in batch sizes and statistics
            data = jax.tree.map(lambda array: array[weights > 0], data)
        callbacks = []
        if self.validation_fraction is not None:
            checks.number("validation_fraction", self.validation_fraction, 0, 1, "()")
            callbacks.append(nk.callbacks.early_stopping(patience=self.patience))
        run = nk.fit(
            model,
            data,
            loss=loss,
            optimizer=_optimizer(self.optimizer, self.learning_rate),
            epochs=self.epochs,
            batch_size=self.batch_size,
            validation=self.validation_fraction,
            callbacks=callbacks,
            seed=check_random_state(self.random_state).randint(2**31 - 1),
            progress=bool(self.verbose),
        )
        if run.interrupted:  # a search must stop too, and not score a network half trained
            raise KeyboardInterrupt
        self.model_ = model
        self.history_ = dict(run.history)
        return jax.tree.map(np.array, run.state)

    def _outputs(self, x: Data) -> np.ndarray:
        validation.check_is_fitted(self)
        x = _dense(self._validated(x, reset=False))
        return np.array(_served(self.model_, _ByValue.of(self.state_))(x))


class Classifier(ClassifierMixin, _Network):  # type: ignore[misc]
    """A network that is trained with cross-entropy on labels of any type.

    Args:
        body: a fragment, by default two layers of 128 ReLUs. The input and the head are added.
        optimizer: the name of one of optax's, or a function from the learning rate to one.
        learning_rate: a number, or an optax schedule.
        validation_fraction: if given, this share of the rows is held out. Training stops once
            their loss has not fallen for `patience` epochs, and the best weights are kept.
        verbose: whether to show progress.

    After `fit`, `model_` and `state_` are an ordinary model and state, which give the
    probabilities of `classes_`. `history_` has the logs of each epoch.
    """

    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Train from fresh weights. A row of weight 0 is left out."""
        x, labels = self._validated(X, y)
        multiclass.check_classification_targets(labels)
        classes, ids = np.unique(labels, return_inverse=True)
        weights = _weights(sample_weight, len(ids))
        if len(np.unique(ids[weights > 0])) < 2:
            raise BadValueError(
                "y has only one class to learn from; a classifier needs two or more."
            )
        model = self._with_head(x, len(classes)) >> nk.softmax()
        self.state_ = self._train(model, x, ids, weights, "cross_entropy")
        self.classes_ = classes
        return self

    def predict_proba(self, X: Data) -> np.ndarray:
        """A row of probabilities for each example, in the order of `classes_`."""
        return self._outputs(X)

    def predict(self, X: Data) -> np.ndarray:
        """The likeliest label of each example."""
        likeliest = self._outputs(X).argmax(axis=1)
        return self.classes_[likeliest]


class Regressor(RegressorMixin, _Network):  # type: ignore[misc]
    """A network that is trained with the squared error, on one target or several.

    Its options are those of `Classifier`. Each target is standardized for training, so `history_`
    is in units of its variance. `model_` and `state_` give the targets in their own units.
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Train from fresh weights. A row of weight 0 is left out."""
        x, y = self._validated(X, y, multi_output=True, y_numeric=True)
        targets = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        targets = targets.reshape(len(targets), -1)
        weights = _weights(sample_weight, len(targets))
        mean = np.average(targets, axis=0, weights=weights)
        deviation = np.sqrt(np.average((targets - mean) ** 2, axis=0, weights=weights))
        standardized = (targets - mean) / np.where(deviation > 0, deviation, 1)
        model = self._with_head(x, targets.shape[1])
        model = model[:, 0] if y.ndim == 1 else model
        state = self._train(model, x, standardized.reshape(y.shape), weights, "mse")
        head = state.params[_HEAD]
        unscaled = {"kernel": head["kernel"] * deviation, "bias": head["bias"] * deviation + mean}
        unscaled = {name: leaf.astype(head[name].dtype) for name, leaf in unscaled.items()}
        self.state_ = state.replace(params=state.params | {_HEAD: unscaled})
        return self

    def predict(self, X: Data) -> np.ndarray:
        """The targets of each example, with the axes that `y` had."""
        return self._outputs(X).astype(np.float64)

"""`fit` equals a plain loop over `build` and `jax.grad`, for random losses, metrics, masks and sizes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnkit as nk
from tests.support import close, labels, normal, random_state

CLASSES = 3
MODEL = nk.input("x", (None, 2, 4)) >> nk.dense(CLASSES)
OPTIMIZER = optax.sgd(0.1, momentum=0.9)


def smoothed(outputs, ids):
    return optax.softmax_cross_entropy(outputs, 0.8 * jax.nn.one_hot(ids, CLASSES) + 0.2 / CLASSES)


def absolute(outputs, targets):
    return jnp.abs(outputs - targets).mean(-1)


def squared(outputs, targets):
    return ((outputs - targets) ** 2).mean(-1)


# What `fit` is given, and its value for each token.
ON_IDS = {
    "losses": [
        ("cross_entropy", optax.softmax_cross_entropy_with_integer_labels),
        (partial(nk.losses.cross_entropy, label_smoothing=0.2), smoothed),
        (smoothed, smoothed),
    ],
    "metrics": [("accuracy", lambda outputs, ids: outputs.argmax(-1) == ids), (smoothed, smoothed)],
}
ON_VALUES = {
    "losses": [
        ("mse", squared),
        ("huber", lambda outputs, targets: optax.huber_loss(outputs, targets).mean(-1)),
        (absolute, absolute),
    ],
    "metrics": [("mae", absolute), ("mse", squared), (squared, squared)],
}


def plain_loop(state, data, step_rows, seed, loss, metric):
    """Two epochs. A step's rows are chosen by their weights, so that one program serves all."""
    predict = nk.build(MODEL)[1]
    x, y, weights = data

    @jax.jit
    def step(params, moments, weights):
        def mean_loss(params):
            outputs = predict(state.replace(params=params), x)
            sums = [(weights * function(outputs, y)).sum() for function in (loss, metric)]
            return sums[0] / weights.sum(), jnp.stack(sums)

        grads, sums = jax.grad(mean_loss, has_aux=True)(params)
        updates, moments = OPTIMIZER.update(grads, moments)
        return optax.apply_updates(params, updates), moments, sums

    params = state.params
    moments = OPTIMIZER.init(params)
    means = np.zeros((2, 2))
    for epoch in range(2):
        order = np.random.RandomState([seed, epoch]).permutation(len(x))
        for start in range(0, len(x), step_rows):
            chosen = np.isin(np.arange(len(x)), order[start : start + step_rows])
            params, moments, sums = step(params, moments, weights * chosen[:, None])
            means[epoch] += np.asarray(sums) / weights.sum()
    return params, {"loss": list(means[:, 0]), "metric": list(means[:, 1])}


@pytest.mark.parametrize(
    "seed", [*range(5), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(5, 40))]
)
def test_fit_equals_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    rows, batch_size, accumulate = map(int, rng.integers([2, 1, 1], [14, 7, 3]))
    task = ON_IDS if seed % 2 else ON_VALUES
    loss, token_loss = task["losses"][rng.integers(len(task["losses"]))]
    metric, token_metric = task["metrics"][rng.integers(len(task["metrics"]))]
    x = normal(rows, 2, 4)
    y = labels(CLASSES, rows, 2) if task is ON_IDS else normal(rows, 2, CLASSES)
    token_mask = np.arange(2) <= rng.integers(2, size=(rows, 1))
    row_weights = rng.uniform(0.5, 2, rows).astype(np.float32)
    given, weights = [
        ((), np.ones((rows, 2))),
        ((token_mask,), token_mask),
        ((row_weights,), np.tile(row_weights[:, None], 2)),
    ][seed % 3]
    state = random_state(MODEL)

    sizes = {"batch_size": batch_size, "accumulate": accumulate, "epochs": 2}
    options = {"loss": loss, "metrics": {"metric": metric}, "optimizer": OPTIMIZER}
    run = nk.fit(MODEL, (x, y, *given), state=state, seed=seed, progress=False, **sizes, **options)

    data = x, y, weights.astype(np.float32)
    with jax.numpy_dtype_promotion("standard"):
        expected = plain_loop(state, data, batch_size * accumulate, seed, token_loss, token_metric)
    close((run.state.params, run.history), expected, 1e-4)

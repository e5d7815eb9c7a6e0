"""A loss or metric of the user's costs no slicing, padding or fusing, where that changes no result."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit.compiler.independence.proof import is_additive
from nnkit.functional.arrays import lenient
from nnkit.training.objective import make_objective
from nnkit.training.objective.base import ObjectiveOptions
from tests.support import close, labels, normal, random_state
from tests.training.rewrites import DATA, IDS, X, added_loops, eager_to_rewrite  # noqa: F401

WITH_IDS = optax.softmax_cross_entropy_with_integer_labels
MODEL = nk.input("x", (None, 2)) >> nk.dense(3)
NUMBERS, CLASSES = normal(7, 3), labels(3, 7)
summed = nk.metrics.metric(lambda sums: sums[0] / sums[1])


@pytest.fixture(autouse=True)
def _as_a_user():
    with lenient():
        yield


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.abs(g).max(),))


@summed
def error(predictions, targets, *, weights=None):
    weights = jnp.ones(len(targets)) if weights is None else weights
    return weights @ ((predictions - targets) ** 2).mean(-1), weights.sum()


@summed
def worst(predictions, targets, *, weights=None):
    return (predictions - targets).max(), 1.0


def freedoms(loss, targets, metrics=(), model=MODEL):
    """Whether training slices such a batch, and whether it pads one."""
    objective = make_objective(model, ObjectiveOptions(loss=loss, metrics=metrics))
    format, _ = objective.formats()
    batch = format.to_batch((normal(7, 2), targets))
    state = jax.eval_shape(lambda: nk.build(model)[0](0))
    is_split = objective.microbatch_size(state, batch) == 3
    return is_split, format.should_pad(state, batch, training=True, uneven=True)


APART = {
    "ids": (WITH_IDS, CLASSES),
    "distributions": (optax.softmax_cross_entropy, NUMBERS),
    "binary": (optax.sigmoid_binary_cross_entropy, NUMBERS),
    "huber": (optax.huber_loss, NUMBERS),
    "cosine": (optax.cosine_distance, NUMBERS),
    "lambda": (lambda p, t: (p - t) ** 2, NUMBERS),
    "lined up": (lambda p, t: (p[:, :1] - t) ** 2, NUMBERS[:, 0]),
    "around ours": (lambda p, t: nk.losses.cross_entropy(p, t, reduction="none"), CLASSES),
    "no targets": (lambda p, _: p**2, None),
    "tree of targets": (lambda p, t: t["w"] * WITH_IDS(p, t["y"]), {"y": CLASSES, "w": normal(7)}),
}
TOGETHER = {
    "variance": lambda p, t: (p - t) ** 2 / t.var(),
    "pairs": lambda p, t: p @ t.T,
    "size": lambda p, t: (p - t) / p.shape[0],
    "length": lambda p, t: (p - t) / len(p),
    "position": lambda p, t: (p - t) * jnp.arange(p.shape[0])[:, None],
    "neighbours": lambda p, t: p - jnp.roll(t, 1, 0),
    "gradient": lambda p, t: clipped(p) - t,
    "squeezing": lambda p, t: (p - t).squeeze(),
}


@pytest.mark.parametrize("name", APART)
def test_a_loss_that_treats_rows_apart_is_sliced_and_padded(name):
    assert freedoms(*APART[name]) == (True, True)


@pytest.mark.parametrize("name", TOGETHER)
def test_one_that_mixes_rows_gets_whole_batches(name):
    assert freedoms(TOGETHER[name], NUMBERS) == (False, False)


def test_metrics_count_too():
    assert freedoms("mse", NUMBERS, [lambda p, t: p > t]) == (True, True)
    assert freedoms("mse", NUMBERS, [TOGETHER["gradient"]]) == (True, True)
    assert freedoms("mse", NUMBERS, [TOGETHER["variance"]]) == (False, False)
    assert freedoms("mse", NUMBERS, [error]) == (True, False)
    assert freedoms("mse", NUMBERS, [worst]) == (False, False)


def test_a_loss_of_several_outputs_of_which_one_has_no_rows():
    def gaussian(outputs, targets):
        return (outputs["mean"] - targets) ** 2 / outputs["spread"].sum()

    model = {"mean": MODEL, "spread": nk.constant(np.ones(3)) >> nk.scale()}
    assert freedoms(gaussian, NUMBERS, model=model) == (True, True)


SUMS = {
    "sum": (lambda x: jnp.sum(x**2), True),
    "columns": (lambda x: jnp.stack([x.sum(0) / 2, 3 * (x > 0).sum(0) - x.sum(0)]), True),
    "moments": (lambda x: x.T @ x, True),
    "count": (lambda x: jnp.ones_like(x).sum(), True),
    "mean": (jnp.mean, False),
    "square": (lambda x: x.sum() ** 2, False),
    "product": (lambda x: x.sum() * x.sum(), False),
    "offset": (lambda x: x.sum() + 1, False),
    "inverse": (lambda x: 1 / x.sum(), False),
    "rounded": (lambda x: x.sum().astype(int), False),
    "centered": (lambda x: jnp.abs(x - x.sum(0)).sum(), False),
    "pairs": (lambda x: (x @ x.T).sum(), False),
    "rows": (lambda x: x.sum(1), False),
    "constant": (lambda x: 1.0, False),
}


@pytest.mark.parametrize("name", SUMS)
def test_what_is_proved_to_add_up(name):
    function, expected = SUMS[name]
    assert is_additive(function, [jax.ShapeDtypeStruct((5, 3), np.float32)], 0) == expected


def test_slices_give_the_step_of_the_whole_batch():
    def near(predictions, targets):
        return predictions.argmax(-1) - targets < 2

    assert added_loops(X >> nk.scale(), loss=WITH_IDS, metrics=[near]) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "fused"),
    [(WITH_IDS, True), (lambda p, t: WITH_IDS(p, t).cumsum(1), False)],
    ids=["tokens apart", "along time"],
)
def test_a_large_head_is_fused_with_a_loss_that_treats_tokens_apart(loss, fused):
    data = labels(9, 7, 4), labels(9, 7, 4, seed=1), DATA[2]
    assert added_loops(IDS >> nk.dense(9), data=data, loss=loss) == fused


@pytest.mark.slow
def test_padding_changes_no_figure():
    state, x = random_state(MODEL), normal(7, 2)
    squares = (nk.build(MODEL)[1](state, x) - NUMBERS) ** 2
    logs = nk.evaluate(MODEL, state, (x, NUMBERS), loss=APART["lambda"][0], batch_size=4)
    close(logs["loss"], squares.mean())

"""Mixing examples, values by path, and the errors for other libraries' names."""

import copy

import jax
import numpy as np
import optax
import pytest
from scipy import stats

import nnkit as nk
from nnkit.transforms import cutmix, mixup
from tests.support import KEY, close, refused, same

ROWS = 300
IDS = np.arange(ROWS)
# Each image holds its own number, which is its class too.
IMAGES = np.broadcast_to(IDS[:, None, None, None], (ROWS, 12, 10, 2)).astype(np.int16)


def test_mixup_blends_inputs_targets_and_weights_alike():
    weights = np.float32(1 + IDS % 3)
    x = {"who": np.eye(ROWS, dtype=np.float32), "image": IMAGES}
    mixed, y, total = jax.jit(mixup(ROWS, alpha=2))((x, IDS[:, None], weights), KEY)
    shares = np.asarray(mixed["who"])
    assert ((shares > 0).sum(0) == 2).all() and ((shares > 0).sum(1) == 2).all()
    assert stats.kstest(shares.diagonal(), "beta", (2, 2)).pvalue > 1e-4
    close(mixed["image"][:, 0, 0, 0], shares @ IDS)
    close(y * total[:, None], shares * weights)
    close(total, shares @ weights)


@pytest.mark.slow
def test_mixup_of_numbers_and_of_bad_labels():
    x, y = jax.jit(mixup(None))((IMAGES, 2.0 * IDS), KEY)
    close(y, 2 * x[:, 0, 0, 0])
    _, y = jax.jit(mixup(ROWS - 1))((IMAGES, IDS), KEY)
    assert np.isnan(y).any(1).sum() == 2
    x, y = jax.jit(cutmix(2))((IMAGES[7:8], np.float32([[0.25, 0.75]])), KEY)
    close((x, y), (IMAGES[7:8], np.array([[0.25, 0.75]])))


@pytest.mark.slow
def test_cutmix_weighs_targets_by_the_pixels_that_it_pastes():
    mix = jax.jit(cutmix(ROWS))
    x, y = mix((IMAGES, IDS), KEY)
    assert x.dtype == IMAGES.dtype
    pixels = np.asarray(x)[..., 0]
    close(y, (pixels[..., None] == IDS).mean((1, 2)))
    pasted = pixels != IMAGES[..., 0]
    same(pasted, pasted.any(1)[:, None] & pasted.any(2)[..., None])
    assert stats.kstest(pasted.mean((1, 2)), "uniform").pvalue > 1e-4
    x, y, weights = mix((IMAGES, IMAGES[..., 0], 1.0 + IDS), KEY)
    same((y.argmax(-1), y.max(-1), weights), (pixels, np.ones(pixels.shape), 1 + pixels))


@pytest.mark.parametrize(
    ("transform", "batch", "message"),
    [
        (mixup(3), (IMAGES, 1.0 * IDS), "classes=None"),
        (mixup(3), (IMAGES, IDS), "Label 3"),
        (mixup(ROWS), (IMAGES[:5], IDS), "y has 300 rows"),
        (cutmix(ROWS), (IMAGES[:, 0, 0], IDS), "Expected an input of rank 3"),
    ],
)
def test_what_cannot_be_mixed(transform, batch, message):
    with refused(message):
        jax.eval_shape(lambda: transform(batch, KEY))


PARAMS = {
    "body/dense_0": {"kernel": np.ones(2), "bias": np.ones(1)},
    "head": {"kernel": np.ones(1)},
}


def test_by_path_serves_masks_and_partitions():
    decay = optax.add_decayed_weights(1.0, nk.by_path({"*/bias": False, "*": True}))
    rates = {"slow": optax.sgd(0.1), "fast": optax.sgd(1.0)}
    optimizer = optax.chain(
        decay, optax.partition(rates, nk.by_path({"body/*": "slow", "*": "fast"}))
    )
    updates, _ = jax.jit(optimizer.update)(PARAMS, optimizer.init(PARAMS), PARAMS)
    close(np.hstack(jax.tree.leaves(updates)), [-0.1, -0.2, -0.2, -2])


def test_by_path_tells_of_globs_and_paths_that_do_not_meet():
    with refused("No glob of by_path matches 'head/kernel'"):
        nk.by_path({"body/*": 1})(PARAMS)
    for values in ({"bias": 0, "*": 1}, {"*": 1, "*/bias": 0}):
        with refused("bias' decides for no parameter"):
            nk.by_path(values)(PARAMS)
    decay = optax.add_decayed_weights(1.0, nk.by_path({"head/*": False, "*": True}))
    optax.masked(decay, nk.by_path({"head/*": False, "*": True})).init(PARAMS)  # which hides it
    with refused('static_args="mask"', TypeError):
        optax.inject_hyperparams(optax.adamw)(0.1, mask=nk.by_path({"*": True})).init(PARAMS)


MODEL = nk.input("x") >> nk.dense(2)


@pytest.mark.parametrize(
    ("owner", "name", "advice"),
    [
        (nk, "Dense", r"nk\.dense\."),
        (nk, "Linear", r"nk\.dense\(units\)"),
        (nk, "Sequential", ">>"),
        (nk, "Conv2D", r"nk\.conv\("),
        (nk, "ConvTranspose2d", r"nk\.conv_transpose"),
        (nk, "BatchNorm1d", r"nk\.batch_norm"),
        (nk, "LeakyReLU", r"nk\.leaky_relu"),
        (nk, "CrossEntropyLoss", r"nk\.losses"),
        (nk, "droput", r"Did you mean nk\.dropout"),
        (nk.functional, "conv2d", r"nk\.functional\.conv\."),
        (nk.losses, "MSELoss", r"nk\.losses\.mse"),
        (nk.metrics, "roc_auc_score", r"nk\.metrics\.roc_auc\."),
        (MODEL, "fit", r"nk\.fit\(model"),
        (MODEL, "predict", r"nk\.compile"),
        (MODEL, "parameters", "holds no weights"),
        (nk.dense(2) >> nk.relu(), "summary", r"nk\.summary"),
    ],
)
def test_a_habit_gets_the_nnkit_spelling(owner, name, advice):
    with refused(advice, AttributeError):
        getattr(owner, name)


def test_a_copy_of_a_model_is_that_model():
    assert copy.copy(MODEL) == MODEL

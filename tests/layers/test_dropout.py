"""Rates, masks, and the independence of draws."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from nnkit import functional as F
from tests.layers.table import DROPOUTS
from tests.support import KEY, close, no_compilation, normal, random_state, refused, run, same

BAD_RATES = [1.0, -0.5, 1.5, float("nan"), True, "0.5"]
EMPTY = nk.ModelState()


def trained(model, x, key=KEY):
    _, predict = nk.build(model, mode="train")
    return jax.device_get(predict(random_state(model, x), x, key=key)[0])


def kept(key, shape, rate=0.5):
    return np.asarray(jax.jit(F.dropout)(key, np.ones(shape, np.float32), rate)) != 0


def assert_independent(first, second):
    """Two fair masks agree half of the time, to within five standard deviations."""
    first, second = np.asarray(first) != 0, np.asarray(second) != 0
    assert abs((first == second).mean() - 0.5) < 2.5 / np.sqrt(first.size)


@pytest.mark.parametrize("rate", BAD_RATES, ids=repr)
def test_every_kind_refuses_a_bad_rate(rate):
    message = re.escape(f"[0, 1), got {rate!r}")
    for name in DROPOUTS:
        with refused(f"{name} .*test_dropout.py.*{message}"):
            getattr(nk, name)(rate=rate)
        with refused(message):
            getattr(F, name)(KEY, normal(2, 3), rate)
    with refused(message):
        nk.attention(2, dropout=rate)
    with refused(message):
        F.attention(*[normal(1, 2, 1, 2)] * 3, dropout=rate, dropout_key=KEY)


@pytest.mark.parametrize("name", DROPOUTS)
def test_rate_zero_and_inference_change_nothing(name):
    x = normal(4, 3, 2)
    same(jax.jit(getattr(F, name), static_argnums=2)(KEY, x, 0.0), x)
    same(run(nk.input("x") >> getattr(nk, name)(0.5), x), x)


def test_a_quarter_is_dropped_and_the_rest_scaled(call):
    y = np.asarray(call(lambda x: F.dropout(KEY, x, 0.25), jnp.ones(1_000_000)))
    assert abs((y == 0).mean() - 0.25) < 0.002
    close(np.unique(y), [0, 4 / 3])


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.9, 0.999])
def test_the_rate_holds_at_the_extremes(rate):
    dropped = 1 - kept(KEY, (1000, 1000), rate).mean()
    assert abs(dropped - rate) < 5 * np.sqrt(rate * (1 - rate)) / 1000


def test_a_traced_rate_compiles_once_and_gives_nan_if_invalid():
    drop, x = jax.jit(F.dropout), jnp.ones(1000)
    drop(KEY, x, 0.1)
    with no_compilation():
        results = [drop(KEY, x, rate) for rate in (0.5, 1.0, -0.5, float("nan"))]
    same(np.unique(results[0]), [0, 2])
    assert np.isnan(results[1:]).all()


def test_positions_are_independent():
    mask = kept(KEY, (1024, 1024))
    for lag in (1, 2, 3, 4, 8, 16, 64, 256, 512):
        assert_independent(mask[lag:], mask[:-lag])
        assert_independent(mask[:, lag:], mask[:, :-lag])
        assert_independent(mask[lag:, lag:], mask[:-lag, :-lag])
    assert_independent(np.triu(mask, 1)[:512, 512:], mask.T[:512, 512:])
    assert_independent(mask[1:, 1:] ^ mask[:-1, :-1], mask[1:, :-1] ^ mask[:-1, 1:])
    for axis in (0, 1):  # sums of independent bits are binomial
        assert abs(mask.sum(axis).var() / 256 - 1) < 0.25
    signs = 2.0 * mask - 1
    assert np.abs(np.triu(signs @ signs.T, 1)).max() < 6 * 32
    assert np.abs(np.fft.rfft2(signs)).max() < 4.6 * 1024


def test_neighbouring_keys_are_independent():
    masks = [kept(jax.random.key(seed), (256, 256)) for seed in range(8)]
    masks += [kept(key, (256, 256)) for key in jax.random.split(KEY, 4)]
    for i, mask in enumerate(masks):
        for other in masks[:i]:
            assert_independent(mask, other)
            assert_independent(mask[1:], other[:-1])
    same(kept(jax.random.PRNGKey(3), (256, 256)), masks[3])


def test_layers_uses_and_iterations_draw_their_own_masks():
    x, ones = nk.input("x"), np.ones((64, 2, 256), np.float32)
    both = nk.shared(nk.dropout())
    assert_independent(*trained((x >> nk.dropout(), x >> nk.dropout()), ones))
    assert_independent(*trained((x >> both, x >> both), ones))
    steps = trained(x >> nk.scan(lambda state, x: (state, x >> nk.dropout())), ones)
    assert_independent(steps[:, 0], steps[:, 1])
    for count in (2, 8):
        share = (trained(x >> nk.repeat(count, nk.dropout(0.1)), ones) != 0).mean(dtype=float)
        assert abs(share - 0.9**count) < 0.015


def test_the_key_decides_the_mask_and_other_layers_do_not():
    x, ones = nk.input("x"), np.ones((64, 256), np.float32)
    model = x >> nk.dropout(name="mine")
    same(trained(model, ones), trained((x >> nk.dropout(), model), ones)[1])
    assert_independent(trained(model, ones), trained(model, ones, jax.random.key(1)))


def test_a_missing_key_names_the_layer():
    with refused("dropout_0.*needs a random key", TypeError):
        nk.build(nk.input("x") >> nk.dropout(), mode="train")[1](EMPTY, normal(2, 2))


@pytest.mark.parametrize(
    ("function", "tied"),
    [(F.spatial_dropout, (1, 2)), (F.feature_alpha_dropout, (1, 2)), (F.drop_path, (1, 2, 3))],
)
def test_whole_channels_or_examples_go_together(function, tied):
    y = np.asarray(jax.jit(function)(KEY, np.ones((64, 3, 2, 8)), 0.5))
    assert (np.ptp(y, tied) == 0).all()
    assert len(np.unique(y)) == 2


def test_alpha_dropout_keeps_mean_and_variance():
    y = np.asarray(jax.jit(F.alpha_dropout)(KEY, normal(1000, 1000), 0.3))
    close(np.array([y.mean(), y.var()]), [0, 1], 0.01)

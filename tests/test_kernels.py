"""Each tuned kernel equals its plain form, in every kind of derivative."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from nnkit import functional as F
from nnkit.functional.kernels import blocked_attention as blocks
from tests.support import KEY, close, labels, normal


def derivatives(function):
    """Outputs, gradients, a Hessian-vector product, a tangent, and mapped gradients."""

    def scalar(args):
        return jnp.sin(function(*args).astype(args[0].dtype)).sum()

    @jax.jit
    def everything(args):
        gradient, curvature = jax.jvp(jax.grad(scalar), (args,), (args,))
        with nk.forward_mode():
            tangent = jax.jvp(function, args, args)[1]
        mapped = jax.vmap(jax.grad(scalar))(jax.tree.map(lambda a: jnp.stack([a, -a]), args))
        return function(*args), gradient, curvature, tangent, mapped

    return everything


def assert_equivalent(tuned, plain, *args):
    with jax.enable_x64(True):
        doubles = tuple(a.astype(np.float64) for a in args)
        close(derivatives(tuned)(doubles), derivatives(plain)(doubles), 1e-9)
    for dtype, tolerance in ((jnp.bfloat16, 0.06), (jnp.float16, 0.0075)):
        halves = tuple(jnp.asarray(a, dtype) for a in args)
        got, wanted = (
            jax.jit(lambda *a, f=f: (lambda y, pull: (y, *pull(y)))(*jax.vjp(f, *a)))(*given)
            for f, given in ((tuned, halves), (plain, [a.astype(np.float32) for a in halves]))
        )
        for a, b in zip(got, wanted, strict=True):
            assert np.abs(np.float32(a) - b).max() <= tolerance * np.abs(b).max()


@pytest.mark.parametrize("window", [(2,), (2, 3), (3, 1, 2)])
def test_max_pooling_of_tiles_with_ties(window):
    def plain(x):
        ends = [n - n % own for n, own in zip(x.shape[1:], window, strict=False)]
        places = itertools.product(*map(range, window))
        taps = jnp.stack([x[:, *map(slice, place, ends, window)] for place in places])
        return jnp.take_along_axis(taps, taps.argmax(0)[None], 0)[0]

    x = np.round(normal(2, *[7] * len(window), 3))
    assert_equivalent(lambda x: F.max_pool(x, window), plain, x)
    x[0, 1] = np.nan
    assert np.isnan(F.max_pool(x, window)[0, 0]).all()


@pytest.mark.parametrize(
    ("kernel", "groups", "strides", "padding", "dilation"),
    [
        ((3, 3, 1, 4), 4, (1, 1), [(1, 1), (1, 1)], (1, 1)),
        ((2, 3, 1, 8), 4, (3, 2), [(0, 3), (4, 0)], (2, 1)),
        ((1, 1, 4, 3), 1, (2, 1), [(1, 0), (0, 0)], (1, 1)),
        ((3, 2, 2, 6), 2, (2, 3), [(2, 1), (0, 1)], (1, 2)),
    ],
)
@pytest.mark.parametrize("batch", [3, 4])
def test_convolutions(batch, kernel, groups, strides, padding, dilation):
    def plain(x, kernel):
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(
            x, kernel, strides, padding, None, dilation, layout, groups
        )

    def tuned(x, kernel):
        return F.conv(x, kernel, strides=strides, padding=padding, dilation=dilation, groups=groups)

    assert_equivalent(tuned, plain, normal(batch, 7, 5, 4), normal(*kernel))


def plain_attention(query, key, value, mask, causal, rate):
    queries, keys = query.shape[1], key.shape[1]
    key, value = (jnp.repeat(a, query.shape[2] // a.shape[2], 2) for a in (key, value))
    keep = np.tri(queries, keys, keys - queries if causal else keys, dtype=bool)[None, None]
    keep = keep if mask is None else keep & mask
    weights = F.softmax(
        jnp.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[3] ** 0.5, where=keep
    )
    return jnp.einsum("bhqk,bkhd->bqhd", F.dropout(KEY, weights, rate), value)


@pytest.mark.parametrize(
    ("queries", "keys", "causal", "mask", "rate"),
    [
        (23, 23, True, None, 0.0),
        (9, 14, True, (2, 1, 1, 14), 0.3),
        (11, 5, True, None, 0.0),
        (13, 7, False, (1, 4, 13, 7), 0.3),
        (3, 3, False, None, 0.0),
        (6, 10, False, None, 0.0),
        (22, 22, True, None, 0.0),
    ],
)
def test_attention_in_blocks(monkeypatch, queries, keys, causal, mask, rate):
    monkeypatch.setattr(blocks, "BLOCK", 4)
    mask = mask and labels(2, *mask).astype(bool)
    options = {
        "mask": mask,
        "causal": causal,
        "dropout": rate,
        "dropout_key": KEY if rate else None,
    }
    assert_equivalent(
        lambda *arrays: F.attention(*arrays, **options),
        lambda *arrays: plain_attention(*arrays, mask, causal, rate),
        normal(2, queries, 4, 8),
        normal(2, keys, 2, 8, seed=1),
        normal(2, keys, 2, 8, seed=2),
    )


def test_attention_takes_memory_linear_in_the_length():
    def temporary(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 16), np.float32)
        gradient = jax.jit(jax.grad(lambda x: F.attention(x, x, x, causal=True).sum()))
        return gradient.lower(x).compile().memory_analysis().temp_size_in_bytes

    assert temporary(8192) < 5 * temporary(2048)


def test_fused_attention_keeps_second_derivatives_in_half_precision():
    """On a recent NVIDIA GPU this is cuDNN's kernel."""
    args = tuple(jnp.asarray(normal(2, 18, 2, 8, seed=i), jnp.bfloat16) for i in range(3))
    got = derivatives(lambda *a: F.attention(*a, causal=True))(args)
    wanted = derivatives(lambda *a: plain_attention(*a, None, True, 0))(
        tuple(a.astype(np.float32) for a in args)
    )
    close(got, wanted, 0.15)


def test_the_lstm_loop():
    def plain(x, w, u, b):
        h = c = jnp.zeros((len(x), len(u)), x.dtype)
        for t in range(x.shape[1]):
            i, f, g, o = jnp.split(x[:, t] @ w + h @ u + b[None], 4, axis=1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return h

    args = normal(3, 5, 2), normal(2, 12), normal(3, 12), normal(12)
    assert_equivalent(lambda *args: F.lstm(*args)[0][:, -1], plain, *args)


def test_cross_entropy_of_ids():
    ids = labels(7, 3, 5)
    assert_equivalent(
        lambda x: nk.losses.cross_entropy(x, ids, reduction="none"),
        lambda x: -jnp.take_along_axis(jax.nn.log_softmax(x), ids[..., None], -1)[..., 0],
        normal(3, 5, 7),
    )
    loss = jax.value_and_grad(lambda x: nk.losses.cross_entropy(x, jnp.array(1)))
    close(loss(jnp.array([-np.inf, 0])), (0, np.zeros(2)))
    close(loss(jnp.array([0, np.inf])), (0, np.zeros(2)))


def test_batch_statistics_around_a_rough_center():
    def plain(x):
        return jnp.stack([x.mean((0, 1)), x.var((0, 1))])

    assert_equivalent(lambda x: jnp.stack(F.batch_statistics(x)[:2]), plain, normal(3, 37, 2))
    for first in (10_000, 0):  # a large mean, and a first sixteenth far from the rest
        x = normal(4, 64, 2) + 10_000
        x[:, :4] += first - 10_000
        close(F.batch_statistics(x)[1], np.float64(x).var((0, 1)), 1e-4)
    assert (F.batch_statistics(np.full((3, 37, 2), 0.1 * 7**9, np.float32))[1] >= 0).all()

"""Layers at their edges: a value that is not finite stays local, and a single value is warned of."""

from functools import partial

import jax
import numpy as np
import pytest

import nnkit as nk
from nnkit import functional as F
from tests.support import close, labels, normal, refused, run, same

IMAGE = normal(2, 8, 8, 2)
RESIZES = [
    ("linear", False, (16, 16)),
    ("linear", False, (24, 3)),  # some new pixels lie exactly on old ones
    ("linear", True, (3, 5)),
    ("cubic", False, (5, 24)),
    ("cubic", True, (3, 11)),
]


def spoiled(x, place, value=np.nan):
    x = np.array(x)
    x[place] = value
    return x


def forward_and_backward(function):
    @jax.jit
    def both(x, cotangent):
        y, pull = jax.vjp(function, x)
        return y, pull(cotangent)[0]

    return both


def assert_local(both, x, y_shape, bad, exact=None):
    """A bad value changes the results that a finite change does, and no others."""
    cotangent = normal(*y_shape)
    clean = both(x, cotangent)
    for place in [(0, 0, 0, 0), (1, 2, 2, 1)]:
        moved = (exact or both)(spoiled(x, place, 1e6), spoiled(cotangent, place, 1e6))
        got = both(spoiled(x, place, bad), spoiled(cotangent, place, bad))
        for result, before, after in zip(got, clean, moved, strict=True):
            reached = np.abs(np.asarray(after) - np.asarray(before)) > 10
            same(~np.isfinite(result), reached)
            close(np.asarray(result)[~reached], np.asarray(after)[~reached])


@pytest.mark.parametrize(("method", "antialias", "size"), RESIZES)
def test_resize_equals_jaxs_and_keeps_a_bad_pixel_local(method, antialias, size):
    shape = (2, *size, 2)
    ours = forward_and_backward(partial(F.resize, size=size, method=method, antialias=antialias))
    jaxs = forward_and_backward(lambda x: jax.image.resize(x, shape, method, antialias))
    close(ours(IMAGE, normal(*shape)), jaxs(IMAGE, normal(*shape)))
    for bad in (np.nan, np.inf):
        assert_local(ours, IMAGE, shape, bad, jaxs)


def test_a_nan_corner_reaches_three_by_three_pixels_of_a_doubled_image():
    y = run(nk.input("x") >> nk.resize(16), spoiled(np.ones((1, 8, 8, 1)), (0, 0, 0)))
    same(y, spoiled(np.ones((1, 16, 16, 1)), np.s_[0, :3, :3]), nan=True)


@pytest.mark.parametrize(
    ("method", "antialias"), [("nearest", False), ("linear", False), ("cubic", True)]
)
def test_resize_exports_with_a_free_length(method, antialias):
    resized = jax.jit(partial(F.resize, size=4, method=method, antialias=antialias))
    free = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, length, 2"), np.float32)
    x = normal(2, 11, 2)
    close(jax.export.export(resized)(free).call(x), resized(x))


def ones(*shape):
    return np.ones(shape, np.float32)


WINDOWED = {
    "conv": partial(F.conv, kernel=ones(2, 2, 2, 2), strides=2, padding=2, dilation=2),
    "grouped": partial(F.conv, kernel=ones(8, 8, 1, 2), groups=2, padding=1),
    "depthwise": partial(F.depthwise_conv, kernel=ones(2, 2, 1, 2), strides=2, dilation=2),
    "transposed": partial(F.conv_transpose, kernel=ones(2, 2, 1, 2), strides=3, groups=2),
    "avg_pool": partial(F.avg_pool, window=3, strides=2, padding="same"),
    "blur_pool": F.blur_pool,
    "adaptive_avg_pool": partial(F.adaptive_avg_pool, size=3),
    "even_bins": partial(F.adaptive_avg_pool, size=4),
    "max_pool": partial(F.max_pool, window=2),
    "overlapping": partial(F.max_pool, window=3, strides=2),
    "adaptive_max_pool": partial(F.adaptive_max_pool, size=3),
}


@pytest.mark.parametrize("name", WINDOWED)
def test_a_nan_reaches_only_the_windows_that_hold_it(name):
    function = WINDOWED[name]
    shape = jax.eval_shape(function, IMAGE).shape
    assert_local(forward_and_backward(function), IMAGE, shape, np.nan)


@pytest.mark.parametrize(
    ("causal", "mask"),
    [(True, None), (False, (1, 1, 6, 6)), (False, (1, 4, 1, 6))],
    ids=["causal", "by-query", "by-head"],
)
def test_a_bad_key_or_value_reaches_only_the_queries_that_see_it(causal, mask):
    mask = mask and labels(2, *mask).astype(bool)
    attend = jax.jit(partial(F.attention, causal=causal, mask=mask))
    query, key, value = normal(1, 6, 4, 2), normal(1, 6, 2, 2), normal(1, 6, 2, 2, seed=1)
    clean = np.asarray(attend(query, key, value))
    visible = np.broadcast_to(np.tri(6, dtype=bool) if causal else mask, (1, 4, 6, 6))
    for place in range(6):
        sees = visible[..., place].swapaxes(1, 2) & (np.arange(4) < 2)
        bad = (0, place, 0, 1)
        for arrays in [
            (spoiled(key, bad), value),
            (key, spoiled(value, bad)),
            (key, spoiled(value, bad, np.inf)),
        ]:
            y = np.asarray(attend(query, *arrays))
            same(~np.isfinite(y).all(-1), sees)
            same(y[~sees], clean[~sees])


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("instance_norm", {}, (2, 1, 1, 4)),
        ("instance_norm", {}, (2, 1, 4)),
        ("group_norm", {"groups": 4}, (2, 4)),
        ("group_norm", {"groups": 4}, (2, 1, 1, 4)),
        ("layer_norm", {}, (2, 3, 1)),
        ("layer_norm", {"axis": (1, 2)}, (2, 1, 1, 4)),
        ("rms_norm", {}, (2, 1)),
    ],
)
def test_a_norm_of_a_single_value_is_refused(name, options, shape):
    x = normal(*shape)
    with refused(f"{name} normalizes a single value"):
        jax.eval_shape(partial(getattr(F, name), **options), x)
    with refused(f"{name} normalizes a single value"):
        jax.eval_shape(partial(run, nk.input("x") >> getattr(nk, name)(**options)), x)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (F.instance_norm, (1, 2, 1, 1)),
        (partial(F.group_norm, groups=2), (1, 4)),
        (partial(F.group_norm, groups=4), (1, 2, 4)),
        (F.layer_norm, (1, 1, 2)),
        (partial(F.layer_norm, axis=0), (1, 3)),
    ],
)
def test_a_norm_of_two_values_or_over_the_batch_does_not_warn(function, shape):
    jax.eval_shape(function, normal(*shape))

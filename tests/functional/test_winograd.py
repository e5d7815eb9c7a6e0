"""Winograd's convolution at the sizes that take it, against the direct sum in float64."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

from nnkit import functional as F
from tests.support import normal

X, KERNEL = normal(6, 14, 11, 32), normal(3, 3, 32, 40, seed=1)
conv = partial(F.conv, padding="same")


@pytest.fixture(autouse=True)
def _default_precision():
    with jax.default_matmul_precision(None):
        yield


def direct(x, kernel):
    padded = np.pad(np.float64(x), [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))
    return np.einsum("nhwcij,ijco->nhwo", windows, np.float64(kernel), optimize=True)


def test_it_is_taken_except_at_the_highest_precision():
    def multiplies_tiles():
        return "f32[36,72,40]" in str(jax.make_jaxpr(lambda x: conv(x, KERNEL))(X))

    assert multiplies_tiles()
    with jax.default_matmul_precision("highest"):
        assert not multiplies_tiles()


@pytest.mark.parametrize("mean", [0, 100])
def test_its_error_is_that_of_rounding(mean):
    wanted = direct(X + mean, KERNEL)
    assert np.abs(jax.jit(conv)(X + mean, KERNEL) - wanted).max() < 1e-5 * np.abs(wanted).max()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_pixel_that_is_not_finite_reaches_only_its_neighbours(value):
    x = np.array(X)
    x[2, 5, 6, 0] = value
    finite = np.isfinite(jax.jit(conv)(x, KERNEL))
    assert not finite[2, 4:7, 5:8].any()
    assert (~finite).sum() == 9 * 40


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_it_takes_a_sharded_batch(kind):
    with jax.set_mesh(Mesh(jax.devices("cpu")[:2], ("data",), axis_types=(kind,))):
        y, pull = jax.vjp(jax.jit(lambda x: conv(x, KERNEL)), jax.device_put(X, P("data")))
        (d_x,) = pull(y)
    np.testing.assert_allclose(y, direct(X, KERNEL), atol=1e-3)
    adjoint = np.flip(KERNEL, (0, 1)).swapaxes(2, 3)
    np.testing.assert_allclose(d_x, direct(y, adjoint), atol=2e-2)

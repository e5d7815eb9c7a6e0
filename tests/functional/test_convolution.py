"""Convolutions on small inputs whose results are known."""

import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from nnkit import functional as F
from tests.functional.inputs import line
from tests.support import close, normal, refused, run, same


@pytest.mark.parametrize(
    ("padding", "expected"), [("same", [6, 7]), (1, [3, 9]), ("causal", [1, 6]), ("valid", [6])]
)
def test_convolution_padding(call, padding, expected):
    y = call(lambda x: F.conv(x, jnp.ones((3, 1, 1)), strides=2, padding=padding), line(1, 2, 3, 4))
    same(y.ravel(), expected)


def test_transposed_convolution_does_not_mirror(call):
    kernel = np.array([1.0, 10, 100]).reshape(3, 1, 1)
    y = call(lambda x: F.conv_transpose(x, kernel, strides=2), line(1, 2))
    same(y.ravel(), [1, 10, 102, 20, 200])


@pytest.mark.parametrize("channels", [(2, 3), (3, 3)])
def test_transposed_convolution_is_the_adjoint(channels):
    x, kernel, y = normal(1, 4, channels[0]), normal(3, *channels), normal(1, 8, channels[1])
    there = F.conv_transpose(x, kernel, strides=2, padding="same")
    back = F.conv(y, kernel.swapaxes(1, 2), strides=2, padding="same")
    close(jnp.vdot(there, y), jnp.vdot(x, back))


def test_an_image_without_its_channel_axis():
    with refused("conv_0.*channel axis may be missing"):
        run(nk.input("x") >> nk.conv(8, (3, 3)), normal(8, 5, 5))

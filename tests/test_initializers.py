"""Initializers have their variance or their structure."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from tests.support import KEY, close, normal, run, same


@pytest.mark.parametrize(
    ("name", "variance"),
    [
        ("glorot_uniform", 2 / 1080),
        ("glorot_normal", 2 / 1080),
        ("he_uniform", 2 / 360),
        ("he_normal", 2 / 360),
        ("lecun_uniform", 1 / 360),
        ("lecun_normal", 1 / 360),
        ("normal", 0.02**2),
        ("truncated_normal", 0.7737 * 0.02**2),
        ("uniform", 0.1**2 / 12),
    ],
)
def test_initializers_have_their_variance(name, variance):
    key = jax.random.key(0, impl="rbg")  # threefry takes seconds to compile for four axes
    values = np.asarray(getattr(nk.initializers, name)()(key, (3, 3, 40, 80), jnp.float32))
    assert abs(values.var() / variance - 1) < 0.04
    assert abs(values.mean()) < 0.03 * variance**0.5


def test_structured_initializers():
    matrix = np.asarray(nk.initializers.orthogonal(2.0)(KEY, (6, 4), jnp.float32))
    close(matrix.T @ matrix, 4 * np.eye(4))
    x = normal(1, 5, 5, 3)
    close(run(nk.input("x") >> nk.conv(3, 3, padding="same", kernel_init="identity"), x), x)
    same(nk.initializers.full(3)(KEY, (2,), jnp.bfloat16), [3, 3])
    assert nk.initializers.he_normal() == nk.initializers.variance_scaling(2)

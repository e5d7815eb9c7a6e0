"""Pools on small inputs whose results are known."""

import jax
import numpy as np
import pytest

from nnkit import functional as F
from tests.functional.inputs import line
from tests.support import close, refused, same


def test_average_pooling_does_not_count_padding(call):
    y = call(lambda x: F.avg_pool(x, 2, strides=1, padding="same"), line(1, 2))
    same(y.ravel(), [1.5, 2])


@pytest.mark.parametrize("pool", [F.avg_pool, F.max_pool, F.lp_pool])
def test_a_window_longer_than_the_input(pool):
    with refused("does not fit"):
        pool(line(1, 2), 3)


def test_blur_pool_is_a_binomial_filter_with_reflected_borders():
    close(jax.jit(F.blur_pool)(line(0, 4, 8, 20, 0)), line(2, 10, 10))


def test_global_pools_leave_out_what_is_masked():
    x, mask = np.concatenate([line(-3, -4, np.nan)] * 2), np.array([[1, 1, 0], [0, 0, 0]])
    close(jax.jit(F.global_avg_pool)(x, mask=mask), [[-3.5], [0]])
    close(jax.jit(F.global_max_pool)(x, mask=mask), [[-3], [0]])
    close(jax.jit(F.global_lp_pool)(x, mask=mask), [[5], [0]])
    close(jax.jit(lambda x: F.adaptive_lp_pool(x, 2))(line(3, 4, 5, 12)), line(5, 13))

"""Norms keep their digits where the values are large."""

import numpy as np
import pytest

from nnkit import functional as F
from tests.support import close


@pytest.mark.parametrize(
    "call", [pytest.param("eager", marks=pytest.mark.slow), "jit"], indirect=True
)
@pytest.mark.parametrize("x", [np.float32([10000, 10001, 10002]), np.float16([-400, 0, 400])])
def test_normalization_survives_large_values(call, x):
    expected = [-1.2247, 0, 1.2247]
    close(call(F.layer_norm, x), expected, 1e-3)
    close(call(F.instance_norm, x.reshape(1, 3, 1)).ravel(), expected, 1e-3)
    close(call(lambda x: F.group_norm(x, groups=1), x[None])[0], expected, 1e-3)
    column = x[:, None]
    close(call(lambda x: F.batch_norm(x, *F.batch_statistics(x)[:2]), column)[:, 0], expected, 1e-3)

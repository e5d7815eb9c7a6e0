"""The tuned forms of products with few rows equal their references."""

import jax
import numpy as np
import pytest

from nnkit.functional.int8 import rounded_product
from nnkit.functional.kernels.int8_product import TWO_BYTES
from tests.support import close, labels, normal
from tests.test_kernels import recording, references_only

LEVELS = (labels(255, 131, 3) - 127).astype(np.int8)
ROWS = {"two-bytes": (TWO_BYTES,)}


@pytest.mark.parametrize("transposed", [False, True])
def test_two_bytes(transposed):
    x = normal(3, 3 if transposed else 131)
    with references_only():
        expected = jax.jit(lambda x: rounded_product(transposed, x, LEVELS))(x)
    with recording() as taken:
        close(jax.jit(lambda x: rounded_product(transposed, x, LEVELS))(x), expected)
    assert taken == {TWO_BYTES}

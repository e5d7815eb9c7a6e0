"""Each way of cutting a matrix of four bits into blocks gives NumPy's product."""

from functools import partial

import jax
import numpy as np
import pytest

from nnkit.functional.linear import int4_product
from tests.support import close, labels, normal, swept
from tests.weights.test_int4 import unpacked

# The matrix's shape, its group size, and the rows of the input. No block divides its matrix.
CASES = {
    "wide": (64, 2051, 32, 5),
    "tall": (2272, 67, 32, 5),
    "one row, wide": (256, 8209, 32, 1),
    "one row, tall": (8288, 259, 32, 1),
    "three rows": (512, 130, 8, 3),
    "many rows": (768, 100, 256, 70),
    "one group": (256, 257, 256, 4),
    "no rows": (512, 130, 32, 0),
}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", swept(CASES, ["tall", "one row, tall"]))
def test_a_product_in_blocks(name, transposed):
    length, columns, group_size, rows = CASES[name]
    words = labels(2**31, length // 8, columns).astype(np.uint32) * 3
    steps = normal(length // group_size, columns) / 100
    matrix = np.float64(unpacked(words, steps))
    matrix = matrix.T if transposed else matrix
    x = normal(rows, len(matrix))
    close(jax.jit(partial(int4_product, transposed))(x, words, steps), x @ matrix, 1e-4)

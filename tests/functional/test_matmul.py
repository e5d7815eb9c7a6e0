"""The tuned variants of products with few rows equal their references, and expand no matrix."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from nnkit.functional.kernels.matmul import (
    INT8_BLOCKS,
    INT16_LIMIT,
    MATRIX_FIRST,
    SPLIT_BYTES,
    TWO_ROWS,
    OneOf,
)
from nnkit.functional.linear import float_product, int8_product, rounded_product, thin_dense
from nnkit.weights.plain import Plain
from nnkit.weights.quantized import Int8
from tests.functional.test_kernels import (
    QUICKLY,
    arrays,
    check_every_order,
    compiled,
    every_order,
    first_order,
    near,
    reference_of,
    taking,  # noqa: F401
)
from tests.support import close, labels, normal

LEVELS = (labels(256, 263, 3) - 128).astype(np.int8)
ROWS = {
    "two-rows": (TWO_ROWS, thin_dense, (1, 1, 5), (5, 3), (3,)),
    "matrix-first": (MATRIX_FIRST, lambda x, w: thin_dense(x, w, None, True), (1, 1, 5), (3, 5)),
    "larger-blocks": (INT8_BLOCKS, lambda x: int8_product(False, x, LEVELS) / 1000, (17, 263)),
    "two-bytes": (SPLIT_BYTES, lambda x: rounded_product(False, x, LEVELS) / 1000, (3, 263)),
    "two-bytes-transposed": (SPLIT_BYTES, lambda x: rounded_product(True, x, LEVELS) / 100, (1, 3)),
}


@pytest.mark.parametrize("name", ROWS)
def test_a_variant_equals_its_reference(name, taking, x64):  # noqa: F811
    variant, function, *inputs = ROWS[name]
    doubles = arrays(inputs, np.float64)
    with taking(variant):
        got = compiled(first_order, function, doubles)
    near(got, reference_of(function, doubles)(doubles), 1e-9)


@pytest.mark.slow
def test_two_rows_in_every_order(taking, x64):  # noqa: F811
    variant, function, *inputs = ROWS["two-rows"]
    reference = reference_of(function, arrays(inputs, np.float64))
    check_every_order(function, inputs, np.float64, reference, taking(variant))


@pytest.mark.slow
def test_rounded_inputs_have_every_derivative_of_unrounded_ones(taking):  # noqa: F811
    variant, function, shape = ROWS["two-bytes"]
    singles = arrays([shape], np.float32)
    halves = [arrays([shape], jnp.bfloat16)]
    with taking(variant):
        got = jax.jit(partial(every_order, function))(singles, halves)
    exact = partial(every_order, lambda x: x.astype(np.float32) @ np.float32(LEVELS) / 1000)
    wanted = jax.tree.map(np.float64, jax.jit(exact)(singles, halves))
    near(got[0], wanted[0], 1e-3)
    near(got[1], wanted[1], 0.06)


def test_two_bytes_hold_every_step():
    whole = np.arange(-INT16_LIMIT, INT16_LIMIT + 1, dtype=np.float32)
    x = np.stack([whole, np.full_like(whole, INT16_LIMIT)], 1)
    product = jax.jit(partial(rounded_product, False))
    close(product(x, np.int8([[1], [0]]))[:, 0], whole, 0)


@pytest.mark.parametrize("product", [float_product, int8_product, rounded_product])
def test_a_matrix_that_is_one_of_several(product):
    matrices = (LEVELS, -LEVELS[::-1] // 2)
    if product is float_product:
        matrices = tuple(map(np.float32, matrices))
    x = normal(1, 263)
    got = jax.jit(lambda index: product(False, x, OneOf(matrices, index)))(1)
    near(got, np.float64(x) @ matrices[1], 1e-3)


@pytest.mark.parametrize(("kind", "rows"), [("bfloat16", 1), ("int8", 40), ("activations", 40)])
def test_no_matrix_is_expanded_whole(kind, rows):
    shape = (4096, 512)
    levels = jax.ShapeDtypeStruct(shape, np.int8)
    steps = jax.ShapeDtypeStruct((1, shape[1]), np.float32)
    weight = Int8(levels, steps, np.dtype(np.float32), kind == "activations")
    x = jax.ShapeDtypeStruct((rows, shape[0]), jnp.bfloat16)
    if kind == "bfloat16":
        weight = Plain(jax.ShapeDtypeStruct(shape, jnp.bfloat16))
    with jax.default_device(jax.devices("cpu")[0]), jax.default_matmul_precision("default"):
        program = jax.jit(lambda weight, x: weight.matmul(x)).lower(weight, x).compile(QUICKLY)
    assert program.memory_analysis().temp_size_in_bytes < 2 * shape[0] * shape[1]

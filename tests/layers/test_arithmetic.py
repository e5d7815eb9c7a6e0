"""Arithmetic layers equal NumPy, in values and in gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from tests.support import check_gradient, close, normal, refused, run, same

A, B, V = (normal(*shape, dtype=np.float64) for shape in [(3, 3), (1, 3, 3), (3,)])


IMAGE = normal(2, 5, 6, 2, dtype=np.float64)


UNARY = {
    "index": (lambda x: x[[0, 0, 2]], lambda a: a[[0, 0, 2]], A),
    "slice": (lambda x: x[:, ::-2], lambda a: a[:, ::-2], A),
    "negative": (nk.negative(), np.negative, A),
    "transpose": (nk.transpose(), np.transpose, A),
    "tile": (nk.tile((2, 1, 2)), lambda a: np.tile(a, (2, 1, 2)), A),
    "reshape": (nk.reshape((6, -1)), lambda a: a.reshape(2, 6, 10), IMAGE),
    "sum": (nk.sum(0), lambda a: a.sum(0), A),
    "mean": (nk.mean(None), np.mean, A),
    "max": (nk.max(keepdims=True), lambda a: a.max(-1, keepdims=True), A),
    "std": (nk.std(0, ddof=1), lambda a: a.std(0, ddof=1), A),
    "broadcast": (nk.broadcast_to((2, 3)), lambda a: np.broadcast_to(a, (2, 3)), V),
}


BINARY = {
    "add": (nk.add, np.add, B, V),
    "subtract": (nk.subtract, np.subtract, V, A),
    "multiply": (nk.multiply, np.multiply, A, B),
    "concatenate": (lambda *n: nk.concatenate(n, axis=0), lambda *a: np.vstack(a), A, A * 2),
    "dot": (nk.dot, np.dot, V, V * 2),
    "matrix-matrix": (nk.matmul, np.matmul, B, A),
    "matrix-vector": (nk.matmul, np.matmul, A, V),
    "left-turned": (lambda a, b: nk.matmul(a, b, transpose_a=True), lambda a, b: a.T @ b, A, V),
    "right-turned": (lambda a, b: nk.matmul(a, b, transpose_b=True), lambda a, b: a @ b.T, V, A),
    "both-turned": (
        lambda a, b: nk.matmul(a, b, transpose_a=True, transpose_b=True),
        lambda a, b: a.mT @ b.mT,
        B,
        A,
    ),
}


@pytest.mark.parametrize("name", UNARY | BINARY)
def test_arithmetic_in_a_pipeline_with_each_side_constant(name, x64):
    fragment, reference, *arrays = (UNARY | BINARY)[name]
    for live, x in enumerate(arrays):
        nodes = [nk.constant(array) for array in arrays]
        nodes[live] = nk.input("x", x.shape)  # a fixed shape, as there is no batch axis
        _, predict = nk.build(fragment(*nodes))
        close(predict(nk.ModelState(), x), reference(*arrays), 1e-12)
        check_gradient(lambda x, predict=predict: predict(nk.ModelState(), x), x)


def test_arithmetic_refuses_what_numpy_would_grow_or_jax_would_clamp():
    x = {"a": normal(3, 1), "b": normal(3)}
    with refused("broadcast_to"):
        run(nk.add(nk.input("a", (3, 1)), nk.input("b", (3,))), x)
    with refused("index_0.*out of bounds", IndexError):
        run(nk.input("a")[:, 1], x["a"])


def test_stop_gradient():
    x = nk.input("x")
    _, predict = nk.build(nk.multiply(x, x >> nk.stop_gradient()))
    same(jax.grad(lambda x: predict(nk.ModelState(), x))(jnp.float32(3)), 3)

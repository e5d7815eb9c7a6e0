"""Code that tests a size gets the sizes that the user gave."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit.compiler.independence.proof import is_independent
from tests.export.exports import exported
from tests.support import close, normal

NONE = nk.ModelState()
X = nk.input("x", (None, 4))
STEPS = nk.input("x", (None, None, 4))

# Each gives a factor that is 2 at the size 32, and 1 at 5.
BRANCHES = {
    "equal": lambda n: 2 if n == 32 else 1,
    "unequal": lambda n: 1 if n != 32 else 2,
    "no branch": lambda n: 1 + (n == 32),
    "a float": lambda n: 2 if n == 32.0 else 1,
    "a shape": lambda n: 2 if (n, 4) == (32, 4) else 1,
    "a multiple": lambda n: 2 if 4 * n == 128 else 1,
    "a list": lambda n: 2 if n in [np.int64(32), 64] else 1,
    "NumPy": lambda n: 2 if np.array_equal([n, 4], [32, 4]) else 1,
    "a dict": lambda n: {32: 2}.get(n, 1),
    "a remainder": lambda n: 1 if n % 32 else 2,
    "a difference": lambda n: 1 if n - 32 else 2,
    "divmod": lambda n: 1 if divmod(n, 32)[1] else 2,
}


def doubled(name, axis=0):
    return lambda x: x * BRANCHES[name](x.shape[axis])


@pytest.mark.parametrize("name", BRANCHES)
def test_a_test_of_the_size_proves_nothing_of_that_axis(name):
    x = [jax.ShapeDtypeStruct((3, 5, 4), np.float32)]
    for function in (doubled(name), jax.jit(doubled(name))):
        assert [is_independent(function, x, axis) for axis in (0, 1)] == [False, True]


def harmless(x):
    rows, steps, width = x.shape
    assert x.shape == jnp.tanh(x).shape and rows != 0 and rows != "all" and width == 4
    return x.reshape(rows * steps, width).reshape(x.size // (steps * width), steps, -1)


def test_a_test_with_one_answer_is_harmless(tmp_path):
    before = sys.gettrace()
    assert is_independent(harmless, [jax.ShapeDtypeStruct((3, 5, 4), np.float32)], 0)
    assert exported(tmp_path, STEPS >> nk.fn(harmless), NONE).shapes["x"] == ("batch", "x_1", 4)
    assert sys.gettrace() is before


def test_compile_neither_pads_nor_splits():
    serve = nk.compile(X >> nk.fn(doubled("equal")), NONE, batch_sizes=(32,))
    for rows, factor in [(20, 1), (32, 2), (64, 1)]:
        close(serve(normal(rows, 4)), factor * normal(rows, 4))


def test_fit_and_evaluate_neither_pad_nor_slice(monkeypatch):
    monkeypatch.setattr("nnkit.training.microbatch.SLICE_BYTES", 1)
    model, x = X >> nk.fn(doubled("equal")) >> nk.scale(), normal(40, 4)
    options = {"loss": "mse", "batch_size": 32}
    run = nk.fit(model, (x, x), optimizer=optax.sgd(0), shuffle=False, progress=False, **options)
    expected = (x[:32] ** 2).sum() / x.size
    close(run.history["loss"][0], expected)
    close(nk.evaluate(model, run.state, (x, x), **options)["loss"], expected)


def test_a_loss_gets_the_rows_as_they_are():
    def loss(outputs, targets):
        return doubled("equal")(jnp.square(outputs - targets).mean(-1))

    x = normal(40, 4)
    logs = nk.evaluate(X >> nk.identity(), NONE, (x, 0 * x), loss=loss, batch_size=32)
    close(logs["loss"], (2 * (x[:32] ** 2).sum() + (x[32:] ** 2).sum()) / x.size)

"""Softmax, log-softmax and their derivative rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from nnkit import functional as F
from tests.support import check_gradient, close, normal, refused, same

INF, NAN = np.inf, np.nan
SELF_WEIGHTED_GRADIENT = [0.07232948812851325, 0.9276705118714867]


def self_weighted(x):
    return jnp.dot(x, F.softmax(x))


def test_gradients_at_a_known_point(call, x64):
    x = jnp.array([0.0, 1.0])
    first = call(jax.grad(lambda x: jnp.dot(jnp.array([1.0, 0.0]), F.softmax(x))), x)
    close(first, [0.19661193324148185, -0.19661193324148185], 1e-12)
    close(call(jax.grad(self_weighted), x), SELF_WEIGHTED_GRADIENT, 1e-12)


@pytest.mark.parametrize("function", [F.softmax, F.log_softmax])
@pytest.mark.parametrize("axis", [0, None])
def test_gradient_through_both_factors(function, axis, x64):
    check_gradient(lambda x: jnp.dot(x[:5], function(x[5:], axis)), normal(10, dtype=np.float64))


@pytest.mark.parametrize(
    "call", [pytest.param("eager", marks=pytest.mark.slow), "jit"], indirect=True
)
def test_second_derivatives_and_forward_mode(call, x64):
    x, hessian = jnp.array([0.0, 1.0]), 0.3023661 * np.array([[1, -1], [-1, 1]])
    close(call(jax.hessian(self_weighted), x), hessian, 1e-7)
    close(call(jax.grad(lambda x: jax.grad(self_weighted)(x)[0]), x), hessian[0], 1e-7)
    with nk.forward_mode():
        close(call(jax.jacfwd(self_weighted), x), SELF_WEIGHTED_GRADIENT, 1e-12)


def test_forward_mode_reaches_a_compiled_predict():
    _, predict = nk.build(nk.input("x") >> nk.softmax())
    x = jnp.zeros(2)
    predict(nk.ModelState(), x)
    with nk.forward_mode():
        close(jax.jacfwd(lambda x: predict(nk.ModelState(), x))(x), [[0.25, -0.25], [-0.25, 0.25]])


@pytest.mark.parametrize("function", [F.softmax, F.log_softmax])
def test_the_rule_saves_only_the_output(function):
    y, pull = jax.vjp(function, normal(3, 4))
    same(jax.tree.leaves(pull), [y])


@pytest.mark.parametrize(
    ("x", "where"), [([-INF, -INF], None), ([1.0, NAN], np.array([False, False]))]
)
def test_a_row_with_nothing_in_it(call, x, where):
    x = jnp.array(x)
    same(call(lambda x: F.softmax(x, where=where), x), [0, 0])
    same(call(lambda x: F.log_softmax(x, where=where), x), [-INF, -INF])
    for function in (F.softmax, F.log_softmax):
        same(call(jax.grad(lambda x, f=function: f(x, where=where)[0]), x), [0, 0])


def test_infinity_takes_all_the_mass_and_nan_spreads(call):
    same(call(F.softmax, jnp.array([INF, 0])), [1, 0])
    same(call(F.log_softmax, jnp.array([INF, 0])), [0, -INF])
    assert np.isnan(call(F.softmax, jnp.array([NAN, 0]))).all()


@pytest.mark.parametrize("hidden", [100.0, NAN, INF])
def test_a_hidden_value_reaches_no_gradient(call, hidden):
    first = jax.grad(lambda x: F.softmax(x, where=np.array([True, True, False]))[0])
    close(call(first, jnp.array([1, 1, hidden])), [0.25, -0.25, 0])


@pytest.mark.parametrize("axis", [0, -1, (0, 2), None])
def test_values_on_any_axes(axis):
    x = normal(2, 3, 4)
    expected = np.exp(x) / np.exp(x).sum(axis, keepdims=True)
    both = jax.jit(lambda x: (F.softmax(x, axis), F.log_softmax(x, axis)))
    close(both(x), (expected, np.log(expected)))


def test_integers_and_scalars_become_float32():
    assert F.softmax(np.array([1, 1])).dtype == F.relu(3).dtype == F.tanh(True).dtype == np.float32


def test_bad_arguments():
    with refused("axis 2"):
        F.softmax(normal(2, 3), 2)
    with refused("does not broadcast"):
        F.softmax(normal(3), where=np.ones((2, 3), bool))
    with refused("True means keep", TypeError):
        F.softmax(normal(3), where=np.array([0, 0, -INF]))

"""`elementwise` uses the derivative that it is given, even one with a loop in it."""

import jax
import jax.numpy as jnp

import nnkit as nk
from nnkit import functional as F
from tests.functional.test_recurrent import add_five
from tests.support import same


def test_elementwise_uses_its_derivative_everywhere(call):
    function, x = F.elementwise(jnp.square, add_five), jnp.array([[3.0, 4.0]])
    same(call(jax.grad(function), 3.0), 8)
    same(call(jax.grad(lambda x: function(x).sum()), x), [[8, 9]])
    same(call(lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1], x), [[8, 9]])
    _, predict = nk.build(nk.input("x") >> nk.elementwise(jnp.square, add_five))
    same(predict(nk.ModelState(), x), [[9, 16]])
    same(call(jax.grad(lambda x: predict(nk.ModelState(), x).sum()), x), [[8, 9]])

"""What `init` makes on the host equals, bit for bit, what JAX draws in a program for each leaf."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit import initializers
from nnkit.compiler.draws import BLOCK
from nnkit.compiler.keys import as_key, fold_on_host, host_words
from nnkit.compiler.run_once import run_once
from tests.support import no_compilation, same

X = nk.input("x", (None, 1))


def init_of(shapes, initializer):
    @nk.layer
    def leaves(*, name=None):
        def forward(ctx, x):
            for number, shape in enumerate(shapes):
                ctx.param(f"leaf_{number}", shape, initializer)
            return x

        return forward

    return nk.build(X >> leaves())[0]


@pytest.mark.parametrize(
    "initializer",
    [
        initializers.glorot_uniform(),
        initializers.he_normal(),
        initializers.normal(0.3, 0.1),
        initializers.truncated_normal(),
        initializers.uniform(-0.3, 0.11),
        initializers.full(0.1),
    ],
    ids=repr,
)
def test_the_host_draws_what_jax_does(initializer):
    init = init_of([(3, 3, 7, 11), (37, BLOCK // 30)], initializer)
    in_jax = init_of([(3, 3, 7, 11), (37, BLOCK // 30)], lambda *args: initializer(*args))
    same(init(5), in_jax(5))


def test_a_tied_and_transposed_leaf_is_the_same_under_jit():
    model = nk.input("x", (None, 3)) >> nk.dense(5, name="a") >> nk.dense(3, name="b")
    init = nk.build(nk.tie(model, "a/kernel", "b/kernel", transpose=True))[0]
    same(init(1), jax.jit(init)(jax.random.key(1)))
    same(init(1), jax.jit(lambda: init(1))())


def test_new_shapes_compile_nothing():
    init_of([(2, 2)], "glorot_uniform")(0)
    with no_compilation():
        init_of([(13, 5), (3, 3, 2, 9)], "he_uniform")(1)
        init_of([(17,)], "ones")(2)


@pytest.mark.parametrize("seed", [0, -3, 2**32 - 1])
def test_keys_on_the_host_are_jaxs(seed):
    key = jax.random.key(np.asarray(seed).astype(np.uint32))
    folded = jax.random.fold_in(jax.random.fold_in(key, 7), np.uint32(2**32 - 2))
    words = fold_on_host(host_words(as_key(seed)), np.uint32(7), np.uint32(2**32 - 2))
    same(words, jax.random.key_data(folded))


def test_other_keys_and_settings_are_left_to_jax():
    init = init_of([(4, 3)], "glorot_uniform")
    device = jax.devices()[1]
    assert jax.tree.leaves(init(jax.device_put(jax.random.key(0), device)))[0].devices() == {device}
    with jax.default_device(device):
        assert jax.tree.leaves(init(0))[0].devices() == {device}
    key = jax.random.key(0, impl="rbg")
    same(init(key), jax.jit(init)(key))
    with jax.threefry_partitionable(False):
        same(init(0), jax.jit(init)(jax.random.key(0)))


def test_copies_and_fills_are_not_compiled_and_can_be_donated():
    def first(params, key):
        key = jax.random.fold_in(key, 3)
        return jax.tree.map(jnp.copy, (params, optax.adam(1).init(params), jnp.ones(2, int))), key

    arguments = {"w": jnp.arange(6.0).reshape(2, 3)}, jax.random.key(1)
    with no_compilation():
        got, key = run_once(first)(*arguments)
    wanted, wanted_key = first(*arguments)
    same((got, jax.random.key_data(key)), (wanted, jax.random.key_data(wanted_key)))
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, wanted)
    jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)(got)
    same(arguments[0], wanted[0])


def test_any_other_function_is_compiled():
    x = jnp.arange(3.0)
    same(run_once(lambda x: (2 * x, jnp.zeros(2)))(x), (2 * x, np.zeros(2)))
    same(run_once(lambda x: jnp.broadcast_to(x, (2, 3)))(x), np.array([[0, 1, 2]] * 2))

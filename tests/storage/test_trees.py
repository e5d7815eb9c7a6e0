"""`save_weights` and `load_weights` of any pytree."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit.compiler.sharding import unwrap_key
from tests.support import random_state, refused, same

MODEL = nk.input("x", (None, 2)) >> nk.dense(3) >> nk.batch_norm()
STATE = random_state(MODEL).freeze("batch_norm_0/*")
TREE = {
    "model": STATE,
    "moments": optax.adam(1e-3).init(STATE.params),
    "keys": [jax.random.key(3), jax.random.split(jax.random.key(4, impl="rbg"), 2)],
    "odd": (np.ones((0, 2), jnp.bfloat16), np.array(True), None, np.arange(6, dtype=np.int8)[::2]),
    "numbers": {1: 2, 2: 0.5},
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tree"


@pytest.mark.parametrize(
    "tree", [TREE, np.arange(3.0), STATE, {}], ids=["all", "array", "state", "none"]
)
@pytest.mark.parametrize("abstract", [False, True])
def test_a_round_trip(tree, abstract, path):
    nk.save_weights(path, tree)
    loaded = nk.load_weights(path, jax.eval_shape(lambda: tree) if abstract else tree)
    same(jax.tree.map(unwrap_key, loaded), jax.tree.map(unwrap_key, tree))
    for new, old in zip(jax.tree.leaves(loaded), jax.tree.leaves(tree), strict=True):
        assert new.dtype == getattr(old, "dtype", new.dtype)


def test_one_error_lists_all_that_does_not_fit(path):
    nk.save_weights(
        path, {"a": np.ones(2), "b": np.ones(2, np.int8), "c": 1, "k": jax.random.key(0)}
    )
    listed = (
        r"'d' is missing\s+'a' has shape \(2,\), expected \(3,\)\s+'b' has dtype int8, expected "
        r"bool\s+'c' is not a leaf of this example\s+'k' has dtype key<fry>, expected uint32"
    )
    with refused(listed):
        nk.load_weights(path, {"a": np.ones(3), "b": np.ones(2, bool), "d": 1, "k": np.uint32(0)})


def test_a_tree_and_the_state_of_a_model_are_not_taken_for_each_other(path):
    nk.save_weights(path, STATE.params)
    with refused("holds a pytree, not a model's state"):
        nk.load_weights(path, MODEL)
    nk.save(path, MODEL, STATE)
    with refused("holds one ModelState"):
        nk.load_weights(path, STATE.params)


def test_what_cannot_be_saved(path):
    with refused("'name' is of type str", TypeError):
        nk.save_weights(path, {"name": "mine"})
    with refused("'state' is of type Node", TypeError):
        nk.save_weights(path, MODEL)
    with refused("'a/b' would be taken"):
        nk.save_weights(path, {"a/b": 1, "a": {"b": 2}})
    assert not path.exists()

"""What must hold of each row of the layer table."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from nnkit.graph.analysis import Graph
from tests.support import KEY, check_gradient, close, no_compilation, random_state, refused, same
from tests.table import HOLD_CODE, TABLE, case

every_layer = pytest.mark.parametrize("name", TABLE)


def in_training(model):
    predict = nk.build(model, mode="train")[1]
    return lambda state, x: predict(state, x, key=KEY)


def floats_of(x):
    return {name: a for name, a in x.items() if jnp.issubdtype(a.dtype, jnp.floating)}


def test_the_table_has_every_public_layer():
    homes = ("nnkit.layers", "nnkit.graph.primitives", "nnkit.graph.copying")
    public = {n for n in nk.__all__ if getattr(getattr(nk, n), "__module__", "").startswith(homes)}
    assert public - {"input", "hook"} == {name.partition("-")[0] for name in TABLE}


@every_layer
def test_eager_equals_jit_and_vmap_and_nothing_compiles_twice(name):
    model, x = case(name)
    predict, state = in_training(model), jax.device_put(random_state(model))
    result = predict(state, x)
    with no_compilation():
        predict(result[1], x)
    with jax.disable_jit():
        close(predict(state, x), result)

    other = random_state(model, seed=1), x | {key: -a for key, a in floats_of(x).items()}
    stacked = jax.tree.map(lambda *each: np.stack(each), (state, x), other)
    expected = jax.tree.map(lambda *each: np.stack(each), result, predict(*other))
    close(jax.jit(jax.vmap(predict))(*stacked), expected)


@pytest.mark.parametrize("name", [name for name in TABLE if name != "stop_gradient"])
def test_gradient_matches_finite_differences(name, x64):
    model, x = case(name, np.float64)
    predict, state = in_training(model), random_state(model, dtype=np.float64)

    def output(params, floats):
        return predict(state.replace(params=params), x | floats)[0]

    check_gradient(output, state.params, floats_of(x))


@every_layer
def test_half_precision_keeps_its_dtype_and_stays_near(name):
    model, x = case(name)
    predict, state = in_training(model), random_state(model)

    @jax.jit
    def outputs(state, x):
        results = []
        for dtype in (jnp.float32, jnp.bfloat16, jnp.float16):
            weights, floats = jax.tree.map(lambda a, d=dtype: a.astype(d), (state, floats_of(x)))
            # A model without weights has no dtype to follow, so a weight of one gives it one.
            unit = {"unit": {"scale": jnp.ones(1, dtype)}}
            anchored = (model, nk.constant([1.0]) >> nk.scale(name="unit"))
            y, _ = in_training(anchored)(weights.replace(params=weights.params | unit), x | floats)
            chex.assert_type(jax.tree.leaves(y), dtype)
            results.append(y[0])
        return results

    full, brain, half = outputs(state, x)
    close(full, predict(state, x)[0])
    close(brain, full, 0.15)
    close(half, full, 0.02)


@every_layer
def test_both_directions_lower_for_every_platform(name):
    model, x = case(name)
    predict, state = in_training(model), random_state(model)

    def both(params, floats):
        y, pull = jax.vjp(lambda p, f: predict(state.replace(params=p), x | f)[0], params, floats)
        return y, pull(y)

    platforms = ("cpu", "cuda", "tpu")
    exported = jax.export.export(jax.jit(both), platforms=platforms)(state.params, floats_of(x))
    assert exported.platforms == platforms
    with nk.forward_mode():
        arguments = (state.params, floats_of(x))
        primal, tangent = jax.eval_shape(lambda a: jax.jvp(both, a, a), arguments)
    chex.assert_trees_all_equal_shapes_and_dtypes(primal, tangent)


@every_layer
def test_a_file_gives_the_same_model_back(name, tmp_path):
    model, _ = case(name)
    state = random_state(model)
    if name in HOLD_CODE:
        with refused(f"{name}_0.*@nk.layer.*save_weights", TypeError):
            nk.save(tmp_path / "model", model, state)
        return
    nk.save(tmp_path / "model", model, state)
    loaded, loaded_state = nk.load(tmp_path / "model")
    assert Graph(loaded).signature == Graph(model).signature
    same(loaded_state, state)

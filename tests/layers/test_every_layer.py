"""What must hold of each row of the layer table."""

from functools import cache

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import nnkit as nk
from nnkit.graph.graph import Graph
from tests.compiler.streams import streamed
from tests.layers.table import HOLD_CODE, STREAMS, TABLE, case
from tests.support import (
    KEY,
    close,
    no_compilation,
    normal,
    random_like,
    random_state,
    refused,
    same,
    swept,
)

every_layer = pytest.mark.parametrize("name", TABLE)


def in_training(model):
    predict = nk.build(model, mode="train")[1]
    return lambda state, x: predict(state, x, key=KEY)


def floats_of(x):
    return {name: a for name, a in x.items() if jnp.issubdtype(a.dtype, jnp.floating)}


def floats_as(dtype, tree):
    return jax.tree.map(lambda a: a.astype(dtype) if a.dtype.kind == "f" else a, tree)


def stacked(*trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def entry(index, tree):
    return jax.tree.map(lambda a: np.asarray(a)[index], tree)


def inner_product(first, second):
    return sum(jax.tree.leaves(jax.tree.map(np.vdot, first, second)))


@cache
def prepared(name):
    """A row's model, state and data."""
    model, x = case(name)
    return model, random_state(model), x


def test_the_table_has_every_public_layer():
    homes = (
        "nnkit.layers",
        "nnkit.graph.indexing",
        "nnkit.graph.primitives",
        "nnkit.graph.surgery",
    )
    public = {n for n in nk.__all__ if getattr(getattr(nk, n), "__module__", "").startswith(homes)}
    assert public - {"input", "hook", *"extract insert remove replace tie".split()} == {
        name.partition("-")[0] for name in TABLE
    }


def check_eager_and_second_call(predict, state, x):
    result = predict(jax.device_put(state), x)
    with no_compilation():
        predict(result[1], x)
    with jax.disable_jit():
        close(predict(state, x), result)


def check_half_precision(model, state, x, predict):
    # A model without weights has no dtype to follow, so a weight of one gives it one.
    anchored = in_training((model, nk.constant([1.0]) >> nk.scale(name="unit")))
    with_unit = state.replace(params=state.params | {"unit": {"scale": np.ones(1)}})
    for dtype in (jnp.bfloat16, jnp.float16):
        y, _ = anchored(*floats_as(dtype, (with_unit, x)))
        chex.assert_type(jax.tree.leaves(y), dtype)
        # What rounding alone costs: of the inputs and weights, and then of the result.
        rounded = jax.tree.map(
            lambda a, b: b.astype(a.dtype), *(floats_as(d, (state, x)) for d in (np.float32, dtype))
        )
        leaves = map(jax.tree.leaves, (y[0], predict(*rounded)[0], predict(state, x)[0]))
        for got, from_rounded, exact in zip(*leaves, strict=True):
            rounding = (
                np.abs(from_rounded - exact).max()
                + float(jnp.finfo(dtype).eps) * np.abs(exact).max()
            )
            assert np.abs(np.float32(got) - exact).max() <= 2 * rounding


def check_vmap_and_gradient(name, first, second, results):
    """One mapped program gives the results for two `(state, x)`, and then central differences."""
    # A new model, since JAX remembers the 32-bit form of a NumPy index that it has traced.
    predict = in_training(case(name)[0])
    cotangent = random_like(results[0][0], seed=9, dtype=np.float64)

    @jax.jit
    @jax.vmap
    def mapped(state, x):
        def output(params, floats):
            return predict(state.replace(params=params), x | floats)

        y, pull, updated = jax.vjp(output, state.params, floats_of(x), has_aux=True)
        return (y, updated), pull(cotangent)

    state, x = floats_as(np.float64, first)
    variables = (state.params, floats_of(x))
    direction = random_like(variables, seed=7)

    def moved(step):
        params, floats = jax.tree.map(lambda a, d: a + step * d, variables, direction)
        return state.replace(params=params), x | floats

    with jax.enable_x64(True):
        mapped_results, gradients = mapped(*floats_as(np.float64, stacked(first, second)))
        (outputs, _), _ = mapped(*stacked(moved(1e-6), moved(-1e-6)))
    close(mapped_results, stacked(*results))
    gradient = entry(0, gradients)
    chex.assert_trees_all_equal_shapes_and_dtypes(gradient, variables)
    ahead, behind = (inner_product(entry(side, outputs), cotangent) for side in (0, 1))
    slope = (ahead - behind) / 2e-6 if name != "stop_gradient" else 0
    close(np.float64(inner_product(gradient, direction)), slope, 1e-6)


@every_layer
def test_every_way_to_run_agrees_with_jit(name):
    """Eagerly, in half precision, mapped and differentiated: one test, to share what it compiles."""
    model, state, x = prepared(name)
    predict = in_training(model)
    check_eager_and_second_call(predict, state, x)

    y, _ = predict(state, x)
    chex.assert_type(jax.tree.leaves(y), np.float32)
    check_half_precision(model, state, x, predict)

    other = random_state(model, seed=1), x | {key: -a for key, a in floats_of(x).items()}
    check_vmap_and_gradient(name, (state, x), other, [predict(state, x), predict(*other)])


@pytest.mark.slow
@every_layer
def test_both_directions_lower_for_every_platform(name):
    model, state, x = prepared(name)
    predict = in_training(model)

    @jax.jit
    def both(params, floats):
        y, pull = jax.vjp(lambda p, f: predict(state.replace(params=p), x | f)[0], params, floats)
        return y, pull(y)

    platforms = ("cpu", "cuda", "tpu")
    exported = jax.export.export(both, platforms=platforms)(state.params, floats_of(x))
    assert exported.platforms == platforms
    with nk.forward_mode():
        arguments = (state.params, floats_of(x))
        primal, tangent = jax.eval_shape(lambda a: jax.jvp(both, a, a), arguments)
    chex.assert_trees_all_equal_shapes_and_dtypes(primal, tangent)


@every_layer
def test_a_file_gives_the_same_model_back(name, tmp_path):
    model, state, _ = prepared(name)
    if name in HOLD_CODE:
        with refused(f"{name}_0.*@nk.layer.*save_weights", TypeError):
            nk.save(tmp_path / "model", model, state)
        return
    nk.save(tmp_path / "model", model, state)
    loaded, loaded_state = nk.load(tmp_path / "model")
    assert Graph(loaded).signature == Graph(model).signature
    same(loaded_state, state)


@pytest.mark.parametrize(
    "name", [name for name in TABLE if name not in ("cond", "fallback", "subtract", "broadcast_to")]
)
def test_random_chunks_equal_predict_or_the_stream_is_refused(name):
    fragment, *_ = TABLE[name]
    x = case(name)[1]
    if all(a.ndim < 3 and a.dtype.kind == "f" for a in x.values()):  # vectors get a time axis
        x = {key: normal(3, 5, *a.shape[1:], seed=int(key[1])) for key, a in x.items()}
    dtypes = {key: a.dtype if a.dtype.kind in "bi" else None for key, a in x.items()}
    model = fragment(*(nk.input(key, a.shape, dtypes[key]) for key, a in x.items()))
    model = model[0] if name in ("lstm", "scan") else model  # without the final state
    state = random_state(model, x)
    if name not in STREAMS:
        with refused("cannot stream"):
            nk.stream(model)[0](state, 3, 8)
        return
    close(streamed(model, state, x, (2,), max_length=8), nk.build(model)[1](state, x), 1e-4)


# Their reverse rules give way to forward mode only inside `nk.forward_mode()`.
REVERSE_ONLY = (
    "softmax log_softmax conv conv_transpose depthwise_conv separable_conv max_pool blur_pool rnn "
    "lstm gru conv_lstm attention moe pad-infinite bidirectional"
).split()


FORWARD = [name for name in TABLE if {name, name.partition("-")[0]}.isdisjoint(REVERSE_ONLY)]


@pytest.mark.slow
@pytest.mark.parametrize("name", swept(FORWARD, FORWARD[::4]))
def test_a_bare_jvp_is_the_transpose_of_the_gradient(name):
    model, state, x = prepared(name)
    predict = in_training(model)
    variables = (state.params, floats_of(x))
    direction = random_like(variables, seed=7)

    def output(params, floats):
        return predict(state.replace(params=params), x | floats)[0]

    @jax.jit
    def both(variables, direction):
        y, tangent = jax.jvp(output, variables, direction)
        return y, tangent, jax.vjp(output, *variables)[1](y)

    y, tangent, gradient = both(variables, direction)
    close(np.float32(inner_product(tangent, y)), inner_product(gradient, direction), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", "batch_norm layer_norm group_norm conv depthwise_conv resize adaptive_max_pool".split()
)
def test_gradients_under_shard_map_sum_those_of_the_shards(name):
    model, state, x = prepared(name)
    predict = in_training(model)
    shards = [x, {key: 1 - a for key, a in x.items()}]

    def loss(params, x):
        return jnp.sin(predict(state.replace(params=params), x)[0]).sum()

    def of_a_shard(params, x):
        return jax.grad(loss, (0, 1))(params, jax.tree.map(lambda a: a[0], x))

    mesh = Mesh(jax.devices("cpu")[:2], ("data",))
    specs = (P(), P("data"))
    mapped = jax.shard_map(of_a_shard, mesh=mesh, in_specs=specs, out_specs=specs)
    got = jax.jit(mapped)(state.params, stacked(*shards))
    gradient = jax.jit(jax.grad(loss, (0, 1)))
    to_params, to_x = zip(*(gradient(state.params, shard) for shard in shards), strict=True)
    summed = jax.tree.map(np.add, *to_params)
    close(got, (summed, jax.tree.map(lambda *a: np.concatenate(a), *to_x)), 1e-4)

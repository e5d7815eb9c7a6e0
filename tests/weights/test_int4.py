"""Weights in four bits. Expected values come from unpacking the leaves with NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec
from safetensors import safe_open

import nnkit as nk
from nnkit import models
from nnkit.compiler.state import all_leaves, from_leaves
from nnkit.weights.int4 import MAX_ERROR, Int4, Int4Format
from tests.support import (
    ROOT,
    close,
    labels,
    normal,
    random_like,
    random_state,
    refused,
    same,
    swept,
)

BASE = models.llama(vocab_size=31, width=32, depth=1, heads=4, hidden=40, tied=True)
STATE, IDS = random_state(BASE), labels(31, 8, 6)
GOLDEN = ROOT / "tests" / "golden" / "format-3" / "int4"


def unpacked(words, steps):
    """The stored matrix, as docs/format.md describes it."""
    words, steps = np.asarray(words), np.asarray(steps).astype(np.float32)
    rows = [(words[..., row // 8, :] >> 4 * (row % 8)) % 16 for row in range(8 * words.shape[-2])]
    levels = np.stack(rows, -2).astype(np.float32) - 8
    return levels * steps.repeat(len(rows) // steps.shape[-2], -2)


def as_floats(state):
    """The state of the float model that a quantized one stands for."""
    leaves = all_leaves(state)
    for path in [path for path, (_, leaf) in leaves.items() if leaf.dtype in (np.uint32, np.int8)]:
        stored, by_row = leaves[path][1], path + "_row_step" in leaves
        steps = leaves.pop(path + ("_row_step" if by_row else "_step"))[1]
        matrix = (
            unpacked(stored, steps) if stored.dtype == np.uint32 else np.float32(stored) * steps
        )
        leaves[path] = "frozen", matrix.mT if by_row else matrix
    return from_leaves(leaves, ())


def output(model, state, x=IDS):
    return nk.build(model)[1](state, x)


def adapted(model, state, where="*"):
    model, state = models.lora(model, state, where, rank=2)
    return model, state.replace(params=random_like(state.params, scale=0.05))


@pytest.fixture(scope="module")
def small():
    return models.quantize(BASE, STATE, bits=4)


def test_four_bits_are_the_model_with_rounded_weights(small):
    model, state = small
    shapes = {path: (leaf.shape, leaf.dtype) for path, (_, leaf) in all_leaves(state).items()}
    assert shapes["blocks/0/mlp/up_kernel"] == ((4, 40), np.uint32)
    assert shapes["blocks/0/mlp/up_kernel_step"] == ((1, 40), np.float32)
    assert shapes["blocks/0/mlp/down_kernel"] == ((40, 32), np.int8)  # 32 does not divide 40
    assert shapes["tokens/table"] == ((4, 31), np.uint32)
    close(output(model, state), output(BASE, as_floats(state)), 1e-4)
    with refused("only from models.quantize"):
        nk.build(model)[0](0)


@pytest.mark.parametrize("group_size", swept([8, 32, 256], [32]))
@pytest.mark.parametrize("columns", swept([1, 300, 4099], [300]))
def test_rounding_is_closer_than_with_the_peak_at_minus_eight(group_size, columns):
    matrix = normal(512, columns)
    words, steps = Int4Format(group_size).store(matrix).values()
    errors = np.abs(unpacked(words, steps) - matrix)
    assert (errors <= MAX_ERROR * np.abs(steps).repeat(group_size, 0)).all()
    groups = matrix.reshape(-1, group_size, columns)
    plain = np.take_along_axis(groups, np.abs(groups).argmax(1, keepdims=True), 1) / -8
    plain_errors = np.clip(np.round(groups / plain), -8, 7) * plain - groups
    assert np.square(errors).sum() < np.square(plain_errors).sum() * (1.05 if columns == 1 else 1)


def test_levels_zeros_and_any_scale_are_kept_and_nan_is_not_hidden():
    levels = np.float32(labels(16, 32, 300) - 8)
    levels[0] = -8
    matrix = np.vstack([levels * 1e-25, levels * -1e25, levels * 0, levels] * 4)
    matrix[-1, 0] = np.nan
    got = unpacked(*Int4Format(32).store(matrix).values())
    np.testing.assert_allclose(got[:-32], matrix[:-32], 1e-5)
    assert np.isnan(got[-1, 0])


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_interface_of_a_weight(is_transposed):
    words, steps = labels(2**31, 4, 5).astype(np.uint32) * 3, normal(2, 5)
    weight = Int4(jnp.asarray(words), jnp.asarray(steps), np.dtype(np.float32), is_transposed)
    matrix = unpacked(words, steps).T if is_transposed else unpacked(words, steps)
    x, bias, ids = normal(2, 3, len(matrix)), normal(matrix.shape[1]), labels(len(matrix), 2, 9)

    @jax.jit
    def uses(weight, ids):
        gradient = jax.grad(lambda x: weight.matmul(x).sum())(x[0, 0])
        return weight.matmul(x, bias), gradient, weight.rows(ids), weight.transposed().dense()

    assert weight.shape == matrix.shape
    close(uses(weight, ids), (x @ matrix + bias, matrix.sum(1), matrix[ids], matrix.T), 1e-4)
    assert np.isnan(uses(weight, np.full_like(ids, len(matrix)))[2]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 3}, "bits must be 8 or 4"),
        ({"bits": 4, "group_size": 24}, "group_size must be one of .*8.*256"),
        ({"bits": 4, "group_size": 0}, "group_size"),
        ({"group_size": 32}, "Pass bits=4"),
        ({"bits": 4, "activations": True}, "a form of int8"),
    ],
)
def test_options_that_are_not_supported(options, message):
    with refused(message):
        models.quantize(BASE, STATE, **options)


def test_four_bits_stay_four_bits(small):
    for options in ({"bits": 4}, {}):
        model, state = models.quantize(*small, **options)
        assert model == small[0]
        same(state, small[1])


@pytest.mark.sweep
def test_other_formats_are_converted():
    for start in (models.quantize(BASE, STATE), models.quantize(BASE, STATE, bits=4)):
        got = models.quantize(*start, bits=4, group_size=8)
        wanted = models.quantize(BASE, as_floats(start[1]).unfreeze("*"), bits=4, group_size=8)
        assert got[0] == wanted[0]
        close(as_floats(got[1]), as_floats(wanted[1]))


def test_a_file_has_format_3(small, tmp_path):
    nk.save(tmp_path / "model", *small)
    with safe_open(tmp_path / "model", "numpy") as file:
        assert file.metadata()["nnkit.format"] == "3"
    model, state = nk.load(tmp_path / "model")
    assert model == small[0]
    same(state, small[1])


def test_the_golden_file_opens():
    """It has a tied table, an adapter and a matrix in int8, with the outputs of their floats."""
    with np.load(GOLDEN.with_suffix(".npz")) as file:
        got = output(*nk.load(GOLDEN.with_suffix(".safetensors")), file["ids"])
        close(got, file["outputs"], 1e-4)


def test_summary_counts_weights_and_not_words():
    model = nk.input("x", (None, 64)) >> nk.dense(31, use_bias=False)
    table = str(nk.summary(*models.quantize(model, random_state(model), bits=4)))
    assert f"{64 * 31:,}" in table


@pytest.mark.slow
def test_lora_trains_as_on_the_floats_and_merges_into_floats(small):
    options = {"loss": "cross_entropy", "optimizer": optax.sgd(0.01), "progress": False}
    where = ["*/mlp", "tokens"]
    pairs = adapted(*small, where), adapted(BASE, as_floats(small[1]), where)
    got, wanted = (nk.fit(m, (IDS, IDS[:, ::-1]), state=s, epochs=3, **options) for m, s in pairs)
    close(got.state.params, wanted.state.params, 1e-4)
    model, state = models.merge_lora(pairs[0][0], got.state)
    assert state.frozen["tokens"]["table"].dtype == np.float32
    assert state.buffers["blocks/0/attention"]["key_kernel"].dtype == np.uint32
    close(output(model, state), output(pairs[1][0], wanted.state), 1e-3)


@pytest.mark.parametrize("width", swept([128, 512], [512]))
def test_a_gradient_keeps_no_matrix_of_floats(width):
    words = jax.ShapeDtypeStruct((width // 8, width), np.uint32)
    steps = jax.ShapeDtypeStruct((width // 32, width), np.float32)

    def loss(x, weights):
        for weight in weights:
            x = jnp.tanh(weight.matmul(x))
        return x.sum()

    weights = [Int4(words, steps, np.dtype(np.float32))] * 6
    kept = jax.eval_shape(lambda *args: jax.vjp(loss, *args)[1], normal(4, width), weights)
    assert all(leaf.size < width**2 for leaf in jax.tree.leaves(kept))
    if width > 256:  # XLA may unpack small ones ahead
        with jax.default_device(jax.devices("cpu")[0]):
            program = jax.jit(jax.grad(loss)).lower(normal(4, width), weights).compile()
        assert program.memory_analysis().temp_size_in_bytes < 4 * width**2


@pytest.mark.parametrize("dtype", swept(["float32", "bfloat16"], ["float32"]))
def test_adapters_know_their_base_in_four_bits(dtype, tmp_path):
    floats = BASE, jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), STATE)
    states = [adapted(*pair)[1] for pair in (floats, models.quantize(*floats, bits=4))]
    other = STATE.params | {"tokens": random_like(STATE.params["tokens"], 1, scale=0.5)}
    stranger = adapted(*models.quantize(BASE, STATE.replace(params=other), bits=4))[1]
    for saved, given in (states, states[::-1]):
        models.save_adapters(tmp_path / "adapters", saved)
        same(models.load_adapters(tmp_path / "adapters", given).params, saved.params)
        with refused("other values of the frozen leaves 'tokens/table'"):
            models.load_adapters(tmp_path / "adapters", stranger)


LAYERS = {
    "moe": lambda: nk.moe(3, 16),
    "gru": lambda: nk.gru(16),
    "attention": lambda: nk.attention(2),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_its_gradient(name):
    base, x = nk.input("x", (None, 5, 16)) >> LAYERS[name](), normal(2, 5, 16)
    model, state = models.quantize(base, random_state(base), bits=4, group_size=8)
    assert np.int8 not in [leaf.dtype for leaf in jax.tree.leaves(state)]

    def results(model, state):
        return jax.jit(jax.value_and_grad(lambda x: jnp.sin(output(model, state, x)).sum()))(x)

    close(results(model, state), results(base, as_floats(state)), 1e-3)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision(dtype):
    base, x = models.mlp(512, [256], 3), normal(2, 512)
    start = jax.tree.map(lambda leaf: leaf.astype(dtype), nk.build(base)[0](0))
    model, state = models.quantize(base, start, bits=4)
    assert state.buffers["dense_0"]["kernel_step"].dtype == dtype
    close(
        output(model, state, x), output(base, jax.tree.map(np.float32, as_floats(state)), x), 0.03
    )


@pytest.mark.sweep
@pytest.mark.parametrize("rules", [None, PartitionSpec("data"), PartitionSpec(None, "data")])
def test_sharded_training(rules):
    base, data = models.mlp(512, [512], 8), (normal(16, 512), labels(8, 16))
    model, state = adapted(*models.quantize(base, nk.build(base)[0](0), bits=4))
    mesh = Mesh(np.array(jax.devices()), ("data",))
    options = {"loss": "cross_entropy", "optimizer": optax.sgd(0.1), "progress": False}
    sharding = "fsdp" if rules is None else (mesh, {"*/kernel": rules, "*/kernel_step": rules})
    got, wanted = (
        nk.fit(model, data, state=state, epochs=2, sharding=each, **options).state
        for each in (sharding, None)
    )
    close(got.params, wanted.params, 1e-4)

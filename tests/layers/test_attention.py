"""Attention's options, against the formula in NumPy."""

import pickle
from types import MappingProxyType

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit import functional as F
from nnkit.compiler.independence.rows import Rows, analyze_rows
from nnkit.compiler.programs import Program
from nnkit.graph.graph import Graph
from tests.support import close, labels, no_compilation, normal, random_state, refused, run, same

X = nk.input("x", (None, None, 8))


def softmax(scores):
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def turned(heads, positions):
    """With base 100, as complex numbers."""
    pairs = heads[..., :2] + 1j * heads[..., 2:]
    pairs = pairs * np.exp(1j * positions[:, :, None, None] / [1, 10])
    return np.concatenate([pairs.real, pairs.imag], -1)


@pytest.mark.parametrize("causal", [False, True])
def test_all_options_at_once_follow_the_formula(causal):
    options = {"causal": causal, "window": 3, "scale": 0.7, "softcap": 1.2, "qk_norm": 0.1}
    attend = nk.attention(2, **options, rope=100, use_bias=["value", "query"], return_weights=True)
    data = {"x": normal(2, 7, 8), "bias": normal(2, 1, 7, 7), "at": labels(20, 2, 7)}
    model = attend(X, bias=nk.input("bias"), positions=nk.input("at", dtype="int32"))
    state = random_state(model, data)
    leaves = state.params["attention_0"]
    assert sorted(leaf for leaf in leaves if "bias" in leaf) == ["query_bias", "value_bias"]

    def heads(part):
        y = (data["x"] @ leaves[f"{part}_kernel"] + leaves.get(f"{part}_bias", 0)).reshape(
            2, 7, 2, 4
        )
        if part == "value":
            return y
        normed = y / np.sqrt(np.square(y).mean(-1, keepdims=True) + 0.1) * leaves[f"{part}_scale"]
        return turned(normed, data["at"])

    scores = 1.2 * np.tanh(0.7 * np.einsum("bqhd,bkhd->bhqk", heads("query"), heads("key")) / 1.2)
    behind = np.arange(7)[:, None] - np.arange(7)
    seen = (np.abs(behind) < 3) & (behind >= 0 if causal else True)
    weights = softmax(np.where(seen, scores + data["bias"], -np.inf))
    mixed = np.einsum("bhqk,bkhd->bqhd", weights, heads("value")).reshape(2, 7, 8)
    close(nk.build(model)[1](state, data), (mixed @ leaves["output_kernel"], weights))


@pytest.mark.parametrize("length", [6, 300])
def test_a_nan_reaches_only_the_windows_that_hold_it(length):
    x = normal(1, length, 1, 4)
    value = x.copy()
    value[0, 3] = np.nan
    y = jax.jit(lambda x, value: F.attention(x, x, value, window=2))(x, value)
    same(np.flatnonzero(np.isnan(y).any((0, 2, 3))), [2, 3, 4])


def test_a_bias_of_minus_infinity_hides_keys():
    x, keep = normal(2, 3, 1, 4), np.array([[True, False, True], [False] * 3])
    bias = np.where(keep, 0, -np.inf)[:, None, None].astype(np.float32)
    both = jax.jit(jax.value_and_grad(lambda x, given: F.attention(x, x, x, **given).sum()))
    close(both(x, {"bias": bias}), both(x, {"mask": keep}))


def test_a_window_takes_memory_and_products_linear_in_the_length():
    def gradient(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 16), np.float32)
        return jax.jit(jax.grad(lambda x: F.attention(x, x, x, window=50).sum())).lower(x)

    def products(lowered):
        """Their shapes. They lie in loops with one turn for each block of queries."""
        return [
            line.rpartition(":")[2] for line in lowered.as_text().splitlines() if "dot_" in line
        ]

    short, long = gradient(1024), gradient(8192)
    assert products(short) == products(long) != []
    sizes = [lowered.compile().memory_analysis().temp_size_in_bytes for lowered in (short, long)]
    assert sizes[1] < 9 * sizes[0]


def test_options_in_any_spelling_make_one_model_that_saves_and_pickles(tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}
    older = {"rope_theta": 50, "factor": np.float32(2), "type": "linear", "beta_fast": None}
    model = X >> nk.attention(2, rope=rope, use_bias=("query", "output"))
    other = X >> nk.attention(2, rope=MappingProxyType(older), use_bias={"output", "query"})
    nk.save(tmp_path / "model", other, random_state(other))
    assert model == other == nk.load(tmp_path / "model")[0] == pickle.loads(pickle.dumps(other))


@pytest.mark.parametrize(
    ("options", "message", "kind"),
    [
        ({"window": 0}, "window must be", ValueError),
        ({"softcap": 0}, "softcap must be", ValueError),
        ({"scale": "1"}, "scale must be", ValueError),
        ({"qk_norm": "rms"}, "qk_norm must be", ValueError),
        ({"use_bias": "query"}, "use_bias must be", TypeError),
        ({"use_bias": {"key": False}}, "use_bias must be", TypeError),
        ({"use_bias": ["queries"]}, "'queries'.*query", ValueError),
        ({"rope": {"rope_type": "dynamic", "factor": 2}}, "rope_type 'dynamic'", ValueError),
        ({"rope": {"factor": 2}}, "'default' has no key 'factor'", ValueError),
        ({"rope": {"rope_type": "yarn", "factor": 2}}, "needs.*original_max", ValueError),
        ({"rope": {"rope_theta": -1}}, "rope_theta must be", ValueError),
        ({"rope": {"partial_rotary_factor": 0.5}, "head_size": 6}, "3 channels of 6", ValueError),
    ],
)
def test_bad_options(options, message, kind):
    with refused(message, kind):
        nk.attention(2, **options)


@pytest.mark.parametrize(
    ("rope", "argument", "value", "message", "kind"),
    [
        (False, "bias", np.ones((3, 3)), "Expected a bias of shape", ValueError),
        (False, "bias", np.ones((1, 1, 3, 3), bool), "use mask=", TypeError),
        (False, "positions", [[0, 1, 2]], "needs a layer with rope", ValueError),
        (True, "positions", [[0.0, 1, 2]], "positions must be integers", TypeError),
        (True, "positions", [0, 1, 2], "Expected positions of shape", ValueError),
    ],
)
def test_bad_arguments(rope, argument, value, message, kind):
    model = nk.attention(2, rope=rope)(X, **{argument: nk.constant(value)})
    with refused(message, kind):
        run(model, normal(3, 3, 8))


def test_buckets_are_exact_nearby_and_widen_by_a_factor():
    def buckets(causal):
        table = np.arange(8)[:, None]
        return F.relative_position_bias(np.ones((1, 21, 1)), table, max_distance=16, causal=causal)

    # Four exact ones, then edges at 4 * 4 ** (i / 4); two ways, two exact and an edge at 2 * 8 ** 0.5.
    same(buckets(True)[0, 0, 20, ::-1], np.repeat(np.arange(8), [1, 1, 1, 1, 2, 2, 4, 9]))
    same(buckets(True)[0, 0, 0], np.zeros(21))
    same(buckets(False)[0, 0, 20, ::-1], np.repeat(np.arange(4), [1, 1, 4, 15]))
    same(buckets(False)[0, 0, 0], np.repeat([0, 5, 6, 7], [1, 1, 4, 15]))
    with refused("max_distance must be an integer of at least 9"):
        nk.relative_position_bias(2, max_distance=8)


def test_one_bias_for_all_rows_lets_batches_be_padded_and_cut():
    block = nk.residual(nk.attention(2).using(bias=X >> nk.relative_position_bias(2)))
    model, x, y = X >> nk.repeat(2, block), normal(5, 3, 8), normal(5, 3, 8, seed=1)
    state = random_state(model)
    assert analyze_rows(Program(Graph(model)), state, {"x": x}, True).rows == Rows.INDEPENDENT
    predict, serve = nk.build(model)[1], nk.compile(model, state, batch_sizes=[2])
    expected = predict(state, x)
    serve(x[:2])
    with no_compilation():
        close(serve(x), expected)

    def loss(params):
        return jnp.square(predict(state.replace(params=params), x) - y).mean()

    trained = nk.fit(
        model,
        (x, y),
        loss="mse",
        optimizer=optax.sgd(0.1),
        state=state,
        batch_size=8,
        progress=False,
    )
    gradient = jax.jit(jax.grad(loss))(state.params)
    close(
        trained.state.params, jax.tree.map(lambda a, g: a - 0.1 * g, state.params, gradient), 1e-4
    )

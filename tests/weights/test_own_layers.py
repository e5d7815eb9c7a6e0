"""What a user's layer asks for with `ctx.weight` takes every format, as a built-in layer's does."""

import numpy as np
import optax
import pytest

import nnkit as nk
from nnkit import models
from tests.support import close, labels, normal, random_like, random_state, refused, same

X = normal(5, 3, 4)


@nk.layer
def mixed(units, *, name=None):
    """A weight of its own, a matrix that is only a parameter, and a weight through `ctx.call`."""

    def forward(ctx, x):
        weight = ctx.weight("own", (x.shape[-1], units), "glorot_uniform")
        assert isinstance(weight, nk.Weight) and weight.shape == (x.shape[-1], units)
        y = weight.matmul(x) @ ctx.param("kept", (units, units), "glorot_uniform")
        return ctx.call(nk.tanh() >> nk.dense(2, use_bias=False), y, name="inner")

    return forward


@nk.layer
def pair(*, name=None):
    def forward(ctx, xs):
        assert isinstance(xs, tuple)  # which only a trace of the whole model gives it
        return ctx.weight("w", (4, 2), "ones").matmul(xs[0])

    return forward


def formula(own, kept, inner):
    return np.tanh(X @ own @ kept) @ inner


def leaves_of(state):
    own, inner = state.params["mixed_0"], state.params["mixed_0/inner/dense_0"]
    return own["own"], own["kept"], inner["kernel"]


def predicted(model, state, x=X, **options):
    return nk.build(model, **options)[1](state, x)


@pytest.mark.parametrize("shape", [(None, None, 4), None])
def test_lora_reaches_each_weight_and_no_parameter(shape):
    model = nk.input("x", shape) >> mixed(6)
    plain = random_state(model, X)
    own, kept, inner = leaves_of(plain)
    model, state = models.lora(model, plain, "*", rank=2, alpha=3)
    state = state.replace(params=random_like(state.params))
    first, second = state.params["mixed_0"], state.params["mixed_0/inner/dense_0"]
    assert (len(first), len(second), len(state.params)) == (2, 2, 2)
    own = own + 1.5 * first["own_lora_down"] @ first["own_lora_up"]
    inner = inner + 1.5 * second["kernel_lora_down"] @ second["kernel_lora_up"]
    close(predicted(model, state), formula(own, kept, inner), 1e-4)
    close(predicted(*models.merge_lora(model, state)), formula(own, kept, inner), 1e-4)


def test_quantized_weights_are_int8_and_survive_a_file(tmp_path):
    model = nk.input("x", (None, None, 4)) >> mixed(6)
    plain = random_state(model)
    own, kept, inner = leaves_of(plain)
    nk.save(tmp_path / "model", *models.quantize(model, plain))
    model, state = nk.load(tmp_path / "model")
    assert state.buffers["mixed_0"]["own"].dtype == np.int8
    assert list(state.params["mixed_0"]) == ["kept"]

    def rounded(matrix):
        step = np.abs(matrix).max(0) / 127
        return np.round(matrix / step) * step

    close(predicted(model, state), formula(rounded(own), kept, rounded(inner)), 1e-4)


def test_norms_and_ties():
    model = nk.input("x", (None, None, 4)) >> mixed(6)
    plain = random_state(model)
    own, kept, inner = leaves_of(plain)
    own, inner = (matrix / np.linalg.norm(matrix, 2) for matrix in (own, inner))
    close(predicted(*models.spectral_norm(model, plain, "*")), formula(own, kept, inner), 1e-4)

    model = nk.input("ids") >> nk.embedding(6, 4) >> mixed(6)
    model = nk.tie(model, "mixed_0/own", "embedding_0/table", transpose=True)
    ids = labels(6, 5, 3)
    model, state = models.lora(model, random_state(model, ids), "embedding_0", rank=1, alpha=1)
    state = state.replace(params=random_like(state.params))
    table = state.frozen["embedding_0"]["table"] + np.matmul(*state.params["embedding_0"].values())
    hidden = np.tanh(table[ids] @ table.T @ state.frozen["mixed_0"]["kept"])
    expected = hidden @ state.frozen["mixed_0/inner/dense_0"]["kernel"]
    close(predicted(model, state, ids), expected, 1e-4)


def test_a_layer_that_cannot_be_traced_alone_needs_declared_shapes():
    declared, free = (
        nk.input("x", shape) >> nk.fn(lambda x: (x, x)) >> pair() for shape in [(None, 3, 4), None]
    )
    state = random_state(declared)
    assert models.quantize(declared, state)[1].buffers["pair_0"]["w"].dtype == np.int8
    with refused("'pair_0/w'.*Declare the shapes"):
        models.quantize(free, state)


@pytest.mark.parametrize("cell", [nk.rnn, nk.lstm, nk.gru])
def test_recurrent_layers_take_lora_and_int8(cell):
    model = nk.input("x") >> cell(3, name="cell")
    plain = random_state(model, X)
    adapted, state = models.lora(model, plain, "cell/recurrent_kernel", rank=2, alpha=2)
    state = state.replace(params=random_like(state.params))
    leaves = dict(plain.params["cell"])
    leaves["recurrent_kernel"] = leaves["recurrent_kernel"] + np.matmul(
        *state.params["cell"].values()
    )
    close(predicted(adapted, state), predicted(model, nk.ModelState({"cell": leaves})), 1e-4)
    small, state = models.quantize(model, plain)
    assert {
        state.buffers["cell"][name].dtype.name for name in ("input_kernel", "recurrent_kernel")
    } == {"int8"}
    close(predicted(small, state), predicted(model, plain), 0.03)


@nk.layer
def decayed(*, name=None):
    def forward(ctx, x):
        decay = ctx.param("decay", (), nk.initializers.full(0.999), dtype="float32")
        return (decay**1000 * x.astype(decay.dtype)).astype(x.dtype)

    return forward


def test_a_parameter_keeps_its_dtype_at_any_precision():
    """In bfloat16, 0.999 is 1."""
    model, ones = nk.input("x", (None, 1)) >> decayed(), np.ones((2, 1), np.float32)
    state, expected = nk.build(model)[0](0), 0.999**1000 * ones
    close(predicted(model, state, ones, precision="bfloat16"), expected, 2**-8)
    close(nk.compile(model, state, precision="bfloat16")(ones), expected, 2**-8)
    run = nk.fit(
        model,
        (ones, ones),
        loss="mse",
        optimizer=optax.sgd(0),
        precision="bfloat16",
        epochs=1,
        progress=False,
    )
    close(np.float32(run.history["loss"][0]), (1 - 0.999**1000) ** 2, 2**-7)
    same(run.state.params, state.params)

"""LoRA's dropout: on the adapter's input, in training only."""

import jax
import numpy as np
import optax
import pytest
import safetensors

import nnkit as nk
from nnkit import models
from nnkit.compiler.independence.rows import Rows, analyze_rows
from nnkit.compiler.programs import Program
from nnkit.graph.graph import Graph
from nnkit.training.objective import fused_head
from tests.support import close, labels, normal, random_like, random_state, refused, same, swept

KEY = jax.random.key(0)
LLAMA = models.llama(vocab_size=2048, width=8, depth=1, heads=2, hidden=8, tied=True)


def with_identity(layer, x, **options):
    """A layer whose base gives `10 x`, and whose adapter gives its own input."""
    model = nk.input("x", (None, *x.shape[1:])) >> layer
    model, state = models.lora(model, random_state(model), "it", rank=8, alpha=8, **options)
    frozen = jax.tree.map(lambda a: 10 * np.eye(8, dtype="f").reshape(a.shape), state.frozen)
    params = jax.tree.map(lambda a: np.eye(8, dtype="f").reshape(a.shape), state.params)
    return model, state.replace(params=params, frozen=frozen)


def trained_output(model, state, x, key=KEY):
    return np.asarray(nk.build(model, mode="train")[1](state, x, key=key)[0])


def adapted(base, **options):
    model, state = models.lora(base, random_state(base), "*", rank=2, **options)
    return model, state.replace(params=random_like(state.params, scale=0.2))


@pytest.mark.parametrize(
    "layer", [nk.dense(8, use_bias=False, name="it"), nk.conv(8, 1, use_bias=False, name="it")]
)
def test_only_the_adapter_loses_inputs(layer):
    x = np.abs(normal(50, 10, 8)) + 1
    model, state = with_identity(layer, x, dropout=0.25)
    close(nk.build(model)[1](state, x), 11 * x)
    close(nk.compile(model, state)(x), 11 * x)
    kept = (trained_output(model, state, x) / x - 10) * 0.75
    close(kept, kept > 0.5, 1e-4)
    assert (
        abs(kept.mean() - 0.75) < 0.03 and len(np.unique(kept.reshape(50, -1) > 0.5, axis=0)) == 50
    )


def test_a_lookup_has_no_dropout():
    model, state = adapted(nk.input("ids", (None, 3)) >> nk.embedding(9, 4), dropout=0.5)
    ids = labels(9, 5, 3)
    close(trained_output(model, state, ids), nk.build(model)[1](state, ids))


@pytest.mark.parametrize("kind", swept(["gru", "moe", "depthwise_conv", "repeat"], []))
def test_other_layers_drop_and_have_gradients(kind):
    layers = {
        "gru": nk.gru(4),
        "moe": nk.moe(3, 4, balance=0),
        "depthwise_conv": nk.depthwise_conv(2),
        "repeat": nk.repeat(12, nk.residual(nk.dense(4, activation="tanh"))),
    }
    model, state = adapted(nk.input("x", (None, 5, 4)) >> layers[kind], dropout=0.5)
    x, predict = normal(6, 5, 4), nk.build(model, mode="train")[1]
    assert not np.allclose(trained_output(model, state, x), nk.build(model)[1](state, x))
    gradient = jax.grad(lambda a: predict(state.replace(params=a), x, key=KEY)[0].sum())
    assert all(np.isfinite(a).all() and a.any() for a in jax.tree.leaves(gradient(state.params)))


def test_a_batch_may_still_be_split():
    model, state = adapted(LLAMA, dropout=0.5)
    analysis = analyze_rows(Program(Graph(model)), state, {"ids": labels(9, 2, 3)}, training=True)
    assert analysis.rows is Rows.INDEPENDENT


@pytest.mark.sweep
def test_a_fused_head_drops_what_the_whole_one_does(monkeypatch):
    def trained():
        options = {"loss": "cross_entropy", "optimizer": optax.sgd(0.1), "progress": False}
        return nk.fit(model, (ids, ids), state=state, epochs=2, **options).state

    (model, state), ids = adapted(LLAMA, dropout=0.5), labels(2048, 6, 7)
    whole = trained()
    monkeypatch.setitem(fused_head.CHUNK_LOGITS, "cpu", 1)
    close(trained(), whole, 1e-4)


@pytest.mark.parametrize(("rate", "format"), [(0.0, "1"), (0.25, "3")])
def test_a_file_holds_the_rate(rate, format, tmp_path):
    x = normal(4, 8)
    model, state = with_identity(nk.dense(8, use_bias=False, name="it"), x, dropout=rate)
    nk.save(tmp_path / "model", model, state)
    same(trained_output(*nk.load(tmp_path / "model"), x), trained_output(model, state, x))
    with safetensors.safe_open(tmp_path / "model", "numpy") as file:
        assert file.metadata()["nnkit.format"] == format


@pytest.mark.parametrize("rate", [-0.1, 1, "0.1"])
def test_bad_rates(rate):
    with refused("dropout", Exception):
        adapted(LLAMA, dropout=rate)

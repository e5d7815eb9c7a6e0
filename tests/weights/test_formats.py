"""Weight and spectral norm, LoRA on convolutions, rounded activations, and how they combine."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors

import nnkit as nk
from nnkit import models
from tests.support import (
    ROOT,
    close,
    differ,
    labels,
    normal,
    random_like,
    random_state,
    refused,
    same,
)

GOLDEN = ROOT / "tests" / "golden" / "format-2"
IDS = labels(7, 6, 5)
BASE = nk.tie(
    nk.input("ids", (None, 5))
    >> nk.embedding(7, 4)
    >> nk.conv(4, 2, padding="causal")
    >> nk.attention(2, causal=True)
    >> nk.dense(7),
    "dense_0/kernel",
    "embedding_0/table",
    transpose=True,
)
STATE = random_state(BASE)
QUIET = {"progress": False, "optimizer": optax.sgd(0.05)}


def adapted(model, state):
    model, state = models.lora(model, state, ["*", "conv_0"], rank=2, alpha=2)
    return model, state.replace(params=random_like(state.params, scale=0.3))


FORMS = {
    "weight_norm": lambda: models.weight_norm(BASE, STATE, "*"),
    "spectral_norm": lambda: models.spectral_norm(BASE, STATE, "*"),
    "activations": lambda: models.quantize(BASE, STATE, activations=True),
}


def output(model, state, x=IDS):
    return nk.build(model)[1](state, x)


def format_of(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()["nnkit.format"]


def one_layer(layer, *shape):
    model = nk.input("x", (None, *shape)) >> layer
    return model, random_state(model)


def over_largest_singular_value(leaf):
    return leaf / np.linalg.norm(leaf.reshape(-1, leaf.shape[-1]), 2) if leaf.ndim > 1 else leaf


@pytest.mark.parametrize(
    ("name", "change", "tolerance"),
    [
        ("weight_norm", np.asarray, 1e-4),
        ("spectral_norm", over_largest_singular_value, 1e-4),
        ("activations", np.asarray, 0.05),
    ],
)
def test_a_golden_file_of_each_form(name, change, tolerance, tmp_path):
    model, state = nk.load(GOLDEN / f"{name}.safetensors")
    close(output(model, state), output(BASE, jax.tree.map(change, STATE)), tolerance)
    made, start = FORMS[name]()
    assert made == model == pickle.loads(pickle.dumps(made))
    close(output(made, start), output(model, state), 1e-4)
    nk.save(tmp_path / "model", made, start)
    assert format_of(tmp_path / "model") == "2"


def test_what_release_1_can_read_stays_format_1(tmp_path):
    model, state = models.lora(*models.quantize(BASE, STATE), "*")
    nk.save(tmp_path / "model", model, state)
    nk.save_weights(tmp_path / "weights", FORMS["weight_norm"]()[1])
    assert format_of(tmp_path / "model") == format_of(tmp_path / "weights") == "1"


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_a_form_takes_adapters_trains_compiles_exports_and_decodes(name, tmp_path):
    model, start = adapted(*FORMS[name]())
    run = nk.fit(model, (IDS, IDS), loss="cross_entropy", state=start, epochs=3, **QUIET)
    assert run.history["loss"][-1] < run.history["loss"][0]
    expected = output(model, run.state)
    close(nk.compile(model, run.state, batch_sizes=[6])(IDS), expected, 1e-3)
    nk.export(tmp_path / "model.jax", model, run.state)
    program = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    close(program.call(IDS), expected, 1e-3)
    same(models.generate(model, run.state, IDS, 1)[:, -1], expected[:, -1].argmax(-1))
    if name != "activations":
        plain, merged = models.merge_lora(model, run.state)
        assert plain == BASE
        close(output(BASE, merged), expected, 1e-3)


def test_weight_norm_trains_a_kernel_that_starts_as_zeros():
    model = nk.input("x", (None, 3)) >> nk.dense(2, kernel_init="zeros", use_bias=False)
    model, state = models.weight_norm(model, nk.build(model)[0](0), "*")
    x = np.ones((1, 3), np.float32)
    same(output(model, state, x), np.zeros((1, 2)))
    gradient = jax.grad(lambda params: output(model, state.replace(params=params), x).sum())
    close(gradient(state.params)["dense_0"]["kernel_gain"], np.full(2, 3**0.5))


def test_spectral_norm_iterates_in_training_alone():
    model, state = models.spectral_norm(*one_layer(nk.dense(3, use_bias=False), 4), "*")
    kernel, start, x = state.params["dense_0"]["kernel"], normal(4), normal(2, 4)
    state = state.replace(buffers={"dense_0": {"kernel_vector": start}})
    image = kernel @ (start @ kernel) / np.linalg.norm(start @ kernel)
    largest = np.linalg.norm(image)
    train = nk.build(model, mode="train")[1]
    y, after = train(state, x)
    close((y, after.buffers["dense_0"]["kernel_vector"]), (x @ kernel / largest, image / largest))
    same(train(state.freeze("*"), x)[1].buffers, state.buffers)
    zeros = state.replace(params=jax.tree.map(np.zeros_like, state.params))
    same(train(zeros, x), (np.zeros((2, 3)), zeros))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [nk.remat, lambda f: nk.repeat(16, f), nk.shared])
def test_spectral_norm_follows_a_kernel_through_fit(wrap):
    model, state = one_layer(wrap(nk.residual(nk.dense(3) >> nk.tanh())), 3)
    model, start = models.spectral_norm(model, state, "*")
    run = nk.fit(model, (normal(50, 3),) * 2, loss="mse", state=start, epochs=2, **QUIET)
    for layer, leaves in run.state.buffers.items():
        assert differ(leaves, start.buffers[layer])
        kernel = np.asarray(run.state.params[layer]["kernel"])
        close(np.linalg.norm(leaves["kernel_vector"] @ kernel), np.linalg.norm(kernel, 2), 0.05)


def test_norms_come_first_and_quantize_takes_them_in():
    normed = FORMS["spectral_norm"]()
    with refused("already has a spectral norm"):
        models.weight_norm(*normed, "conv_0")
    for change in (models.quantize, models.lora):
        with refused("Call weight_norm before quantize and lora"):
            models.weight_norm(*change(BASE, STATE, "attention_0"), "*")
    with refused("matches no dense, attention, swiglu, moe, embedding, recurrent or convolution"):
        models.spectral_norm(BASE, STATE, "*/bias")
    close(output(*models.quantize(*normed)), output(*normed), 0.03)


def test_a_glob_reaches_convolutions_only_if_it_matches_no_matrix():
    assert "conv_0" not in models.lora(BASE, STATE, "*")[1].params
    assert list(models.lora(BASE, STATE, "*/kernel")[1].params) == ["conv_0"]
    assert set(adapted(BASE, STATE)[1].params) == {"embedding_0", "conv_0", "attention_0"}


@pytest.mark.parametrize(
    "layer",
    [
        nk.separable_conv(3, 2, multiplier=2, activation="tanh"),
        pytest.param(nk.conv(6, (3, 2), strides=2, padding="same"), marks=pytest.mark.slow),
        pytest.param(nk.conv(6, 2, groups=2, dilation=2), marks=pytest.mark.slow),
        pytest.param(nk.conv_transpose(3, 3, strides=2), marks=pytest.mark.slow),
        pytest.param(nk.depthwise_conv(3), marks=pytest.mark.slow),
    ],
    ids=lambda layer: layer.short_kind,
)
def test_lora_on_a_convolution_adds_to_its_kernel(layer):
    base, before = one_layer(layer, 5, 5, 4)
    model, state = models.lora(base, before, "*", rank=2, alpha=3)
    state = state.replace(params=random_like(state.params))
    ((name, adapters),) = state.params.items()
    leaves = dict(before.params[name])
    for leaf in leaves.keys() - {"bias"}:
        update = adapters[f"{leaf}_lora_down"] @ adapters[f"{leaf}_lora_up"]
        leaves[leaf] = leaves[leaf] + 1.5 * update
    x = normal(2, 5, 5, 4)
    close(output(model, state, x), output(base, nk.ModelState({name: leaves}), x), 1e-4)
    close(models.merge_lora(model, state)[1].frozen, {name: leaves})


def test_rounded_activations_bear_outliers_and_pass_gradients_straight_through():
    base, state = one_layer(nk.dense(8, use_bias=False), 64)
    kernel = state.params["dense_0"]["kernel"]
    kernel[0] = 0  # so that the outlier's own term cannot hide the others' error
    steps = np.abs(kernel).max(0) / np.float32(127)
    stored = np.round(kernel / steps) * steps
    x = normal(6, 64)
    x[0, 0] = 500
    x[1:4] *= np.float32([[1e20], [1e-20], [0]])
    x[4, 1] = np.nan
    for start in (base, state), models.quantize(base, state):
        model, small = models.quantize(*start, activations=True)
        y, pull = jax.vjp(lambda x: output(model, small, x), jnp.asarray(x))  # noqa: B023
        assert np.isnan(y[4]).all()
        errors = np.abs(y - x @ stored).max(1)
        assert not (errors > 0.01 * np.abs(x @ stored).max(1)).any()
        close(pull(normal(6, 8))[0], normal(6, 8) @ stored.T, 1e-4)
    with refused("activations must be", TypeError):
        models.quantize(base, state, activations="yes")


@pytest.mark.parametrize("activations", [False, True])
def test_a_tied_int8_head_bears_a_large_channel_that_has_small_weights(activations):
    """GPT-2 has such channels, and a step for each row of its table costs 5% of perplexity."""
    head = nk.input("x", (None, 64)) >> nk.dense(50, use_bias=False)
    both = nk.concatenate(head, nk.input("ids", (None,)) >> nk.embedding(50, 64))
    model = nk.tie(both, "dense_0/kernel", "embedding_0/table", transpose=True)
    table, x = normal(50, 64), normal(6, 64, seed=1)
    table[:, 0] /= 300
    x[:, 0] *= 300
    state = nk.ModelState(params={"embedding_0": {"table": table}})
    small = models.quantize(model, state, activations=activations)
    logits = output(*small, {"ids": labels(50, 6), "x": x})[:, :50]
    assert np.abs(logits - x @ table.T).max() < 0.02 * np.abs(x @ table.T).max()


if __name__ == "__main__":
    GOLDEN.mkdir(exist_ok=True)
    for name, make in FORMS.items():
        if not (path := GOLDEN / f"{name}.safetensors").exists():
            nk.save(path, *make())

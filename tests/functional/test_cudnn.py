"""Padding and windows on cuDNN's attention: their values on a stand-in, and their lowering for CUDA."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from nnkit import functional as F
from nnkit import models
from nnkit.functional.kernels import cudnn_attention
from nnkit.functional.kernels.variants import run_traced_once
from tests.functional import cudnn
from tests.support import close, normal


def rows(*patterns):
    return np.array([[mark == "x" for mark in pattern] for pattern in patterns])


RUNS = rows("xxxxxxx", "xxx....", "....xxx", "..xx...", "x......", "......x", ".......")
HOLES = rows("x.x..xx", ".xx.xx.", *["xxxx..."] * 5)


@pytest.fixture(autouse=True)
def _forget_traces():
    run_traced_once.clear_cache()
    yield
    run_traced_once.clear_cache()


def definition(query, key, value, mask, causal=False, window=None):
    key, value = (jnp.repeat(x, 2, axis=2) for x in (key, value))
    distance = np.arange(query.shape[1])[:, None] - np.arange(key.shape[1])[None]
    sees = (abs(distance) < (window or 99)) & ((distance >= 0) | (not causal))
    sees = sees[None, None] & (True if mask is None else mask[:, None, None])
    weights = jnp.where(sees, jnp.exp(jnp.einsum("bqhd,bkhd->bhqk", query, key) / 8**0.5), 0)
    weights /= jnp.maximum(weights.sum(-1, keepdims=True), 1e-9)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value)


@pytest.mark.parametrize(
    ("queries", "masks", "options"),
    [
        (4, [RUNS, HOLES], {}),
        (7, [RUNS, HOLES], {"causal": True}),
        (7, [RUNS, HOLES], {"causal": True, "window": 2}),
        (7, [RUNS, HOLES, None], {"window": 3}),
        (7, [None], {"causal": True, "window": 2**31}),
    ],
    ids=["cross", "causal", "causal-window", "window", "odd-and-wide"],
)
def test_any_padding_gives_the_values_and_gradients_of_the_definition(
    monkeypatch, queries, masks, options
):
    calls = [1] if cudnn_attention.has_device() else cudnn.simulate(monkeypatch)
    shapes = [(7, queries, 2, 8), (7, 7, 1, 8), (7, 7, 1, 8)]
    arrays = [normal(*shape, seed=i).astype(np.float16) for i, shape in enumerate(shapes)]

    @partial(jax.jit, static_argnums=0)
    def first_order(attend, arrays, mask):
        output, pull = jax.vjp(partial(attend, mask=mask, **options), *arrays)
        return [a.astype(np.float32) for a in (output, *pull(jnp.cos(output)))]

    for mask in masks:
        wanted = first_order(definition, list(map(np.float32, arrays)), mask)
        close(first_order(F.attention, arrays, mask), wanted, 0.02)
    assert calls


def test_masks_map_with_or_without_the_arrays(monkeypatch):
    cudnn.simulate(monkeypatch)
    x = normal(2, 7, 7, 2, 8).astype(np.float16)
    masks = np.stack([RUNS, HOLES])

    def attend(function, x, mask):
        return function(x, x[:, :, :1], x[:, :, 1:], mask=mask, causal=True).astype(np.float32)

    for axes, arrays in ((0, 0), (x, masks)), ((0, None), (x, RUNS)), ((None, 0), (x[0], masks)):
        got = jax.jit(jax.vmap(partial(attend, F.attention), axes))(*arrays)
        exact = jax.jit(jax.vmap(partial(attend, definition), axes))
        close(got, exact(np.float32(arrays[0]), arrays[1]), 0.02)


SMALL = {"vocab_size": 16, "width": 16, "heads": 2, "hidden": 8, "depth": 1}


@pytest.mark.parametrize(
    ("model", "mask_type", "window"),
    [
        (lambda: models.bert(**SMALL, attention_dropout=0.0), "PADDING", 0),
        (lambda: models.mistral(**SMALL, kv_heads=1, window=3), "PADDING_CAUSAL", 3),
        (lambda: models.modernbert(**SMALL, window=3, windowed=[True]), "PADDING_CAUSAL", 5),
    ],
    ids=["bert", "mistral", "modernbert"],
)
def test_a_padded_batch_lowers_to_cudnns_kernels(monkeypatch, model, mask_type, window):
    """This is JAX's own code for cuDNN, with all its checks. Only the library's version is made up."""
    fused = pytest.importorskip("jax._src.cudnn.fused_attention_stablehlo")
    monkeypatch.setattr(fused, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn_attention, "has_device", lambda: True)
    init, predict = nk.build(model(), mode="train", precision="bfloat16")
    x = {"ids": np.ones((7, 7), np.int32), "mask": RUNS}

    def loss(state, x):
        return sum(y.sum() for y in jax.tree.leaves(predict(state, x, key=0)[0]))

    traced = jax.jit(jax.grad(loss)).trace(jax.eval_shape(lambda: init(0, x)), x)
    text = traced.lower(lowering_platforms=("cuda",)).as_text().replace("\\22", "")
    assert {"fmhaSoftmax", "fmhaSoftmaxBackward"} == set(re.findall(r"__cudnn\$(\w+)", text))
    assert set(re.findall(r"mask_type: (\w+)", text)) == {mask_type}
    assert set(re.findall(r"sliding_window_length: (\d+)", text)) == {str(window)}
    assert "cudnn$" not in traced.lower(lowering_platforms=("cpu",)).as_text()

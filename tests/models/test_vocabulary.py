"""`resize_vocabulary`."""

import jax
import numpy as np
import pytest

import nnkit as nk
from nnkit import models
from nnkit.graph.graph import Graph
from tests.support import close, labels, random_like, random_state, refused, same, swept

IDS = labels(11, 2, 5)
SIZES = {"vocab_size": 11, "width": 8, "depth": 1, "heads": 2, "hidden": 11}
TOKENS = nk.input("ids", (None, None)) >> nk.embedding(11, 8)
MODELS = {
    "tied": models.llama(**SIZES, tied=True),
    "untied": models.llama(**SIZES),
    "with a bias": models.bert(**SIZES, head="vocabulary"),
    "of one's own": TOKENS >> nk.dense(11) >> nk.gru(8) >> nk.dense(11) >> nk.dropout(0.1),
}


def output(model, state, ids=IDS):
    return np.asarray(nk.build(model)[1](state, ids))


@pytest.mark.parametrize("format", swept(["plain", "lora", "int8", "norm"], ["plain"]))
@pytest.mark.parametrize("name", swept(MODELS, ["tied", "of one's own"]))
def test_old_tokens_keep_their_logits_and_new_ones_get_the_mean(name, format):
    model, state = MODELS[name], random_state(MODELS[name])
    if format == "norm":
        model, state = models.weight_norm(model, state, "*")
    if format == "int8":
        model, state = models.quantize(model, state)
    if format in ("lora", "int8"):
        model, state = models.lora(model, state, "*", rank=2, alpha=1)
        state = state.replace(params=random_like(state.params, scale=0.3))
    before = output(model, state)
    larger, grown = models.resize_vocabulary(model, state, 13)
    mean = before.mean(-1, keepdims=True)
    close(output(larger, grown), np.concatenate([before, mean, mean], -1), 1e-4)
    assert Graph(larger).ties == Graph(model).ties and grown.params.keys() == state.params.keys()
    close(output(*models.resize_vocabulary(larger, grown, 11)), before, 1e-4)


def test_new_rows_are_the_mean_in_the_dtype_of_the_old():
    state = random_state(TOKENS, dtype=jax.numpy.bfloat16).freeze("*")
    table = np.asarray(state.frozen["embedding_0"]["table"], np.float32)
    new = output(*models.resize_vocabulary(TOKENS, state, 12), np.arange(12)[None])[0]
    same(new[:11].astype(np.float32), table)
    close(new[11], table.mean(0), 2**-8)


def test_a_classifier_with_as_many_classes_stays():
    model = models.llama(**SIZES, classes=11)
    state = random_state(model)
    close(output(*models.resize_vocabulary(model, state, 13)), output(model, state))


def test_refusals():
    two = nk.add(TOKENS, nk.input("more", (None, None)) >> nk.embedding(5, 8))
    for model in (two, models.mlp(4, [4], 2)):
        with refused("needs one embedding"):
            models.resize_vocabulary(model, random_state(model), 13)
    state = random_state(TOKENS)
    with refused("size"):
        models.resize_vocabulary(TOKENS, state, 0)
    with refused("GB", MemoryError):
        models.resize_vocabulary(TOKENS, state, 10**12)
    for other in (models.resize_vocabulary(TOKENS, state, 12)[1], state.under("other")):
        with refused("another model"):
            models.resize_vocabulary(TOKENS, other, 13)

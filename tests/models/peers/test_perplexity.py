"""Quantization keeps the perplexity of real language models on real text."""

from pydoc_data.topics import topics

import gguf
import jax
import numpy as np
import pytest
import tokenizers

import nnkit as nk
from nnkit import models
from nnkit.compiler.state import all_leaves, from_leaves

TEXT = " ".join(" ".join(topics[name].split()) for name in ("objects", "execmodel"))
NAMES = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
pytestmark = [pytest.mark.download, pytest.mark.sweep]


def perplexity(name, model, state):
    ids = np.reshape(tokenizers.Tokenizer.from_pretrained(name).encode(TEXT).ids[:2048], (8, 256))
    data = ids[:, :-1], ids[:, 1:]
    return np.exp(nk.evaluate(model, state, data, loss="cross_entropy", batch_size=2)["loss"])


@pytest.mark.parametrize("name", NAMES)
def test_rounded_activations_keep_perplexity_within_two_percent(name):
    base = models.from_pretrained(name)
    exact = perplexity(name, *base)
    rounded = perplexity(name, *models.quantize(*base, activations=True))
    print(f"{name}: {exact:.3f} in float32, {rounded:.3f} in int8")
    assert exact < 60
    assert rounded == pytest.approx(exact, rel=0.02)


def through_q4_0(rows):
    """GGUF stores a kernel as `(out, in)` and a table as it is, with groups along the last axis."""
    kind = gguf.GGMLQuantizationType.Q4_0
    return gguf.dequantize(gguf.quantize(np.ascontiguousarray(rows), kind), kind)


@pytest.mark.parametrize("name", NAMES)
def test_four_bits_are_no_worse_than_q4_0(name):
    model, state = models.from_pretrained(name)
    small = models.quantize(model, state, bits=4)
    leaves = all_leaves(state)
    for path in leaves.keys() & small[1].frozen_buffers:
        assert all_leaves(small[1])[path][1].dtype == np.uint32
        matrix = np.asarray(leaves[path][1])
        rounded = through_q4_0(matrix) if path.endswith("table") else through_q4_0(matrix.T).T
        leaves[path] = "params", jax.device_put(rounded)
    ours, theirs = perplexity(name, *small), perplexity(name, model, from_leaves(leaves, ()))
    print(f"{name}: {ours:.3f} in four bits, {theirs:.3f} in Q4_0")
    assert ours <= theirs

"""int8 keeps the perplexity of real language models on real text."""

from pydoc_data.topics import topics

import numpy as np
import pytest
import tokenizers

import nnkit as nk
from nnkit import models

TEXT = " ".join(" ".join(topics[name].split()) for name in ("objects", "execmodel"))


@pytest.mark.download
@pytest.mark.sweep
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_rounded_activations_keep_perplexity_within_two_percent(name):
    ids = np.reshape(tokenizers.Tokenizer.from_pretrained(name).encode(TEXT).ids[:2048], (8, 256))

    def perplexity(model, state):
        data = ids[:, :-1], ids[:, 1:]
        return np.exp(nk.evaluate(model, state, data, loss="cross_entropy", batch_size=2)["loss"])

    base = models.from_pretrained(name)
    exact = perplexity(*base)
    rounded = perplexity(*models.quantize(*base, activations=True))
    print(f"{name}: {exact:.3f} in float32, {rounded:.3f} in int8")
    assert exact < 60
    assert rounded == pytest.approx(exact, rel=0.02)

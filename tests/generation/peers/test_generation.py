"""Each family that generates does so with a cache, and gives transformers' tokens."""

import numpy as np
import pytest
import torch
import transformers

from nnkit import models
from nnkit.graph.graph import Graph
from tests.models.peers.test_families import loaded, written
from tests.support import labels, normal, same, swept

DECODERS = [f"{name}ForCausalLM" for name in "Llama Mistral Mixtral Qwen2 Qwen3 Gemma3".split()]
TRANSLATORS = [f"{name}ForConditionalGeneration" for name in ("T5", "Bart", "Whisper")]
MASK = np.arange(7)[None] < [[7], [2], [5]]
IDS = np.where(MASK, 4 + labels(25, 3, 7), 1)
PAD, COUNT = 1, 10


def assert_same_tokens(peer, model, state, prompts, inputs, given, start, count=COUNT, stop=2):
    """`given` are transformers' inputs, and `start` is the width of its padded prompts."""
    peer.generation_config = transformers.GenerationConfig()
    tensors = {name: torch.tensor(array) for name, array in given.items()}
    # The penalty keeps a random model from repeating one token.
    for beams in (1, 3):
        table = transformers.GenerationMixin.generate(
            peer,
            **tensors,
            max_new_tokens=count,
            num_beams=beams,
            repetition_penalty=3.0,
            eos_token_id=stop,
            pad_token_id=PAD,
            decoder_start_token_id=int(prompts[0][0]),
        )
        new = [
            row[: row.index(stop) + 1] if stop in row else row for row in table[:, start:].tolist()
        ]
        options = {"beams": beams, "repetition_penalty": 3.0, "stop_token": stop}
        rows = models.generate(model, state, prompts, count, inputs=inputs, **options)
        same(rows, [np.r_[prompt, row] for prompt, row in zip(prompts, new, strict=True)])


@pytest.mark.parametrize("architecture", swept(DECODERS, []))
def test_a_decoder_on_prompts_of_several_lengths(architecture, tmp_path):
    peer = written(tmp_path, architecture)
    prompts = [row[keep] for row, keep in zip(IDS, MASK, strict=True)]
    # transformers' penalty counts padding, so each row is padded with a token that it holds.
    padded = np.stack([np.pad(row, (7 - len(row), 0), "edge") for row in prompts])
    given = {"input_ids": padded.astype(int), "attention_mask": MASK[:, ::-1].astype(int)}
    assert_same_tokens(peer, *loaded(tmp_path), prompts, None, given, start=7)


@pytest.mark.parametrize("architecture", swept(TRANSLATORS, TRANSLATORS[:1]))
def test_an_encoder_decoder_on_a_padded_batch(architecture, tmp_path):
    # transformers' cache for T5 has as many layers as the encoder.
    depths = {"num_layers": 2, "num_decoder_layers": 2} if architecture.startswith("T5") else {}
    peer = written(tmp_path, architecture, **depths)
    model, state = loaded(tmp_path)
    inputs = {"source": IDS, "source_mask": MASK}
    given = {"input_ids": IDS.astype(int), "attention_mask": MASK.astype(int)}
    if architecture.startswith("Whisper"):
        inputs = {"source": normal(3, *Graph(model).inputs["source"].layer.options["shape"][1:])}
        given = {"input_features": inputs["source"].mT}
    prompts = [[peer.config.decoder_start_token_id]] * 3
    assert_same_tokens(peer, model, state, prompts, inputs, given, start=1)


@pytest.mark.sweep
@pytest.mark.download
def test_t5_small_translates():
    name = "google-t5/t5-small"
    texts = ["The house is wonderful.", "I would like a cup of tea, and two slices of bread."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    given = tokenizer([f"translate English to German: {text}" for text in texts], padding=True)
    inputs = {"source": given["input_ids"], "source_mask": given["attention_mask"]}
    peer = transformers.T5ForConditionalGeneration.from_pretrained(name)
    model, state = models.from_pretrained(name)
    assert_same_tokens(peer, model, state, [[0]] * 2, inputs, given, start=1, count=30, stop=1)

"""Pretrained models on CPU in float32, beside transformers: loading, decoding and latency."""

import time

import jax
import numpy as np
import torch
import transformers

import nnkit as nk
from benchmarks.timing import compare, extra_memory, in_turns, machine
from nnkit import models

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
RESNET, MINILM = "microsoft/resnet-50", "sentence-transformers/all-MiniLM-L6-v2"
NEW_TOKENS = 50


def loading(name):
    loaded = []
    start = time.perf_counter()
    peak = extra_memory(
        lambda: loaded.append(jax.block_until_ready(models.from_pretrained(name)[1]))
    )
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(loaded))
    taken = time.perf_counter() - start
    print(f"\n{name}: {size / 1e6:.0f} MB load in {taken:.1f} s, and peak at {peak / size:.2f}x")


def decoding(name):
    model, state = models.from_pretrained(name)
    peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    peer.generation_config.eos_token_id = None
    ids = transformers.AutoTokenizer.from_pretrained(name)(["The capital of France is"]).input_ids
    contestants = {
        "nnkit": lambda: models.generate(model, state, np.array(ids), NEW_TOKENS),
        "transformers": lambda: peer.generate(
            torch.tensor(ids), max_new_tokens=NEW_TOKENS, do_sample=False
        ),
    }
    np.testing.assert_array_equal(*(function() for function in contestants.values()))
    compare(f"{name}: {NEW_TOKENS} greedy tokens at batch 1", in_turns(contestants, rounds=5))


def latency(name, kind, x):
    serve, peer = nk.compile(*models.from_pretrained(name)), kind.from_pretrained(name).eval()
    theirs = torch.from_numpy(x)
    if x.ndim == 4:
        peer, theirs = peer.to(memory_format=torch.channels_last), theirs.movedim(-1, 1)
    contestants = {
        "nnkit": lambda: jax.block_until_ready(serve(x)),
        "PyTorch": torch.inference_mode()(lambda: peer(theirs)),
    }
    compare(f"{name}: an input of {x.shape}", in_turns(contestants, calls=10))


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(machine())
    loading(GPT2)
    for name in (GPT2, SMOL):
        decoding(name)
    rng = np.random.default_rng(0)
    for batch in (1, 8):
        images = rng.standard_normal((batch, 224, 224, 3), np.float32)
        latency(RESNET, transformers.AutoModelForImageClassification, images)
        latency(MINILM, transformers.AutoModel, rng.integers(30_000, size=(batch, 128)))

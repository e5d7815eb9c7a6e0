"""Whole calls of `generate` on encoder-decoders and on experts, beside transformers.

python -m benchmarks.generation [t5 | whisper | mixtral]

The weights are random, and no row stops early. Both libraries compute in float32.
"""

import argparse
import tempfile
from functools import partial

import numpy as np
import torch
import transformers

from benchmarks.timing import compare, in_turns, machine
from nnkit import models

TOKENS = 31
RANDOM = np.random.default_rng(0)


def t5():
    """T5-small on four sources of 128 tokens."""
    source = RANDOM.integers(1000, size=(4, 128))
    peer = transformers.T5ForConditionalGeneration(transformers.T5Config())
    return peer, [[0]] * 4, {"source": source}, {"input_ids": source}


def whisper():
    """Whisper-tiny on 30 seconds."""
    source = RANDOM.normal(size=(1, 3000, 80)).astype(np.float32)
    peer = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig())
    return peer, [[0]], {"source": source}, {"input_features": source.mT}


def mixtral():
    """A Mixtral of 4 blocks of width 512, with 8 experts of 1792, on a prompt of one token."""
    sizes = {"hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 4}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=8, vocab_size=4096)
    return transformers.MixtralForCausalLM(config), [[0]], None, {"input_ids": [[0]]}


def race(case, rounds):
    peer, prompts, inputs, given = case()
    with tempfile.TemporaryDirectory() as folder:
        peer.eval().save_pretrained(folder)
        model, state = models.from_pretrained(folder)
    peer.generation_config = transformers.GenerationConfig(decoder_start_token_id=0, pad_token_id=1)
    tensors = {name: torch.tensor(array) for name, array in given.items()}
    ours = partial(models.generate, model, state, prompts, TOKENS, inputs=inputs)
    theirs = partial(transformers.GenerationMixin.generate, peer, **tensors, max_new_tokens=TOKENS)
    for beams in (1, 4):
        both = {
            "nnkit": partial(ours, beams=beams),
            "transformers": partial(theirs, num_beams=beams),
        }
        compare(f"{case.__doc__} {TOKENS} new tokens, beams={beams}", in_turns(both, rounds))


if __name__ == "__main__":
    cases = {case.__name__: case for case in (t5, whisper, mixtral)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", choices=cases)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(machine())
    for name in [options.case] if options.case else cases:
        race(cases[name], options.rounds)

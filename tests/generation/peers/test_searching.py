"""Greedy and beam tokens, with each rule that ends or ranks them, are those of transformers."""

import pytest
import torch
import transformers

from nnkit import models
from nnkit.generation.generate import continued
from nnkit.generation.params import sampling_params
from tests.support import labels, same, swept

PROMPTS = labels(11, 12, 3)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A model with so few tokens that rows often stop, in both libraries."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 11, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
    config = transformers.GPT2Config(
        **sizes, initializer_range=0.3, bos_token_id=None, eos_token_id=None
    )
    peer = transformers.GPT2LMHeadModel(config).eval()
    folder = tmp_path_factory.mktemp("gpt2")
    peer.save_pretrained(folder)
    return peer, *models.from_pretrained(folder)


@pytest.mark.parametrize("stops", swept([[4], [2, 7, 9]], [[2, 7, 9]]), ids=str)
@pytest.mark.parametrize("repetition_penalty", swept([1.0, 1.7], [1.7]))
@pytest.mark.parametrize(
    ("beams", "length_penalty", "early_stopping"),
    [
        (1, 1.0, False),
        *((3, penalty, False) for penalty in (1.0, 0.0, 2.0, -0.5)),
        *((3, penalty, True) for penalty in (1.0, 2.0)),
        *((3, penalty, "never") for penalty in (2.0, -0.5)),
    ],
)
def test_tokens_equal_those_of_transformers(
    pair, beams, length_penalty, early_stopping, repetition_penalty, stops
):
    peer, model, state = pair
    options = {
        "length_penalty": length_penalty,
        "early_stopping": early_stopping,
        "repetition_penalty": repetition_penalty,
    }
    ids = torch.tensor(PROMPTS).long()
    table = peer.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=12,
        num_beams=beams,
        eos_token_id=stops,
        pad_token_id=stops[0],
        **options,
    ).numpy()
    ends = [next((at + 1 for at in range(3, len(row)) if row[at] in stops), 15) for row in table]
    rules = sampling_params(beams=beams, stop_token=stops, **options)
    rows = continued(model, state, list(PROMPTS), 12, rules)
    same(rows, [row[:end] for row, end in zip(table, ends, strict=True)])

"""Loading a checkpoint needs little memory beside its weights."""

import json
import tracemalloc

import jax
import pytest

from nnkit import models
from tests.support import random_state

SIZES = {"vocab_size": 60_000, "width": 128, "depth": 1, "heads": 2, "hidden": 256}
CONFIG = {
    "model_type": "llama",
    "vocab_size": 60_000,
    "hidden_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 256,
}


@pytest.mark.parametrize(
    ("tied", "dtype"), [(True, "bfloat16"), (False, "float32"), (False, "bfloat16")]
)
def test_even_a_model_that_is_mostly_one_table(tied, dtype, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"tie_word_embeddings": tied}))
    model = models.llama(tied=tied, **SIZES)
    models.save_pretrained(tmp_path, model, random_state(model, dtype="float32"), like=tmp_path)
    tracemalloc.start()
    try:
        _, state = models.from_pretrained(tmp_path, dtype=dtype)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    assert 0.9 * size < peak < 1.2 * size

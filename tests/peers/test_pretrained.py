"""Real checkpoints, on real text and images."""

import jax
import numpy as np
import optax
import pytest
import sklearn.datasets
import torch
import transformers

import nnkit as nk
from nnkit import models
from tests.peers.test_configs import outputs_of
from tests.support import close, same

pytestmark = pytest.mark.download
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCES = [
    "The capital of France is",
    "A neural network is a function with many parameters, which",
]


def peer_of(name):
    architecture = transformers.AutoConfig.from_pretrained(name).architectures[0]
    return getattr(transformers, architecture).from_pretrained(name, dtype=torch.float32).eval()


def tokens(name, texts):
    return transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]


def assert_serves(model, state, x, expected, path):
    close(nk.build(model)[1](state, x), expected, 1e-3)
    close(nk.compile(model, state)(x), expected, 1e-3)
    nk.export(path / "model.jax", model, state, x=x)
    close(
        jax.export.deserialize(bytearray((path / "model.jax").read_bytes())).call(x), expected, 1e-3
    )
    (path / "model.jax").unlink()


@pytest.mark.parametrize("name", [GPT2, SMOL, "sentence-transformers/all-MiniLM-L6-v2"])
def test_text(name, tmp_path):
    (model, state), peer, rows = (
        models.from_pretrained(name),
        peer_of(name),
        tokens(name, SENTENCES),
    )
    ids = np.array([row + [0] * (len(rows[1]) - len(row)) for row in rows], np.int32)
    x = {"ids": ids, "mask": np.arange(ids.shape[1]) < np.array([[len(row)] for row in rows])}
    assert_serves(model, state, x, outputs_of(peer, x), tmp_path)
    if name in (GPT2, SMOL):
        peer.generation_config.eos_token_id = None
        expected = [
            peer.generate(torch.tensor([row]), max_new_tokens=50, do_sample=False)[0].numpy()
            for row in rows
        ]
        same(models.generate(model, state, rows, 50), expected)


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_images(name, tmp_path):
    photos = np.stack(sklearn.datasets.load_sample_images().images)[:, :, 106:533]
    x = np.asarray(nk.functional.resize(photos / 127.5 - 1, 224, antialias=True))
    assert_serves(*models.from_pretrained(name), x, outputs_of(peer_of(name), x), tmp_path)


def prose(rows, length):
    """Next-token pairs from the descriptions of scikit-learn's data sets."""
    loaders = ("load_iris", "load_digits", "load_wine", "load_diabetes", "load_breast_cancer")
    text = " ".join(
        word for name in loaders for word in getattr(sklearn.datasets, name)().DESCR.split()
    )
    ids = np.array(tokens(GPT2, text)[: rows * (length + 1)]).reshape(rows, -1)
    return ids[:, :-1], ids[:, 1:]


def test_lora_lowers_the_loss_and_leaves_the_base():
    (base, start), data = models.from_pretrained(GPT2), prose(4, 32)
    model, state = models.lora(base, start, "*/attention")
    options = {"optimizer": optax.adam(2e-3), "epochs": 6, "progress": False}
    state = nk.fit(model, data, loss="cross_entropy", state=state, **options).state
    before, after = (
        nk.evaluate(*own, data, loss="cross_entropy")["loss"]
        for own in [(base, start), (model, state)]
    )
    assert after < before - 0.5
    assert jax.tree.all(jax.tree.map(np.array_equal, state.frozen, start.params))


def test_int8_keeps_the_perplexity():
    full, data = models.from_pretrained(GPT2), prose(8, 256)
    small, options = (
        models.quantize(*full),
        {"loss": None, "metrics": ["perplexity"], "batch_size": 2},
    )
    before, after = (nk.evaluate(*own, data, **options)["perplexity"] for own in (full, small))
    sizes = [sum(leaf.nbytes for leaf in jax.tree.leaves(state)) for _, state in (full, small)]
    print(f"perplexity {before:.2f} to {after:.2f}, bytes {sizes}")
    assert sizes[1] < sizes[0] / 3 and abs(after / before - 1) < 0.02

"""Real checkpoints, on real text and images. The larger ones are a sweep."""

import json
import warnings
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import optax
import pytest
import sklearn.datasets
import transformers

import nnkit as nk
from nnkit import models
from nnkit.graph.graph import Graph
from tests.models.peers.families import (
    assert_generates,
    assert_serves,
    checkpoint,
    load_peer,
    outputs_of,
)
from tests.models.peers.test_configs import GPT, RESNET, TEXT, VIT
from tests.support import close, same

pytestmark = pytest.mark.download
DISTILGPT2 = "distilbert/distilgpt2"
GPT2 = "openai-community/gpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
VIT_BASE = "google/vit-base-patch16-224"
RESNET_50 = "microsoft/resnet-50"
SENTENCES = [
    "The capital of France is",
    "A neural network is a function with many parameters, which",
]


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def tokens(name, texts):
    return transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        (DISTILGPT2, GPT),
        (GPT2, GPT),
        (SMOLLM, TEXT | {"num_key_value_heads": 2}),
        (MINILM, TEXT),
        ("google-bert/bert-base-uncased", TEXT),
        ("google-bert/bert-base-multilingual-cased", TEXT),
        ("dslim/bert-base-NER", TEXT),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", TEXT),
        (VIT_BASE, VIT),
        (RESNET_50, RESNET),
    ],
)
def test_every_key_of_a_published_config_is_known(name, sizes, tmp_path):
    published = Path(huggingface_hub.hf_hub_download(name, "config.json"))
    config = json.loads(published.read_text()) | sizes
    checkpoint(tmp_path, config["architectures"][0], config)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with warnings.catch_warnings(action="error"):
        models.from_pretrained(tmp_path)


def padded_sentences(name):
    rows = tokens(name, SENTENCES)
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int32)
    ids[mask] = np.concatenate(rows)
    return {"ids": ids, "mask": mask}


@pytest.mark.parametrize("name", [MINILM, sweep(GPT2), sweep(SMOLLM)])
def test_text(name, tmp_path):
    x = padded_sentences(name)
    assert_serves(*models.from_pretrained(name), x, outputs_of(load_peer(name), x), tmp_path)


@pytest.mark.parametrize(("name", "count"), [(DISTILGPT2, 12), sweep(GPT2, 50), sweep(SMOLLM, 50)])
def test_logits_and_generation(name, count):
    model, state = models.from_pretrained(name)
    peer = load_peer(name)
    x = padded_sentences(name)
    close(nk.build(model)[1](state, x), outputs_of(peer, x), 1e-3)
    assert_generates(model, state, peer, tokens(name, SENTENCES), count)


@pytest.mark.parametrize("name", [RESNET_50, sweep(VIT_BASE)])
def test_images(name, tmp_path):
    photos = np.stack(sklearn.datasets.load_sample_images().images)[:, :, 106:533]
    x = np.asarray(nk.functional.resize(photos / 127.5 - 1, 224, antialias=True))
    assert_serves(*models.from_pretrained(name), x, outputs_of(load_peer(name), x), tmp_path)


def real_inputs(name, inputs):
    if "images" in inputs:
        photos = np.stack(sklearn.datasets.load_sample_images().images)[:, 100:324, 200:452]
        return {"images": np.float32(photos / 127.5 - 1)}
    text = transformers.AutoTokenizer.from_pretrained(name)(
        SENTENCES, padding=True, return_tensors="np"
    )
    ids, mask = text["input_ids"], text["attention_mask"].astype(bool)
    if "source" not in inputs:
        return {"ids": ids, "mask": mask}
    if "source_mask" in inputs:
        return {"source": ids, "source_mask": mask, "ids": ids[:, :5]}
    sweeps = np.sin(np.arange(32000) ** 2 / np.array([[1e5], [3e5]]))
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    mels = extractor(list(sweeps), sampling_rate=16000, return_tensors="np")["input_features"]
    return {"source": mels.swapaxes(1, 2), "ids": ids[:, :5]}


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "distilbert/distilbert-base-cased-distilled-squad",
        "distilbert/distilbert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        MPNET,
        "answerdotai/ModernBERT-base",
        "google-t5/t5-small",
        "google/flan-t5-small",
        "facebook/bart-large-mnli",
        "facebook/bart-large-cnn",
        "openai/whisper-tiny",
        "facebook/dinov2-small",
    ],
)
def test_a_published_checkpoint_of_each_family(name, tmp_path):
    with warnings.catch_warnings(action="error", category=UserWarning):
        model, state = models.from_pretrained(name)
    x = real_inputs(name, Graph(model).inputs)
    ours = nk.build(model)[1](state, x)
    peer = transformers.AutoModel.from_pretrained(name) if name == MPNET else load_peer(name)
    close(ours, outputs_of(peer, x), 2e-3)
    models.save_pretrained(tmp_path, model, state, like=name)
    close(ours, outputs_of(load_peer(tmp_path), x), 2e-3)
    same(real_inputs(tmp_path, Graph(model).inputs), x)
    (tmp_path / "model.safetensors").unlink()


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["google/flan-t5-small", "google/flan-t5-base"])
def test_flan_t5_in_float16(name):
    model, state = models.from_pretrained(name, dtype="float16")
    x = real_inputs(name, Graph(model).inputs)
    close(nk.build(model)[1](state, x), outputs_of(load_peer(name), x), 0.1)
    prompt = "translate English to German: The house is wonderful."
    assert models.pipeline(name, dtype="float16")(prompt) == models.pipeline(name)(prompt)


def prose(name, rows, length):
    """Next-token pairs from the descriptions of scikit-learn's data sets."""
    words = []
    for data_set in ("iris", "digits", "wine", "diabetes", "breast_cancer"):
        words += getattr(sklearn.datasets, f"load_{data_set}")().DESCR.split()
    ids = np.array(tokens(name, " ".join(words))[: rows * (length + 1)]).reshape(rows, -1)
    return ids[:, :-1], ids[:, 1:]


@pytest.mark.parametrize(("name", "rows"), [(DISTILGPT2, 1), sweep(GPT2, 4)])
def test_lora_lowers_the_loss_and_leaves_the_base(name, rows):
    base, start = models.from_pretrained(name)
    data = prose(name, rows, 32)
    model, state = models.lora(base, start, "*/attention")
    options = {"optimizer": optax.adam(2e-3), "epochs": 6, "progress": False}
    tuned = nk.fit(model, data, loss="cross_entropy", state=state, **options).state
    before = nk.evaluate(base, start, data, loss="cross_entropy")["loss"]
    after = nk.evaluate(model, tuned, data, loss="cross_entropy")["loss"]
    assert after < before - 0.5
    assert jax.tree.all(jax.tree.map(np.array_equal, tuned.frozen, start.params))


def size(state):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize(("name", "rows"), [(DISTILGPT2, 2), sweep(GPT2, 8)])
def test_int8_keeps_the_perplexity(name, rows):
    model, state = models.from_pretrained(name)
    small_model, small_state = models.quantize(model, state)
    data = prose(name, rows, 256)
    options = {"loss": None, "metrics": ["perplexity"], "batch_size": 2}
    before = nk.evaluate(model, state, data, **options)["perplexity"]
    after = nk.evaluate(small_model, small_state, data, **options)["perplexity"]
    print(f"perplexity {before:.2f} to {after:.2f}, bytes {size(state)} to {size(small_state)}")
    assert size(small_state) < size(state) / 3
    assert abs(after / before - 1) < 0.02

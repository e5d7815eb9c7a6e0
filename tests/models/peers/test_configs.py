"""Tiny random checkpoints of each family and option give transformers' outputs."""

import json
import shutil
import warnings
from contextlib import contextmanager

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import nnkit as nk
from nnkit import models
from nnkit.errors import DamagedFileError
from nnkit.models import from_pretrained
from tests.models.peers.families import outputs_of
from tests.support import close, labels, normal, python, refused, same

SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 24,
}
TEXT = {"vocab_size": 29, "max_position_embeddings": 20, **SIZES}
GPT = {"vocab_size": 29, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 20}
VIT = {"image_size": 12, "patch_size": 4, **SIZES}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 2]}
WHOLE = {"ids": labels(29, 2, 7)}
PADDED = {"ids": labels(29, 2, 5), "mask": np.arange(5) < np.array([[3], [5]])}
LLAMA = TEXT | {"tie_word_embeddings": True, "rope_theta": 30.0}
SMALL = {
    "GPT2LMHeadModel": GPT,
    "LlamaForCausalLM": LLAMA,
    "BertForMaskedLM": TEXT,
    "BertForSequenceClassification": TEXT,
    "BertForTokenClassification": TEXT,
    "ViTModel": VIT,
    "ResNetModel": RESNET,
}
CASES = [
    ("GPT2LMHeadModel", GPT),
    (
        "GPT2LMHeadModel",
        GPT | {"n_inner": 7, "activation_function": "relu", "tie_word_embeddings": False},
    ),
    ("LlamaForCausalLM", TEXT | {"rms_norm_eps": 0.1}),
    ("LlamaForCausalLM", TEXT | {"num_key_value_heads": 2, "head_dim": 6, "attention_bias": True}),
    ("LlamaForCausalLM", LLAMA),
    ("BertModel", TEXT | {"layer_norm_eps": 0.1, "type_vocab_size": 3}),
    ("BertForSequenceClassification", TEXT | {"num_labels": 3, "hidden_act": "gelu_new"}),
    ("BertForTokenClassification", TEXT),
    ("BertForMaskedLM", TEXT),
    ("ViTModel", VIT),
    ("ViTForImageClassification", VIT | {"num_labels": 5, "num_channels": 1}),
    ("ResNetModel", RESNET | {"layer_type": "basic", "downsample_in_first_stage": True}),
    ("ResNetForImageClassification", RESNET),
]


def checkpoint(folder, architecture="GPT2LMHeadModel", options=GPT, **saving):
    kind = getattr(transformers, architecture)
    torch.manual_seed(0)
    peer = kind(kind.config_class(**options)).eval()
    for name, tensor in peer.state_dict().items():
        if name.endswith("_var"):
            tensor.uniform_(0.5, 1.5)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.4)
    peer.save_pretrained(folder, **saving)
    return peer


def edit_config(folder, changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@contextmanager
def edited_tensors(folder):
    path = folder / "model.safetensors"
    stored = safetensors.torch.load_file(path)
    tensors = {name: tensor.clone() for name, tensor in stored.items()}
    yield tensors
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def load_peer(source):
    architecture = transformers.AutoConfig.from_pretrained(source).architectures[0]
    return getattr(transformers, architecture).from_pretrained(source, dtype=torch.float32).eval()


def assert_serves(model, state, x, expected, folder, tolerance=1e-3):
    """`predict`, `compile` and an exported program each give the expected outputs."""
    close(nk.build(model)[1](state, x), expected, tolerance)
    close(nk.compile(model, state)(x), expected, tolerance)
    path = folder / "model.jax"
    nk.export(path, model, state, x=x)
    close(jax.export.deserialize(bytearray(path.read_bytes())).call(x), expected, tolerance)
    path.unlink()


def assert_generates(model, state, peer, prompts, count):
    peer.generation_config.eos_token_id = None
    expected = []
    for prompt in prompts:
        ids = peer.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
        expected.append(ids[0].numpy())
    same(models.generate(model, state, prompts, count), expected)


@pytest.mark.parametrize(("architecture", "options"), CASES)
def test_outputs(tmp_path, architecture, options):
    peer = checkpoint(tmp_path, architecture, options, max_shard_size="4KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    model, state = from_pretrained(tmp_path)
    batches = [normal(2, 12, 12, options.get("num_channels", 3))]
    if "vocab_size" in options:
        types = {"types": labels(2, 2, 5)} if architecture.startswith("Bert") else {}
        batches = [WHOLE, PADDED | types]
    for x in batches:
        close(nk.build(model)[1](state, x), outputs_of(peer, x), 2e-4)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("GPT2LMHeadModel", GPT), ("LlamaForCausalLM", TEXT | {"num_key_value_heads": 2})],
)
def test_a_language_model_serves_and_generates(tmp_path, architecture, options):
    peer = checkpoint(tmp_path, architecture, options)
    model, state = from_pretrained(tmp_path)
    assert_serves(model, state, PADDED, outputs_of(peer, PADDED), tmp_path)
    assert_generates(model, state, peer, [[3, 4, 5], [6, 7, 8, 9, 10]], 12)


def test_a_vit_serves(tmp_path):
    peer = checkpoint(tmp_path, "ViTForImageClassification", VIT | {"image_size": [12, 12]})
    images = normal(2, 12, 12, 3)
    assert_serves(*from_pretrained(tmp_path), images, outputs_of(peer, images), tmp_path)


def test_half_precision_and_no_need_for_torch(tmp_path):
    checkpoint(tmp_path).bfloat16().save_pretrained(tmp_path)
    for dtype in ("float32", "bfloat16"):
        _, state = from_pretrained(tmp_path, dtype=dtype)
        assert {leaf.dtype.name for leaf in jax.tree.leaves(state)} == {dtype}
    code = "import sys, nnkit; nnkit.models.from_pretrained(sys.argv[1]); print(*sys.modules)"
    assert not {"torch", "transformers"} & set(python("-c", code, tmp_path).split())


def small(folder, architecture, changes=None):
    checkpoint(folder, architecture, SMALL[architecture])
    edit_config(folder, changes or {})


def assert_agrees(folder):
    model, state = from_pretrained(folder)
    close(nk.build(model)[1](state, WHOLE), outputs_of(load_peer(folder), WHOLE), 2e-4)


PLAIN_ROPE = {"rope_type": "default"}


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("GPT2LMHeadModel", {"num_attention_heads": 4}),
        ("GPT2LMHeadModel", {"n_layer": 5, "num_hidden_layers": 2, "is_causal": True}),
        ("GPT2LMHeadModel", {"reorder_and_upcast_attn": True, "is_decoder": True}),
        ("LlamaForCausalLM", {"rope_scaling": PLAIN_ROPE}),
        ("LlamaForCausalLM", {"rope_scaling": PLAIN_ROPE, "rope_theta": 5.0}),
        ("LlamaForCausalLM", {"rope_scaling": PLAIN_ROPE | {"rope_theta": 5.0}}),
        ("LlamaForCausalLM", {"rope_scaling": None, "rope_theta": 5.0, "pretraining_tp": 2}),
        ("LlamaForCausalLM", {"rope_parameters": PLAIN_ROPE | {"factor": 2.0}}),
        ("BertForSequenceClassification", {"tie_word_embeddings": False, "is_causal": False}),
    ],
)
def test_keys_that_overlap_are_read_as_transformers_reads_them(tmp_path, architecture, changes):
    small(tmp_path, architecture, changes)
    assert_agrees(tmp_path)


@pytest.mark.parametrize(
    "architecture", ["BertForSequenceClassification", "BertForTokenClassification"]
)
def test_classifier_dropout_acts_in_the_head_alone(tmp_path, architecture):
    rates = {
        "hidden_dropout_prob": 0,
        "attention_probs_dropout_prob": 0,
        "classifier_dropout": 0.75,
    }
    small(tmp_path, architecture, rates)
    with edited_tensors(tmp_path) as tensors:  # the logits are then the first two features
        tensors["classifier.weight"] = torch.eye(2, 16)
        tensors["classifier.bias"] = torch.zeros(2)
    model, state = from_pretrained(tmp_path)
    x = {"ids": labels(29, 32, 3)}
    logits, _ = nk.build(model, mode="train")[1](state, x, key=0)
    factors = np.asarray(logits) / outputs_of(load_peer(tmp_path), x)
    assert set(factors.round().flat) == {0, 4}


def test_a_loaded_classifier_is_the_model_of_its_builder(tmp_path):
    small(tmp_path, "BertForSequenceClassification", {"hidden_dropout_prob": 0.3})
    sizes = {"vocab_size": 29, "max_length": 20, "width": 16, "depth": 2, "heads": 4, "hidden": 24}
    assert from_pretrained(tmp_path)[0] == models.bert(classes=2, dropout=0.3, **sizes)


@pytest.mark.parametrize("stored", ["an equal head", "another head", "only the head"])
@pytest.mark.parametrize(
    ("architecture", "table"),
    [
        ("GPT2LMHeadModel", "transformer.wte.weight"),
        ("LlamaForCausalLM", "model.embed_tokens.weight"),
    ],
)
def test_a_stored_head_is_tied_only_to_its_equal(tmp_path, architecture, table, stored):
    small(tmp_path, architecture)
    with edited_tensors(tmp_path) as tensors:
        tensors["lm_head.weight"] = tensors[table].clone()
        if stored == "another head":
            tensors["lm_head.weight"][-1, -1] += 1
        if stored == "only the head":
            del tensors[table]
    assert_agrees(tmp_path)
    assert ("head" in from_pretrained(tmp_path)[1].params) == (stored == "another head")


@pytest.mark.parametrize(("leaf", "shape"), [("weight", (29, 16)), ("bias", (29,))])
def test_a_bert_whose_head_is_not_tied_is_refused(tmp_path, leaf, shape):
    small(tmp_path, "BertForMaskedLM")
    with edited_tensors(tmp_path) as tensors:
        tensors[f"cls.predictions.decoder.{leaf}"] = torch.ones(shape)
    with refused(f"decoder.{leaf}' differs"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("architecture", SMALL)
def test_a_key_that_transformers_does_not_read_changes_nothing(tmp_path, architecture):
    small(tmp_path, architecture)
    model, _ = from_pretrained(tmp_path)
    edit_config(tmp_path, {"_private": 1, "top_k": 3, "logit_scale": 0.5, "type": "mine"})
    with warnings.catch_warnings(action="error"):
        assert from_pretrained(tmp_path)[0] == model


def test_norms_may_have_their_names_from_tensorflow(tmp_path):
    small(tmp_path, "BertForMaskedLM")
    _, expected = from_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        for name in list(tensors):
            old_name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
            tensors[old_name] = tensors.pop(name)
    same(from_pretrained(tmp_path)[1], expected)


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        ("GPT2LMHeadModel", {"model_type": "opt"}, "model_type='opt'"),
        ("GPT2LMHeadModel", {"architectures": ["GPT2DoubleHeadsModel"]}, "GPT2DoubleHeads"),
        ("GPT2LMHeadModel", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx=True"),
        ("GPT2LMHeadModel", {"activation_function": "relu2"}, "function='relu2'"),
        ("GPT2LMHeadModel", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("GPT2LMHeadModel", {"is_causal": False}, "is_causal=False"),
        ("GPT2LMHeadModel", {"n_layer": 3}, "Missing tensors: 'h.2.attn"),
        ("GPT2LMHeadModel", {"n_layer": 1}, "Unused tensors: 'h.1.attn"),
        ("GPT2LMHeadModel", {"n_inner": 5}, r"\(16, 5\) from the tensor 'h.0.mlp.c_fc.weight'"),
        ("LlamaForCausalLM", {"is_causal": False}, "is_causal=False"),
        (
            "LlamaForCausalLM",
            {"rope_scaling": {"rope_type": "dynamic"}},
            "scaling.rope_type='dynamic'",
        ),
        ("LlamaForCausalLM", {"rope_scaling": {"type": "longrope"}}, "scaling.type='longrope'"),
        ("LlamaForCausalLM", {"rope_parameters": {"rope_type": "llama3"}}, "llama3"),
        ("LlamaForCausalLM", {"rope_scaling": 2}, "rope_scaling=2"),
        ("LlamaForCausalLM", {"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ("BertForMaskedLM", {"is_causal": True}, "is_causal=True"),
        ("BertForMaskedLM", {"tie_word_embeddings": False}, "tie_word_embeddings=False"),
        ("ViTModel", {"is_causal": True}, "is_causal=True"),
        ("ViTModel", {"image_size": [12, 8]}, "must be square"),
        ("ViTModel", {"patch_size": "4"}, "patch_size must be an integer"),
        ("LlamaForCausalLM", {"rope_scaling": {"rope_theta": "5"}}, "rope_scaling.rope_theta must"),
        ("LlamaForCausalLM", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("ResNetModel", {"depths": [2]}, "describes no model"),
    ],
)
def test_a_config_that_cannot_be_honoured(tmp_path, architecture, changes, message):
    small(tmp_path, architecture, changes)
    with refused(message):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("dtype", "message"), [(torch.float8_e4m3fn, "float8"), (torch.int8, "int8")]
)
def test_a_quantized_tensor_is_named(tmp_path, dtype, message):
    checkpoint(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        tensors["transformer.wpe.weight"] = tensors["transformer.wpe.weight"].to(dtype)
    with refused(f"wpe.weight.*{message}") as caught:
        from_pretrained(tmp_path)
    assert not isinstance(caught.value, DamagedFileError)


def test_pickled_weights_and_missing_folders(tmp_path):
    checkpoint(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with refused("pickled weights", FileNotFoundError):
        from_pretrained(tmp_path)
    with refused("no folder", FileNotFoundError):
        from_pretrained(tmp_path / "absent")


def test_a_folder_in_the_home_folder(tmp_path, monkeypatch):
    checkpoint(tmp_path / "model")
    monkeypatch.setenv("HOME", str(tmp_path))
    same(from_pretrained("~/model")[1], from_pretrained(tmp_path / "model")[1])


@pytest.fixture
def offline_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_cached_shards_load_offline(tmp_path, offline_cache):
    checkpoint(tmp_path / "model", max_shard_size="4KB")
    commit = "a" * 40
    repository = offline_cache / "models--someone--tiny"
    snapshot = shutil.copytree(tmp_path / "model", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    same(from_pretrained("someone/tiny")[1], from_pretrained(tmp_path / "model")[1])

    next(snapshot.glob("model-00002-*")).unlink()
    with refused("model-00002.*not in the cache", FileNotFoundError):
        from_pretrained("someone/tiny")
    with refused("config.json of someone/else is not in the cache", FileNotFoundError):
        from_pretrained("someone/else")


@pytest.mark.parametrize("name", ["", "two words", "a--b", "someone/", "a/b@main"])
def test_a_malformed_name(name, offline_cache):
    with refused("neither a folder nor a name on the hub"):
        from_pretrained(name)

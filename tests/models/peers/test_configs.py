"""A config's keys are read as transformers reads them, or refused."""

import warnings

import numpy as np
import pytest
import torch

import nnkit as nk
from nnkit import models
from nnkit.models import from_pretrained
from tests.models.peers.families import (
    assert_generates,
    assert_serves,
    checkpoint,
    edit_config,
    edited_tensors,
    load_peer,
    outputs_of,
)
from tests.support import close, labels, normal, refused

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


@pytest.mark.slow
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


@pytest.mark.parametrize("architecture", SMALL)
def test_a_key_that_transformers_does_not_read_changes_nothing(tmp_path, architecture):
    small(tmp_path, architecture)
    model, _ = from_pretrained(tmp_path)
    edit_config(tmp_path, {"_private": 1, "top_k": 3, "logit_scale": 0.5, "type": "mine"})
    with warnings.catch_warnings(action="error"):
        assert from_pretrained(tmp_path)[0] == model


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

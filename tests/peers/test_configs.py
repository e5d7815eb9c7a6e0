"""Tiny random checkpoints of each family and option give transformers' outputs."""

import json

import jax
import numpy as np
import pytest
import torch
import transformers

import nnkit as nk
from nnkit.models import from_pretrained
from tests.support import close, labels, normal, python, refused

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
CASES = [
    ("GPT2LMHeadModel", GPT),
    (
        "GPT2LMHeadModel",
        GPT | {"n_inner": 7, "activation_function": "relu", "tie_word_embeddings": False},
    ),
    ("LlamaForCausalLM", TEXT | {"rms_norm_eps": 0.1}),
    ("LlamaForCausalLM", TEXT | {"num_key_value_heads": 2, "head_dim": 6, "attention_bias": True}),
    ("LlamaForCausalLM", TEXT | {"tie_word_embeddings": True, "rope_theta": 30.0}),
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
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5) if name.endswith("_var") else tensor.normal_(0, 0.4)
    peer.save_pretrained(folder, **saving)
    return peer


def outputs_of(peer, x):
    """What transformers gives, in the form of our models."""
    names = {"ids": "input_ids", "mask": "attention_mask", "types": "token_type_ids"}
    with torch.no_grad():
        if isinstance(x, dict):
            result = peer(**{names[name]: torch.tensor(a).long() for name, a in x.items()})
        else:
            result = peer(torch.tensor(x).movedim(-1, 1))
    if "logits" in result:
        return result.logits.numpy()
    hidden, pooled = result.last_hidden_state, result.pooler_output.flatten(1)
    return {
        "hidden": (hidden.movedim(1, -1) if hidden.ndim == 4 else hidden).numpy(),
        "pooled": pooled.numpy(),
    }


@pytest.mark.parametrize(("architecture", "options"), CASES)
def test_outputs(tmp_path, architecture, options):
    peer = checkpoint(tmp_path, architecture, options, max_shard_size="4KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    model, state = from_pretrained(tmp_path)
    batches = [normal(2, 12, 12, options.get("num_channels", 3))]
    if "vocab_size" in options:
        batches = [
            {"ids": labels(29, 2, 7)},
            {"ids": labels(29, 2, 5), "mask": np.arange(5) < np.array([[3], [5]])},
        ]
        batches[1] |= {"types": labels(2, 2, 5)} if architecture.startswith("Bert") else {}
    for x in batches:
        close(nk.build(model)[1](state, x), outputs_of(peer, x), 2e-4)


def test_half_precision_and_no_need_for_torch(tmp_path):
    checkpoint(tmp_path).bfloat16().save_pretrained(tmp_path)
    for dtype in ("float32", "bfloat16"):
        assert {
            a.dtype.name for a in jax.tree.leaves(from_pretrained(tmp_path, dtype=dtype)[1])
        } == {dtype}
    code = "import sys, nnkit; nnkit.models.from_pretrained(sys.argv[1]); print(*sys.modules)"
    assert not {"torch", "transformers"} & set(python("-c", code, tmp_path).split())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5"}, "model_type='t5'"),
        ({"architectures": ["GPT2ForQuestionAnswering"]}, "GPT2ForQuestionAnswering"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=True"),
        ({"activation_function": "quick_gelu"}, "activation_function='quick_gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        (
            {"model_type": "llama", "architectures": None, "rope_scaling": {"rope_type": "yarn"}},
            "yarn",
        ),
        ({"n_layer": 3}, "Missing tensors: 'h.2.attn"),
        ({"n_layer": 1}, "Unused tensors: 'h.1.attn"),
        ({"n_inner": 5}, r"shape \(16, 5\) from the tensor 'h.0.mlp.c_fc.weight'"),
    ],
)
def test_a_config_that_cannot_be_honoured(tmp_path, changes, message):
    checkpoint(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with refused(message):
        from_pretrained(tmp_path)


def test_pickled_weights_and_missing_folders(tmp_path):
    checkpoint(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with refused("pickled weights", FileNotFoundError):
        from_pretrained(tmp_path)
    with refused("no folder", FileNotFoundError):
        from_pretrained(tmp_path / "absent")

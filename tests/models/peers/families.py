"""Tiny checkpoints of each of transformers' classes that nnkit loads, and comparisons with them.

The configs have their options off the defaults.
"""

import copy
import json
import warnings
from contextlib import contextmanager

import jax
import numpy as np
import safetensors.torch
import torch
import transformers

import nnkit as nk
from nnkit import models
from nnkit.graph.graph import Graph
from nnkit.models import from_pretrained
from tests.support import close, labels, normal, same

SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 24,
}
TEXT = {"vocab_size": 29, "max_position_embeddings": 40, "pad_token_id": 1, **SIZES}
TEXT |= {"bos_token_id": 0, "eos_token_id": 2}
BERT = TEXT | {"layer_norm_eps": 0.01, "hidden_act": "gelu_new"}
DECODER = TEXT | {"num_key_value_heads": 2, "rms_norm_eps": 0.01}
SEQ2SEQ = {
    "vocab_size": 29,
    "d_model": 16,
    "encoder_layers": 2,
    "decoder_layers": 1,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 20,
    "activation_function": "relu",
    "scale_embedding": True,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "decoder_start_token_id": 3,
}
T5 = {
    "vocab_size": 29,
    "d_model": 16,
    "d_kv": 6,
    "d_ff": 24,
    "num_layers": 2,
    "num_decoder_layers": 3,
    "num_heads": 2,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 6,
    "layer_norm_epsilon": 0.01,
    "pad_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
IMAGE = SIZES | {"image_size": 12, "patch_size": 4, "layer_norm_eps": 0.01}
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 10}
WINDOWS = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
TWO_ROPES = {
    "full_attention": {"rope_type": "linear", "rope_theta": 70.0, "factor": 2.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 9.0},
}
BIASES = dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)
CLIP_TEXT = TEXT | {"hidden_size": 8, "eos_token_id": 5, "hidden_act": "gelu", "projection_dim": 6}

# By the start of a class's name.
CONFIGS = {
    "Bert": BERT,
    "DistilBert": {"vocab_size": 29, "dim": 16, "n_layers": 2, "n_heads": 4, "hidden_dim": 24}
    | {"activation": "relu", "pad_token_id": 1},
    "Roberta": BERT,
    "XLMRoberta": BERT | {"type_vocab_size": 1},
    "MPNet": BERT,
    "ModernBert": TEXT
    | BIASES
    | {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 4}
    | {"rope_parameters": TWO_ROPES, "classifier_pooling": "mean", "norm_eps": 0.01}
    | {"cls_token_id": 0, "sep_token_id": 2, "classifier_activation": "silu"},
    "GPT2": {"vocab_size": 29, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 40}
    | {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2},
    "Llama": DECODER | {"rope_parameters": LLAMA_3, "mlp_bias": True},
    "Mistral": DECODER | {"sliding_window": 3, "head_dim": 6},
    "Mixtral": DECODER | {"num_local_experts": 5, "num_experts_per_tok": 3, "sliding_window": 4},
    "Qwen2": DECODER | WINDOWS | {"rope_parameters": YARN},
    "Qwen3": DECODER
    | WINDOWS
    | {"head_dim": 6, "attention_bias": True, "tie_word_embeddings": True},
    "Gemma3": DECODER
    | {"head_dim": 6, "sliding_window": 3, "sliding_window_pattern": 2}
    | {"query_pre_attn_scalar": 9, "final_logit_softcapping": 3.0, "rope_parameters": TWO_ROPES},
    "T5": T5,
    "Bart": SEQ2SEQ | {"max_position_embeddings": 40},
    "Whisper": SEQ2SEQ
    | {"num_mel_bins": 5, "max_source_positions": 6, "max_target_positions": 40}
    | {"begin_suppress_tokens": None, "classifier_proj_size": 7},
    "ViT": IMAGE,
    "Dinov2": IMAGE | {"image_size": 20, "mlp_ratio": 2, "qkv_bias": False},
    "CLIP": {"text_config": CLIP_TEXT, "vision_config": IMAGE, "projection_dim": 7},
    "CLIPText": CLIP_TEXT | {"eos_token_id": 2},
    "CLIPVision": IMAGE | {"projection_dim": 6},
    "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]},
    "ConvNext": {"hidden_sizes": [4, 8], "depths": [2, 1], "num_stages": 2, "patch_size": 2}
    | {"hidden_act": "relu", "layer_norm_eps": 0.01},
}


def config_of(architecture):
    start = max(filter(architecture.startswith, CONFIGS), key=len)
    classes = {"num_labels": 5} if architecture.endswith("Classification") else {}
    return CONFIGS[start] | classes


def text(length, pad=1):
    """Three rows of unequal lengths, each with a 5 inside it and a 2 at its end."""
    lengths = np.array([[length], [length - 3], [length - 1]])
    ids = labels(23, 3, length) + 6
    ids[:, 2] = 5
    ids[np.arange(length) == lengths - 1] = 2
    mask = np.arange(length) < lengths
    return np.where(mask, ids, pad), mask


def inputs_for(names):
    """A padded batch for a model with inputs of these names."""
    ids, mask = text(9)
    x = {"ids": ids, "mask": mask, "images": normal(3, 12, 12, 3)}
    if "source" in names:
        source = ids if "source_mask" in names else normal(3, 12, 5)
        x = {"source": source, "source_mask": mask, "ids": labels(29, 3, 7)}
    return {name: value for name, value in x.items() if name in names}


def _arguments(x):
    names = {"ids": "input_ids", "mask": "attention_mask", "types": "token_type_ids"}
    if "source" in x:
        names = {"source": "input_ids", "source_mask": "attention_mask", "ids": "decoder_input_ids"}
    arguments = {}
    for name, value in x.items():
        tensor = torch.tensor(np.asarray(value))
        if tensor.is_floating_point():
            channels_first = tensor.movedim(-1, 1).contiguous()
            arguments["pixel_values" if name == "images" else "input_features"] = channels_first
        else:
            arguments[names[name]] = tensor.long()
    return arguments


def outputs_of(peer, x):
    """What transformers gives, in the form of our models."""
    with torch.no_grad():
        result = peer(**_arguments(x if isinstance(x, dict) else {"images": x}))
    if "logits" in result:
        return result.logits.numpy()
    names = {
        "last_hidden_state": "hidden",
        "pooler_output": "pooled",
        "start_logits": "start",
        "end_logits": "end",
        "prediction_logits": "logits",
        "seq_relationship_logits": "next_sentence",
        "logits_per_image": "logits",
        "image_embeds": "image_embeds",
        "text_embeds": "text_embeds",
    }
    outputs = {ours: result[name] for name, ours in names.items() if name in result}
    if "pooled" in outputs:
        outputs["pooled"] = outputs["pooled"].flatten(1)
    if "hidden" in outputs and outputs["hidden"].ndim == 4:
        outputs["hidden"] = outputs["hidden"].movedim(1, -1)
    return {name: output.numpy() for name, output in outputs.items()}


def checkpoint(folder, architecture, options, **saving):
    """Save a model of transformers with random weights, and return it."""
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


def written(folder, architecture, **changes):
    return checkpoint(folder, architecture, copy.deepcopy(config_of(architecture) | changes))


def loaded(folder, **options):
    with warnings.catch_warnings(action="error"):
        return from_pretrained(folder, **options)


def reopened(folder, architecture):
    """transformers' model of a saved folder, which has no tensor too few or too many."""
    assert transformers.AutoConfig.from_pretrained(folder).architectures == [architecture]
    kind = getattr(transformers, architecture)
    peer, report = kind.from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    assert not any(report.values())
    return peer.eval()


def assert_agree(model, state, peer, x=None):
    x = x or inputs_for(Graph(model).inputs)
    ours, theirs = nk.build(model)[1](state, x), outputs_of(peer, x)
    if "WithProjection" in type(peer).__name__:
        del ours["pooled"]  # which transformers does not give here
    if "mask" in x:  # a padded place whose window holds only padding attends to nothing

        def real(output):
            return np.asarray(output)[x["mask"]] if output.shape[:2] == x["mask"].shape else output

        ours, theirs = jax.tree.map(real, (ours, theirs))
    close(ours, theirs, 1e-4)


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

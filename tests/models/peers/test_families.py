"""Every architecture of every family loads from transformers and saves back, with equal outputs."""

import jax
import numpy as np
import optax
import pytest
import torch
import transformers

import nnkit as nk
from nnkit import models
from nnkit.graph.graph import Graph
from nnkit.models import save_pretrained
from nnkit.models.families.family import FAMILIES
from tests.models.peers.families import (
    assert_agree,
    edit_config,
    edited_tensors,
    inputs_for,
    loaded,
    reopened,
    written,
)
from tests.support import close, labels, normal, refused, same, swept

ARCHITECTURES = [name for family in FAMILIES.values() for name in family.architectures]
ARCHITECTURES.remove("T5WithLMHeadModel")  # an old name, which only configs still have
# One of each family, and each head whose code is not shared.
IN_CI = """
    BertForPreTraining BertForQuestionAnswering DistilBertForSequenceClassification
    RobertaForSequenceClassification XLMRobertaForMaskedLM MPNetModel
    ModernBertForSequenceClassification GPT2Model GPT2ForSequenceClassification LlamaModel
    MistralForCausalLM MixtralForCausalLM Qwen2ForCausalLM Qwen3ForTokenClassification
    Gemma3ForCausalLM T5ForConditionalGeneration BartForConditionalGeneration
    BartForSequenceClassification WhisperForConditionalGeneration ViTModel
    Dinov2ForImageClassification CLIPModel ResNetForImageClassification ConvNextModel
""".split()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", swept(ARCHITECTURES, IN_CI))
def test_an_architecture_loads_and_saves(architecture, tmp_path):
    peer = written(tmp_path / "in", architecture)
    model, state = loaded(tmp_path / "in")
    assert_agree(model, state, peer)
    changed = jax.tree.map(lambda leaf: np.asarray(leaf) * 1.1, state)
    save_pretrained(tmp_path / "out", model, changed, like=tmp_path / "in")
    assert_agree(model, changed, reopened(tmp_path / "out", architecture))
    again, restored = loaded(tmp_path / "out")
    assert again == model
    close(restored, changed, 1e-6)


FLAN = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
VARIANTS = {
    "flan": ("T5ForConditionalGeneration", FLAN),
    "gated dinov2": ("Dinov2Model", {"use_swiglu_ffn": True, "image_size": 8, "qkv_bias": True}),
    "dinov2 at its size": ("Dinov2Model", {"image_size": 12}),
    "no window": ("MistralForCausalLM", {"sliding_window": None, "hidden_act": "gelu"}),
    "unused window": ("Qwen2ForCausalLM", {"use_sliding_window": False}),
    "untied modernbert": ("ModernBertForMaskedLM", {"tie_word_embeddings": False}),
    "plain modernbert": (
        "ModernBertForSequenceClassification",
        {"classifier_pooling": "cls", "attention_bias": False, "norm_bias": False},
    ),
    "no scales": ("ConvNextModel", {"layer_scale_init_value": 0.0}),
    "other padding": ("RobertaModel", {"pad_token_id": 5}),
    "capped attention": ("Gemma3ForCausalLM", {"attn_logit_softcapping": 0.5}),
}


@pytest.mark.parametrize("variant", swept(VARIANTS, ["flan", "gated dinov2"]))
def test_other_options(variant, tmp_path):
    architecture, changes = VARIANTS[variant]
    peer = written(tmp_path / "in", architecture, **changes)
    model, state = loaded(tmp_path / "in")
    assert_agree(model, state, peer)
    save_pretrained(tmp_path / "out", model, state, like=tmp_path / "in")
    assert_agree(model, state, reopened(tmp_path / "out", architecture))


OLD = {"rope_parameters": None, "layer_types": None}
LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}
SPELLINGS = {
    "Gemma3ForCausalLM": OLD
    | LINEAR
    | {"rope_theta": 7.0, "rope_local_base_freq": 3.0, "sliding_window_pattern": 2},
    "ModernBertModel": OLD
    | {"global_rope_theta": 7.0, "local_rope_theta": 3.0, "global_attn_every_n_layers": 2},
    "Qwen2ForCausalLM": OLD
    | {"rope_theta": 7.0, "rope_scaling": {"type": "yarn", "factor": 4.0, "beta_fast": 3.0}},
    "LlamaForCausalLM": {"rope_theta": 7.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
}


@pytest.mark.parametrize("architecture", swept(SPELLINGS, ["Gemma3ForCausalLM"]))
def test_the_spellings_of_older_configs(architecture, tmp_path):
    written(tmp_path, architecture)
    edit_config(tmp_path, SPELLINGS[architecture])
    assert_agree(*loaded(tmp_path), reopened(tmp_path, architecture))


def test_a_mistral_with_layer_types_is_transformers_ministral(tmp_path):
    written(tmp_path, "MistralForCausalLM")
    edit_config(tmp_path, {"layer_types": ["full_attention", "sliding_attention"]})
    model, state = loaded(tmp_path)
    save_pretrained(tmp_path / "out", model, state, like=tmp_path)
    for folder in (tmp_path, tmp_path / "out"):
        assert_agree(model, state, transformers.AutoModelForCausalLM.from_pretrained(folder))
    edit_config(tmp_path, {"layer_types": None, "sliding_window": 30})
    with refused("'blocks/0/attention' has window=None, and not 30"):
        save_pretrained(tmp_path / "out", model, state, like=tmp_path)


def test_whisper_masks_as_much_as_transformers_does(tmp_path):
    masks = {"mask_time_prob": 0.3, "mask_time_length": 3, "mask_time_min_masks": 1}
    masks |= {"mask_feature_prob": 0.3, "mask_feature_length": 2, "apply_spec_augment": True}
    peer = written(tmp_path, "WhisperModel", **masks).train()
    model, state = loaded(tmp_path)
    predict = nk.build(nk.extract(model, "mel_masks"), mode="train")[1]
    np.random.seed(0)
    ours = [predict(state, np.ones((8, 12, 5)), key=key)[0] for key in range(1000)]
    theirs = [peer._mask_input_features(torch.ones(8, 5, 12)).mT.numpy() for _ in range(1000)]
    close(np.mean(ours, (0, 1)), np.mean(theirs, (0, 1)), 0.03)


@pytest.mark.parametrize("dtype", ["bfloat16", *swept(["float16"], [])])
def test_gemma_in_half_precision_is_saved_as_it_was(dtype, tmp_path):
    peer = written(tmp_path / "in", "Gemma3ForCausalLM").to(getattr(torch, dtype))
    peer.save_pretrained(tmp_path / "in")
    model, state = loaded(tmp_path / "in", dtype=dtype)
    x = inputs_for(["ids"])
    for adapted in [(model, state), models.lora(model, state, "*/attention")]:
        assert jax.eval_shape(nk.build(adapted[0])[1], adapted[1], x).dtype == dtype
        save_pretrained(tmp_path / "out", *adapted, like=tmp_path / "in")
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
        torch.testing.assert_close(saved.state_dict(), peer.state_dict(), rtol=0, atol=0)


def test_a_t5_with_a_head_of_its_own(tmp_path):
    architecture = "T5ForConditionalGeneration"
    written(tmp_path, architecture, **FLAN)
    with edited_tensors(tmp_path) as tensors:
        tensors["lm_head.weight"] = torch.tensor(normal(29, 16))
        tensors["encoder.embed_tokens.weight"] = tensors.pop("shared.weight")
    model, state = loaded(tmp_path)
    same(state.params["head"]["kernel"], normal(29, 16).T)
    same(state.params["tokens"]["table"], tensors["encoder.embed_tokens.weight"].numpy())
    save_pretrained(tmp_path, model, state, like=tmp_path)
    assert_agree(model, state, reopened(tmp_path, architecture))


def test_clip_compares_any_number_of_images_with_any_number_of_texts(tmp_path):
    peer = written(tmp_path, "CLIPModel")
    x = inputs_for(["ids", "mask"]) | {"images": normal(2, 12, 12, 3)}
    assert_agree(*loaded(tmp_path), peer, x)


NEW_HEADS = {
    "BertForMaskedLM": "BertForSequenceClassification",
    "BertForPreTraining": "BertForSequenceClassification",
    "BertForTokenClassification": "BertForTokenClassification",
    "DistilBertForQuestionAnswering": "DistilBertForSequenceClassification",
    "RobertaModel": "RobertaForSequenceClassification",
    "XLMRobertaForMaskedLM": "XLMRobertaForSequenceClassification",
    "MPNetModel": "MPNetForSequenceClassification",
    "ModernBertForMaskedLM": "ModernBertForSequenceClassification",
    "ModernBertForQuestionAnswering": "ModernBertForSequenceClassification",
    "GPT2LMHeadModel": "GPT2ForSequenceClassification",
    "LlamaForCausalLM": "LlamaForSequenceClassification",
    "MistralModel": "MistralForSequenceClassification",
    "MixtralForCausalLM": "MixtralForSequenceClassification",
    "Qwen2ForQuestionAnswering": "Qwen2ForSequenceClassification",
    "Qwen3ForCausalLM": "Qwen3ForSequenceClassification",
    "Gemma3ForCausalLM": "Gemma3TextForSequenceClassification",
    "T5ForConditionalGeneration": "T5ForSequenceClassification",
    "BartForConditionalGeneration": "BartForSequenceClassification",
    "WhisperForConditionalGeneration": "WhisperForAudioClassification",
    "ViTModel": "ViTForImageClassification",
    "Dinov2Model": "Dinov2ForImageClassification",
    "CLIPModel": "CLIPForImageClassification",
    "ResNetForImageClassification": "ResNetForImageClassification",
    "ConvNextForImageClassification": "ConvNextForImageClassification",
}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", swept(NEW_HEADS, ["LlamaForCausalLM"]))
def test_a_new_head_is_trained_with_lora_and_saved(architecture, tmp_path):
    written(tmp_path / "in", architecture)
    _, stored = loaded(tmp_path / "in")
    model, state = loaded(tmp_path / "in", classes=3)
    for layer in state.params.keys() & stored.params.keys() - {"classifier"}:
        same(state.params[layer], stored.params[layer])
    model, state = models.lora(model, state, "*", rank=2)
    x = inputs_for(Graph(model).inputs)
    y = labels(3, 3, 9) if "Token" in architecture else labels(3, 3)
    options = {"loss": "cross_entropy", "optimizer": optax.adam(0.01), "progress": False}
    tuned = nk.fit(model, (x, y), state=state.unfreeze("classifier/*"), epochs=2, **options).state
    save_pretrained(tmp_path / "out", model, tuned, like=tmp_path / "in", labels=["a", "é", "c"])
    peer = reopened(tmp_path / "out", NEW_HEADS[architecture])
    assert peer.config.id2label == {0: "a", 1: "é", 2: "c"}
    assert_agree(model, tuned, peer)

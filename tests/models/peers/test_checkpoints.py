"""What loading and saving do alike for all families: dtypes, ties, new heads, folders and caches."""

import json
import shutil

import huggingface_hub
import jax
import numpy as np
import pytest
import torch
import transformers

import nnkit as nk
from nnkit import models
from nnkit.errors import DamagedFileError
from nnkit.models import from_pretrained, save_pretrained
from tests.models.peers.families import (
    assert_agree,
    checkpoint,
    edit_config,
    edited_tensors,
    inputs_for,
    loaded,
    outputs_of,
    reopened,
    written,
)
from tests.models.peers.test_configs import GPT, assert_agrees, small
from tests.support import close, python, refused, same
from tests.weights.test_int4 import as_floats


@pytest.mark.slow
def test_half_precision_and_no_need_for_torch(tmp_path):
    checkpoint(tmp_path, "GPT2LMHeadModel", GPT).bfloat16().save_pretrained(tmp_path)
    for dtype in ("float32", "bfloat16"):
        _, state = from_pretrained(tmp_path, dtype=dtype)
        assert {leaf.dtype.name for leaf in jax.tree.leaves(state)} == {dtype}
    code = "import sys, nnkit; nnkit.models.from_pretrained(sys.argv[1]); print(*sys.modules)"
    assert not {"torch", "transformers"} & set(python("-c", code, tmp_path).split())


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


def test_norms_may_have_their_names_from_tensorflow(tmp_path):
    small(tmp_path, "BertForMaskedLM")
    _, expected = from_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        for name in list(tensors):
            old_name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
            tensors[old_name] = tensors.pop(name)
    same(from_pretrained(tmp_path)[1], expected)


@pytest.mark.parametrize(
    ("dtype", "message"), [(torch.float8_e4m3fn, "float8"), (torch.int8, "int8")]
)
def test_a_quantized_tensor_is_named(tmp_path, dtype, message):
    checkpoint(tmp_path, "GPT2LMHeadModel", GPT)
    with edited_tensors(tmp_path) as tensors:
        tensors["transformer.wpe.weight"] = tensors["transformer.wpe.weight"].to(dtype)
    with refused(f"wpe.weight.*{message}") as caught:
        from_pretrained(tmp_path)
    assert not isinstance(caught.value, DamagedFileError)


def test_pickled_weights_and_missing_folders(tmp_path):
    checkpoint(tmp_path, "GPT2LMHeadModel", GPT)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with refused("pickled weights", FileNotFoundError):
        from_pretrained(tmp_path)
    with refused("no folder", FileNotFoundError):
        from_pretrained(tmp_path / "absent")


def test_a_folder_in_the_home_folder(tmp_path, monkeypatch):
    checkpoint(tmp_path / "model", "GPT2LMHeadModel", GPT)
    monkeypatch.setenv("HOME", str(tmp_path))
    same(from_pretrained("~/model")[1], from_pretrained(tmp_path / "model")[1])


@pytest.fixture
def offline_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_cached_shards_load_offline(tmp_path, offline_cache):
    checkpoint(tmp_path / "model", "GPT2LMHeadModel", GPT, max_shard_size="4KB")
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


def test_a_body_under_the_config_of_a_language_model_loads_bare(tmp_path):
    written(tmp_path, "MPNetModel")
    expected = loaded(tmp_path)
    edit_config(tmp_path, {"architectures": ["MPNetForMaskedLM"]})
    model, state = loaded(tmp_path)
    assert model == expected[0]
    same(state, expected[1])
    edit_config(tmp_path, {"architectures": ["MPNetForTokenClassification"]})
    with refused("Missing tensors: 'classifier.bias'"):
        from_pretrained(tmp_path)


@pytest.mark.slow
def test_other_heads_on_request(tmp_path):
    written(tmp_path / "in" / "inner", "RobertaForSequenceClassification")
    source = {"like": tmp_path / "in", "subfolder": "inner"}
    model, state = loaded(tmp_path / "in", subfolder="inner", classes=4, head="tokens")
    save_pretrained(tmp_path / "tokens", model, state, **source)
    assert_agree(model, state, reopened(tmp_path / "tokens", "RobertaForTokenClassification"))
    with refused(
        "no weights for 'transform', 'head_norm', 'head' of head='vocabulary'.*fresh=True"
    ):
        from_pretrained(tmp_path / "tokens", head="vocabulary")
    assert "transform" in loaded(tmp_path / "tokens", head="vocabulary", fresh=True)[1].params
    model, state = loaded(tmp_path / "tokens", head="answers")
    save_pretrained(tmp_path / "answers", model, state, **source)
    assert_agree(model, state, reopened(tmp_path / "answers", "RobertaForQuestionAnswering"))
    with refused("no head='answers' with classes"):
        from_pretrained(tmp_path / "tokens", head="answers", classes=2)
    with refused("classes"):
        from_pretrained(tmp_path / "tokens", classes=0)


@pytest.mark.slow
def test_a_head_made_by_surgery_is_saved_only_if_transformers_has_it(tmp_path):
    written(tmp_path / "in", "BertModel")
    body, start = loaded(tmp_path / "in")

    def saved(head):
        model = body["pooled"] >> head
        state = nk.build(model)[0](0, start=start)
        save_pretrained(tmp_path / "out", model, state, like=tmp_path / "in")
        return model, state

    with refused("BertForSequenceClassification: its weights fit, but it computes other outputs"):
        saved(nk.relu() >> nk.dense(3))
    with refused("has besides 'dense_0/kernel'"):
        saved(nk.dense(4) >> nk.dense(3))
    assert not (tmp_path / "out").exists()
    model, state = saved(nk.dropout(0.3) >> nk.dense(3))
    assert_agree(model, state, reopened(tmp_path / "out", "BertForSequenceClassification"))


def test_a_pooled_body_is_saved_with_the_files_of_sentence_transformers(tmp_path):
    peer = written(tmp_path / "in", "BertModel")
    files = {
        "modules.json": json.dumps(
            [
                {"path": path, "type": f"sentence_transformers.models.{kind}"}
                for path, kind in [
                    ("", "Transformer"),
                    ("1_Pooling", "Pooling"),
                    ("2_Normalize", "Normalize"),
                ]
            ]
        ),
        "1_Pooling/config.json": json.dumps({"pooling_mode_mean_tokens": True}),
        "vocab.txt": "a\nb\n",
    }
    for name, content in files.items():
        (tmp_path / "in" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "in" / name).write_text(content)
    body, state = loaded(tmp_path / "in")
    model = nk.extract(body, body["hidden"]) >> nk.mean(1) >> nk.l2_normalize()
    save_pretrained(tmp_path / "out", model, state, like=tmp_path / "in")
    assert {name: (tmp_path / "out" / name).read_text() for name in files} == files
    x = inputs_for(["ids", "mask"])
    same(outputs_of(reopened(tmp_path / "out", "BertModel"), x), outputs_of(peer, x))


def test_a_small_adapter_outlives_its_merge_into_bfloat16(tmp_path):
    written(tmp_path / "in", "LlamaForCausalLM")
    model, state = models.lora(*loaded(tmp_path / "in", dtype="bfloat16"), "*/attention", rank=1)
    state = state.replace(params=jax.tree.map(lambda a: np.full_like(a, 0.003), state.params))
    save_pretrained(tmp_path / "out", model, state, like=tmp_path / "in")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    merged = saved.model.layers[0].self_attn.q_proj.weight.detach().numpy().T
    update = merged - np.float32(state.frozen["blocks/0/attention"]["query_kernel"])
    assert update.min() > 0.98 * update.max() > 0


@pytest.mark.parametrize("activations", [False, True])
def test_an_int8_pooler_that_the_model_has_lost_is_saved(activations, tmp_path):
    peer = written(tmp_path / "in", "BertModel")
    body, state = models.quantize(*loaded(tmp_path / "in"), activations=activations)
    model = nk.extract(body, body["hidden"]) >> nk.mean(1)
    save_pretrained(tmp_path / "out", model, state, like=tmp_path / "in")
    saved = reopened(tmp_path / "out", "BertModel").pooler.dense.weight
    close(saved.detach().numpy(), peer.pooler.dense.weight.detach().numpy(), 0.01)


@pytest.mark.sweep
def test_four_bits_are_saved_as_floats_with_a_pooler_that_the_model_has_lost(tmp_path):
    written(tmp_path / "in", "BertModel")
    body, state = models.quantize(*loaded(tmp_path / "in"), bits=4, group_size=8)
    model = nk.extract(body, body["hidden"]) >> nk.mean(1)
    save_pretrained(tmp_path / "out", model, state, like=tmp_path / "in")
    close(loaded(tmp_path / "out")[1], as_floats(state).unfreeze("*"))


@pytest.mark.parametrize("activations", [False, True])
def test_int8_is_saved_as_the_weights_that_it_stands_for(activations, tmp_path):
    written(tmp_path / "in", "Qwen3ForCausalLM")
    model, state = models.quantize(*loaded(tmp_path / "in"), activations=activations)
    save_pretrained(tmp_path / "out", model, state, like=tmp_path / "in")
    x = inputs_for(["ids"])
    expected = outputs_of(reopened(tmp_path / "out", "Qwen3ForCausalLM"), x)
    close(nk.build(model)[1](state, x), expected, 2e-3 if activations else 1e-4)


def test_half_precision_is_saved_as_it_is(tmp_path):
    written(tmp_path / "in", "GPT2LMHeadModel")
    model, state = loaded(tmp_path / "in", dtype="bfloat16")
    save_pretrained(tmp_path / "out", model, state, like=tmp_path / "in")
    assert transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "out").dtype == torch.bfloat16
    same(loaded(tmp_path / "out", dtype="bfloat16")[1], state)


def test_what_cannot_be_saved_is_refused_before_anything_is_written(tmp_path):
    written(tmp_path / "bert", "BertForSequenceClassification")
    written(tmp_path / "gpt2", "GPT2Model")
    model, state = loaded(tmp_path / "bert")
    for names in (["a", "b"], list("abcdd")):
        with refused("5 classes"):
            save_pretrained(tmp_path / "out", model, state, like=tmp_path / "bert", labels=names)
    with refused("in their order", TypeError):
        save_pretrained(tmp_path / "out", model, state, like=tmp_path / "bert", labels="abcde")
    with refused("none of transformers' architectures"):
        save_pretrained(tmp_path / "out", model, state, like=tmp_path / "gpt2")
    with refused("does not fit"):
        save_pretrained(tmp_path / "out", model, nk.ModelState(), like=tmp_path / "bert")
    assert not (tmp_path / "out").exists()

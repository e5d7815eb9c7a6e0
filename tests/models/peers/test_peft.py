"""Adapters go to peft and come from it with the same logits."""

import dataclasses
import json

import jax
import numpy as np
import optax
import peft
import pytest
import safetensors.numpy
import torch
import transformers

import nnkit as nk
from nnkit import models
from nnkit.compiler.state import flat
from nnkit.graph.graph import Graph
from nnkit.models.families.family import FAMILIES
from nnkit.models.hub.peft import config as lora_config
from tests.models.peers.families import (
    assert_agree,
    inputs_for,
    load_peer,
    loaded,
    outputs_of,
    reopened,
    written,
)
from tests.support import close, labels, random_like, refused, swept

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ARCHITECTURES = [
    name for family in FAMILIES.values() for name in family.architectures if "WithLM" not in name
]
LLAMA, GPT2, T5 = "LlamaForCausalLM", "GPT2LMHeadModel", "T5ForConditionalGeneration"
sweep = pytest.mark.sweep


def adapted(folder, peer, **options):
    """Give a model of transformers random adapters, and save those."""
    torch.manual_seed(1)
    wrapped = peft.get_peft_model(peer, peft.LoraConfig(**{"r": 3, "lora_alpha": 5} | options))
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.3)
    wrapped.save_pretrained(folder)
    return wrapped.base_model.model.eval()


def in_peft(folder, peer):
    """A model of transformers with a saved adapter, which has no tensor too few or too many."""
    wrapped = peft.PeftModel.from_pretrained(peer, folder)
    report = wrapped.load_adapter(folder, "default")
    assert not report.missing_keys and not report.unexpected_keys
    return wrapped.base_model.model.eval()


def fresh_peer(folder, architecture, **options):
    return getattr(transformers, architecture).from_pretrained(folder, **options).eval()


def base_at(folder, architecture, **changes):
    written(folder / "base", architecture, **changes)
    return folder / "base"


def tuned(model, state, where="*", **options):
    """`lora`, with random adapters."""
    model, state = models.lora(model, state, where, **{"rank": 2, "alpha": 3} | options)
    return model, shaken(state)


def shaken(state):
    return state.replace(params=random_like(state.params, scale=0.3))


def assert_saves(model, state, base, folder, peer=None):
    """peft, and nnkit again, compute from the saved adapter what the model does."""
    models.save_pretrained(folder, model, state, like=base, merge=False)
    peer = in_peft(folder, peer or load_peer(base))
    assert_agree(model, state, peer)
    again = loaded(folder)
    assert_agree(*again, peer)
    return again


def edit(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def matrices(peer):
    """All dense layers and 2D convolutions, but a tied head and those in groups.

    transformers' Whisper does not run once peft has wrapped its 1D convolutions.
    """
    kinds = (torch.nn.Linear, torch.nn.Conv2d, transformers.Conv1D)
    head = peer.get_output_embeddings()
    return [
        name
        for name, module in peer.named_modules()
        if isinstance(module, kinds) and module is not head and getattr(module, "groups", 1) == 1
    ]


@pytest.mark.parametrize("architecture", swept(ARCHITECTURES, [GPT2]))
def test_every_class_both_ways(architecture, tmp_path):
    base = base_at(tmp_path, architecture)
    peer = load_peer(base)
    peer = adapted(tmp_path / "theirs", peer, target_modules=matrices(peer))
    model, state = loaded(tmp_path / "theirs")
    assert_agree(model, state, peer)
    assert_saves(model, shaken(state), base, tmp_path / "trained on")


@sweep
@pytest.mark.parametrize("family", FAMILIES)
def test_all_that_lora_reaches_is_saved(family, tmp_path):
    names = [name for name in FAMILIES[family].architectures if name in ARCHITECTURES]
    heads = [name for name in names if FAMILIES[family].architectures[name].head == "vocabulary"]
    base = base_at(tmp_path, (heads or names)[0])
    where = {"mixtral": ["tokens", "*/attention", "head"], "resnet": "*conv*"}.get(family, "*")
    model, state = tuned(*loaded(base), where)
    again = assert_saves(model, state, base, tmp_path / "ours")
    assert again[0] == model
    close(flat(again[1].params), flat(state.params))


@sweep
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_any_weight_may_train_beside_the_adapters(architecture, tmp_path):
    base = base_at(tmp_path, architecture)
    model, state = loaded(base)
    kernels = [path for path in flat(state.params) if path.endswith("kernel")]
    first = next(path for path in kernels if not path.startswith("encoder/conv"))
    model, state = models.lora(model, state, first)
    state = state.unfreeze("*")
    if "Mixtral" in architecture:
        state = state.freeze("*/mlp/[gud]*")
    assert_saves(model, shaken(state), base, tmp_path / "ours")


OPTIONS = {
    "patterns": {
        "rank_pattern": {"q_proj": 2, r"layers\.1\..*v_proj": 5},
        "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 11},
        "use_rslora": True,
        "modules_to_save": ["norm", "layers.0.mlp"],
    },
    "all-linear": {"target_modules": "all-linear", "exclude_modules": ["o_proj"]},
    "a regular expression": {"target_modules": r".*1\.mlp\.(up|down)_proj"},
    "one layer": {"layers_to_transform": 0},
    "layers by name": {"layers_to_transform": [1], "layers_pattern": "layers"},
    "all biases": {"bias": "all"},
    "biases in a copy": {"bias": "all", "modules_to_save": ["layers.0.mlp"]},
    "some biases": {"bias": "lora_only", "target_modules": ["up_proj"]},
    "embedding and head": {"target_modules": ["embed_tokens", "lm_head"]},
    "gaussian": {"init_lora_weights": "gaussian", "task_type": "CAUSAL_LM", "lora_dropout": 0.2},
    "orthogonal": {"init_lora_weights": "orthogonal", "r": 4},
}


@pytest.mark.parametrize("case", swept(OPTIONS, ["patterns"]))
def test_options_that_are_followed(case, tmp_path):
    base = base_at(tmp_path, LLAMA)
    peer = adapted(tmp_path / "theirs", load_peer(base), **OPTIONS[case])
    model, state = loaded(base, adapter=tmp_path / "theirs")
    assert_agree(model, state, peer)
    used = [a for name, a in peer.named_parameters() if "original_module" not in name]
    trainable = sum(a.numel() for a in used if a.requires_grad)
    assert sum(a.size for a in jax.tree.leaves(state.params)) == trainable
    assert_saves(model, shaken(state), base, tmp_path / "ours")
    saved = peft.LoraConfig.from_pretrained(tmp_path / "ours")
    assert saved.lora_dropout == OPTIONS[case].get("lora_dropout", 0)


TIED = {
    "the table": {"target_modules": ["wte"]},
    "the head": {"target_modules": ["lm_head"]},
    "both": {"target_modules": ["wte", "lm_head"]},
    "a copy of the head": {"modules_to_save": ["lm_head"]},
    "copies of both": {"modules_to_save": ["wte", "lm_head"]},
}


@pytest.mark.parametrize("case", swept(TIED, ["the table"]))
def test_a_tie_is_cut_where_peft_treats_its_sides_apart(case, tmp_path):
    base = base_at(tmp_path, GPT2)
    peer = adapted(tmp_path / "theirs", load_peer(base), **TIED[case])
    model, state = loaded(tmp_path / "theirs")
    assert_agree(model, state, peer)
    assert_saves(model, shaken(state), base, tmp_path / "ours")
    models.save_pretrained(tmp_path / "merged", model, state, like=tmp_path / "theirs")
    merged = reopened(tmp_path / "merged", GPT2)
    assert not merged.config.tie_word_embeddings
    assert_agree(model, state, merged)


@sweep
@pytest.mark.parametrize("architecture", ["Qwen3ForCausalLM", "Gemma3ForCausalLM"])
@pytest.mark.parametrize("option", ["target_modules", "modules_to_save"])
def test_a_tie_that_peft_keeps_stays(architecture, option, tmp_path):
    base = base_at(tmp_path, architecture)
    options = {"target_modules": ["q_proj"], option: ["embed_tokens"], "ensure_weight_tying": True}
    peer = adapted(tmp_path / "theirs", load_peer(base), **options)
    model, state = loaded(tmp_path / "theirs")
    assert Graph(model).ties
    assert_agree(model, state, peer)


@sweep
@pytest.mark.parametrize(
    ("architecture", "module", "message"),
    [
        (T5, "embed_tokens", "different ways"),
        ("BertForMaskedLM", "word_embeddings", "different ways"),
        (GPT2, "wpe", "'positions/table', which takes no adapter"),
        ("ConvNextModel", "stages.0.layers.0.dwconv", "convolution in groups"),
    ],
)
def test_modules_that_take_no_such_adapter(architecture, module, message, tmp_path):
    base = base_at(tmp_path, architecture)
    adapted(tmp_path / "theirs", load_peer(base), target_modules=[module], r=4)
    with refused(message):
        models.from_pretrained(tmp_path / "theirs")


@sweep
@pytest.mark.parametrize("architecture", [T5, "BartForConditionalGeneration"])
def test_an_adapter_on_a_module_that_computes_nothing(architecture, tmp_path):
    base = base_at(tmp_path, architecture)
    peer = adapted(tmp_path / "theirs", load_peer(base), target_modules=["shared", "lm_head"])
    assert_agree(*loaded(tmp_path / "theirs"), peer)


@pytest.mark.parametrize("quantized", swept([False, True], [False]))
def test_some_parts_of_a_fused_matrix(quantized, tmp_path):
    base = base_at(tmp_path, GPT2)
    model, state = loaded(base)
    if quantized:
        model, state = models.quantize(model, state)
    model, state = models.lora(model, state, "*/query_kernel", rank=2, alpha=3)
    model, state = tuned(
        model, state, ["blocks/0/attention/value_kernel", "tokens"], rank=5, alpha=1
    )
    models.save_pretrained(tmp_path / "ours", model, state, like=base, merge=False)
    floats, again = loaded(tmp_path / "ours")
    assert flat(again.params).keys() == flat(state.params).keys()
    assert_agree(floats, again, in_peft(tmp_path / "ours", load_peer(base)))
    if quantized:
        floats, again = models.quantize(floats, again)
    x = inputs_for(["ids"])
    close(nk.build(floats)[1](again, x), nk.build(model)[1](state, x), 1e-4)


HEADS = [
    ("BertForMaskedLM", "BertForSequenceClassification", "SEQ_CLS", ["pooler.dense"]),
    ("RobertaForMaskedLM", "RobertaForSequenceClassification", "SEQ_CLS", None),
    ("DistilBertForMaskedLM", "DistilBertForSequenceClassification", "SEQ_CLS", None),
    ("ModernBertForMaskedLM", "ModernBertForTokenClassification", "TOKEN_CLS", None),
    ("BertModel", "BertForQuestionAnswering", "QUESTION_ANS", None),
    (LLAMA, "LlamaForSequenceClassification", "SEQ_CLS", None),
    (LLAMA, "LlamaModel", "FEATURE_EXTRACTION", None),
    (T5, "T5ForSequenceClassification", "SEQ_CLS", ["classification_head"]),
    ("ViTModel", "ViTForImageClassification", None, ["classifier"]),
    ("ResNetForImageClassification", "ResNetForImageClassification", None, ["classifier"]),
]


@pytest.mark.parametrize("case", swept(HEADS, HEADS[:1]), ids=lambda case: case[1])
def test_a_new_head_both_ways(case, tmp_path):
    stored, architecture, task, saved = case
    base = base_at(tmp_path, stored)
    classes = 3 if architecture.endswith("Classification") else None
    options = {"num_labels": classes or 2, "ignore_mismatched_sizes": True}
    peer = fresh_peer(base, architecture, **options)
    targets = matrices(peer)[:2]
    peer = adapted(
        tmp_path / "theirs", peer, target_modules=targets, task_type=task, modules_to_save=saved
    )
    assert_agree(*loaded(tmp_path / "theirs"), peer)

    head = FAMILIES[peer.config.model_type].architectures[architecture].head
    model, state = tuned(
        *loaded(base, classes=classes, head=head)
    )  # the head is frozen and adapted
    if "ResNet" in stored:
        model, state = tuned(model, state, "*conv*")
    assert_saves(model, state, base, tmp_path / "ours", fresh_peer(base, architecture, **options))


@sweep
def test_a_head_that_was_never_saved(tmp_path):
    base = base_at(tmp_path, "BertForMaskedLM")
    peer = fresh_peer(base, "BertForSequenceClassification")
    adapted(tmp_path / "theirs", peer, task_type="SEQ_CLS")
    with refused("'pooler.dense', which neither"):
        models.from_pretrained(tmp_path / "theirs")


@sweep
def test_a_head_of_ones_own_and_its_labels(tmp_path):
    base = base_at(tmp_path, "BertModel")
    body, state = loaded(base)
    model = body["pooled"] >> nk.dense(3, name="mine")
    model, state = tuned(model, nk.build(model)[0](0, start=state), "*/attention")
    state = shaken(state.unfreeze("mine/*"))
    peer = fresh_peer(base, "BertForSequenceClassification", num_labels=3)
    assert_saves(model, state, base, tmp_path / "ours", peer)
    models.save_pretrained(
        tmp_path / "ours", model, state, like=base, merge=False, labels="a b c".split()
    )
    models.save_pretrained(tmp_path / "merged", *loaded(tmp_path / "ours"), like=tmp_path / "ours")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "merged").id2label[2] == "c"


@sweep
def test_an_adapter_of_the_body_takes_a_new_head(tmp_path):
    base = base_at(tmp_path, LLAMA)
    peer = adapted(tmp_path / "theirs", load_peer(base), task_type="CAUSAL_LM")
    assert_agree(*loaded(tmp_path / "theirs", head="tokens"), peer.model)
    assert "classifier" in loaded(tmp_path / "theirs", classes=4)[1].params


@sweep
@pytest.mark.parametrize("architecture", ["ViTModel", "Dinov2Model"])
def test_the_names_of_transformers_4(architecture, tmp_path):
    base, folder = base_at(tmp_path, architecture), tmp_path / "theirs"
    peer = adapted(folder, load_peer(base), target_modules=["q_proj"])
    tensors = safetensors.numpy.load_file(folder / "adapter_model.safetensors")
    older = {
        name.replace(".layers.", ".encoder.layer.").replace("q_proj", "attention.query"): tensor
        for name, tensor in tensors.items()
    }
    safetensors.numpy.save_file(older, folder / "adapter_model.safetensors")
    edit(folder, target_modules=["query"])
    assert_agree(*loaded(folder), peer)


@sweep
def test_the_gated_mlp_of_dinov2(tmp_path):
    base = base_at(tmp_path, "Dinov2Model", use_swiglu_ffn=True)
    assert_saves(*tuned(*loaded(base), "*/mlp/*"), base, tmp_path / "ours")


VOCABULARIES = [GPT2, LLAMA, T5, "BertForMaskedLM", "BartForConditionalGeneration", "CLIPModel"]
VOCABULARIES += ["ModernBertForMaskedLM", "Gemma3ForCausalLM", "WhisperForConditionalGeneration"]
VOCABULARIES += ["RobertaForSequenceClassification", "DistilBertForMaskedLM"]


def with_new_tokens(model):
    x = inputs_for(Graph(model).inputs)
    x["ids"][:, 1] = [29, 30, 32]
    return x


@pytest.mark.parametrize("architecture", swept(VOCABULARIES, [GPT2]))
def test_added_tokens_reach_transformers(architecture, tmp_path):
    base = base_at(tmp_path, architecture)
    model, state = models.resize_vocabulary(*loaded(base), 33)
    state = shaken(state)
    models.save_pretrained(tmp_path / "out", model, state, like=base)
    assert_agree(model, state, reopened(tmp_path / "out", architecture), with_new_tokens(model))
    close(flat(loaded(tmp_path / "out")[1].params), flat(state.params))


@sweep
@pytest.mark.parametrize("architecture", VOCABULARIES[:5])
@pytest.mark.parametrize("table", ["frozen", "adapted", "trained"])
def test_added_tokens_reach_peft(architecture, table, tmp_path):
    def resized():
        peer = load_peer(base)
        peer.resize_token_embeddings(33, mean_resizing=False)
        return peer

    base = base_at(tmp_path, architecture)
    where = ["*/attention", "tokens"] if table == "adapted" else "*/attention"
    model, state = tuned(*models.resize_vocabulary(*loaded(base), 33), where)
    state = shaken(state.unfreeze("tokens/*")) if table == "trained" else state
    assert_saves(model, state, base, tmp_path / "ours", resized())
    if architecture in (GPT2, LLAMA):
        table_name = "wte" if architecture == GPT2 else "embed_tokens"
        options = {
            "adapted": {"target_modules": [table_name, "lm_head"]},
            "trained": {"modules_to_save": [table_name, "lm_head"]},
        }
        peer = adapted(tmp_path / "theirs", resized(), **options.get(table, {}))
        assert_agree(*loaded(tmp_path / "theirs"), peer, with_new_tokens(model))


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peft")
    adapted(folder / "adapter", load_peer(base_at(folder, LLAMA)))
    return folder / "adapter"


REFUSED = {
    "use_dora": True,
    "lora_bias": True,
    "use_qalora": True,
    "use_bdlora": {"nblocks": 2},
    "megatron_config": {"tensor_model_parallel_size": 2},
    "trainable_token_indices": [3],
    "alora_invocation_tokens": [3],
    "layer_replication": [[0, 2]],
    "target_parameters": ["experts.down_proj"],
    "velora_config": {"num_groups": 2},
    "monteclora_config": {"num_samples": 2},
    "arrow_config": {"top_k": 2},
    "kasa_config": {"beta": 0.1},
}


def test_every_field_of_the_config_is_followed_or_refused_by_name(theirs):
    fields = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    assert fields == {*lora_config.FOLLOWED, *lora_config.IGNORED, *REFUSED}
    values = json.loads((theirs / "adapter_config.json").read_text())
    starts = "pissa pissa_niter_4 olora corda astra loftq lora_ga mica nora".split()
    others = [("peft_type", "IA3"), ("of_a_later_release", 1)]
    for key, value in [*REFUSED.items(), *others, *(("init_lora_weights", a) for a in starts)]:
        with refused(f"has {key}=.*does not implement"):
            lora_config.LoraConfig("it", values | {key: value})


@sweep
@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        (LLAMA, {"use_dora": True}, "use_dora=True"),
        ("MixtralForCausalLM", {"target_modules": "all-linear"}, "target_parameters="),
    ],
)
def test_other_kinds_of_adapter(architecture, options, message, tmp_path):
    adapted(tmp_path / "theirs", load_peer(base_at(tmp_path, architecture)), **options)
    with refused(message):
        models.from_pretrained(tmp_path / "theirs")


@pytest.mark.parametrize(
    ("architecture", "changes", "message"),
    [
        (LLAMA, {"num_hidden_layers": 3}, "targets 'model.layers.2.self_attn.q_proj'"),
        (LLAMA, {"num_hidden_layers": 1}, "nothing for its 'model.layers.1"),
        (LLAMA, {"num_key_value_heads": 4}, r"value_kernel' of shape \(16, 8\)"),
        (GPT2, {}, "nothing for its 'model.layers.0"),
    ],
)
def test_another_base(architecture, changes, message, theirs, tmp_path):
    with refused(f"does not fit .*{message}.*It names .*base as its base"):
        models.from_pretrained(
            base_at(tmp_path, architecture, **changes), adapter=theirs, strict=False
        )


@sweep
@pytest.mark.parametrize(
    ("architecture", "where"), [("MixtralForCausalLM", "*"), ("ConvNextModel", "stage_0/0/conv")]
)
def test_adapters_that_peft_has_no_form_for(architecture, where, tmp_path):
    base = base_at(tmp_path, architecture)
    with refused("cannot be saved as one"):
        models.save_pretrained(
            tmp_path / "ours", *tuned(*loaded(base), where), like=base, merge=False
        )


@sweep
def test_training_goes_on_as_in_peft(theirs):
    base = theirs.parent / "base"
    peer = peft.PeftModel.from_pretrained(load_peer(base), theirs, is_trainable=True)
    ids = labels(20, 4, 8) + 3
    optimizer = torch.optim.SGD([a for a in peer.parameters() if a.requires_grad], 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        peer(torch.tensor(ids).long(), labels=torch.tensor(ids).long()).loss.backward()
        optimizer.step()
    model, state = loaded(theirs)
    options = {"loss": "cross_entropy", "optimizer": optax.sgd(0.5), "progress": False}
    run = nk.fit(model, (ids[:, :-1], ids[:, 1:]), state=state, epochs=3, **options)
    assert_agree(model, run.state, peer.base_model.model.eval())


@sweep
@pytest.mark.download
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_published_model(name, tmp_path):
    def assert_logits(model, state, peer):
        close(nk.build(model)[1](state, x), outputs_of(peer, x), 2e-3)

    x = {
        "ids": np.array(
            [transformers.AutoTokenizer.from_pretrained(name).encode("One, two, three")]
        )
    }
    config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    peer = peft.get_peft_model(load_peer(name), config)
    for key, parameter in peer.named_parameters():
        if "lora_B" in key:
            parameter.data.normal_(0, 0.01)
    peer.save_pretrained(tmp_path / "theirs")
    assert_logits(*models.from_pretrained(tmp_path / "theirs"), peer.eval())

    model, state = models.lora(*models.from_pretrained(name), "*/attention")
    state = state.replace(params=random_like(state.params, scale=0.02))
    models.save_pretrained(tmp_path / "ours", model, state, like=name, merge=False)
    auto = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours", dtype=torch.float32)
    assert_logits(model, state, auto)

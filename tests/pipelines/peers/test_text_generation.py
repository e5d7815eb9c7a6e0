"""Text generation gives the texts of transformers."""

import inspect
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from transformers.models.whisper import generation_whisper

from nnkit import models
from nnkit.pipelines import generation_config as config
from nnkit.pipelines import speech_recognition
from tests.pipelines.peers.tiny import BYTES, CONTEXT, ENCODER, TEMPLATE, byte_level, edit, saved
from tests.support import close, refused, swept

PROMPTS = ["The cat", "a", "It is a dog, I think"]
CHAT = [{"role": "system", "content": "Be"}, {"role": "user", "content": "Hi"}]
ASCII = [place for place, token in enumerate(BYTES) if len(token) == 1 and token in "abcdefghij"]
# With few tokens to choose from, each rule has a say.
FEW = {"suppress_tokens": [place for place in range(len(BYTES)) if place not in [2, *ASCII]]}
A, B, C = ASCII[:3]
SETTINGS = {
    "plain": {},
    "repeats": {"no_repeat_ngram_size": 2, "repetition_penalty": 1.3},
    "single": {"no_repeat_ngram_size": 1, "max_new_tokens": 5},
    "lengths": {
        "min_new_tokens": 6,
        "eos_token_id": ASCII[:7],
        "begin_suppress_tokens": ASCII[7:9],
    },
    "totals": {
        "max_new_tokens": None,
        "max_length": 24,
        "min_length": 9,
        "eos_token_id": ASCII[:7],
    },
    "forced": {"forced_bos_token_id": A, "forced_eos_token_id": 2, "begin_suppress_tokens": [B]},
    "phrases": {"bad_words_ids": [[A], [B, C], *([token] * 3 for token in ASCII)]},
    "beams": {
        "num_beams": 3,
        "length_penalty": 2.0,
        "early_stopping": True,
        "no_repeat_ngram_size": 3,
        "min_length": 6,
        "forced_bos_token_id": A,
        "forced_eos_token_id": 2,
    },
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    tokens = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    tokenizer = byte_level(transformers.GPT2Tokenizer, chat_template=TEMPLATE)
    decoder = saved(
        tmp_path_factory.mktemp("llama"), "LlamaForCausalLM", tokenizer, **ENCODER, **tokens
    )
    sizes = {"d_model": 16, "max_position_embeddings": CONTEXT}
    for half in ("encoder", "decoder"):
        sizes |= {f"{half}_layers": 1, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 24}
    folder = tmp_path_factory.mktemp("bart")
    both = saved(folder, "BartForConditionalGeneration", byte_level(), **sizes, **tokens)
    edit(folder / "generation_config.json", forced_eos_token_id=None)
    return {"decoder": decoder, "both": both}


def with_settings(source, folder, **settings):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    settings = {"max_new_tokens": 12, "do_sample": False, "_from_model_config": False} | settings
    edit(folder / "generation_config.json", **settings)
    return str(folder)


def generated(name, texts, **options):
    """By an encoder-decoder's `generate`, each text alone."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    rows = [peer.generate(**tokenizer(text, return_tensors="pt"), **options)[0] for text in texts]
    return [[{"generated_text": tokenizer.decode(row, skip_special_tokens=True)}] for row in rows]


@pytest.mark.parametrize("case", SETTINGS)
@pytest.mark.sweep
def test_a_decoder_follows_its_generation_config(case, folders, tmp_path):
    folder = with_settings(folders["decoder"], tmp_path, **FEW, **SETTINGS[case])
    assert models.pipeline(folder)(PROMPTS) == transformers.pipeline("text-generation", folder)(
        PROMPTS
    )


@pytest.mark.parametrize("case", swept(SETTINGS, ["beams"]))
def test_an_encoder_decoder_follows_its_generation_config(case, folders, tmp_path):
    folder = with_settings(folders["both"], tmp_path, **FEW, **SETTINGS[case])
    assert models.pipeline(folder)([*PROMPTS, ""]) == generated(folder, [*PROMPTS, ""])


# These decide what else is returned, or how fast the same tokens come.
CHANGE_NO_TOKEN = """
    use_cache cache_implementation cache_config max_cache_len compile_config disable_compile
    low_memory prefill_chunk_size continuous_batching_config output_attentions output_hidden_states
    output_scores output_logits return_dict_in_generate pad_token_id transformers_version
    is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    assistant_early_exit assistant_lookbehind target_lookbehind prompt_lookup_num_tokens
    max_matching_ngram_size speculation_type use_mtp
""".split()
CHANGE_NO_TOKEN += ["remove_invalid_values"]  # a NaN raises
# Whisper's, which act only beside a key that is refused, or an argument that a pipeline lacks.
CHANGE_NO_TOKEN += ["alignment_heads", "num_frames", "prev_sot_token_id", "prompt_condition_type"]


def test_every_field_of_a_generation_config_is_followed_or_refused_or_changes_nothing():
    source = inspect.getsource(generation_whisper)
    whispers = re.findall(r'generation_config(?:\.|, ")([a-z_]+)', source)
    fields = {*vars(transformers.GenerationConfig()), *whispers} - {"json"}
    fields = {field for field in fields if not field.startswith("_")}
    groups = [
        config._DEFAULTS,
        speech_recognition._WHISPER_KEYS,
        config._NOT_FOLLOWED,
        CHANGE_NO_TOKEN,
    ]
    assert {field for field in fields if sum(field in group for group in groups) != 1} == set()
    for field, default in transformers.GenerationConfig._get_default_generation_params().items():
        ours = (config._DEFAULTS | config._NOT_FOLLOWED).get(field)
        assert ours in (None, default), field


@pytest.mark.sweep
def test_idle_settings_change_no_text(folders, tmp_path):
    idle = {"prompt_lookup_num_tokens": 2, "remove_invalid_values": True, "chat_format": "x"}
    idle |= {"renormalize_logits": True, "typical_p": 0.2, "eta_cutoff": 0.5, "top_h": 0.1}
    folder = with_settings(folders["decoder"], tmp_path, **FEW, **idle)
    theirs = transformers.pipeline("text-generation", folder)
    assert models.pipeline(folder)(PROMPTS) == theirs(PROMPTS)


def test_chats_and_streams(folders, tmp_path):
    folder = with_settings(folders["decoder"], tmp_path)
    ours, theirs = models.pipeline(folder), transformers.pipeline("text-generation", folder)
    begun = [*CHAT, {"role": "assistant", "content": "Ho"}]
    for prompt in (CHAT, begun, "", "Hé"):
        assert ours(prompt) == theirs(prompt)
        pieces = []
        (answer,) = ours(prompt, return_full_text=False, stream=pieces.append)
        assert [answer] == theirs(prompt, return_full_text=False)
        assert len(pieces) > 2 and "".join(pieces) == answer["generated_text"]
    assert ours([CHAT, begun]) == theirs([CHAT, begun])
    with refused("template refuses this chat: no tools"):
        ours([{"role": "tool", "content": ""}])


@pytest.mark.sweep
def test_an_encoder_decoder_streams_and_cuts_its_source(folders, tmp_path):
    folder = with_settings(folders["both"], tmp_path, **FEW, min_new_tokens=5)
    pieces = []
    ours = models.pipeline(folder)
    with refused(f"context of {CONTEXT}"):
        ours("ab" * CONTEXT)
    answer = ours("ab" * CONTEXT, stream=pieces.append, truncation=True)
    assert [answer] == generated(folder, ["ab" * (CONTEXT // 2 - 1)])
    assert len(pieces) >= 5 and "".join(pieces) == answer[0]["generated_text"]


@pytest.mark.sweep
def test_samples_follow_the_configs_distribution(folders, tmp_path):
    settings = {"do_sample": True, "temperature": 0.6, "top_k": 4, "max_new_tokens": 1, **FEW}
    folder = with_settings(folders["decoder"], tmp_path, **settings)
    ours = models.pipeline(folder)
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.tensor(ours.encode("a")["ids"]).long()
    (scores,) = peer.generate(ids, output_scores=True, return_dict_in_generate=True).scores
    samples = ours("a", num_return_sequences=1000, batch_size=500, progress=False)
    texts = [sample["generated_text"] for sample in samples]
    shares = [texts.count("a" + BYTES[token]) / 1000 for token in ASCII]
    close(np.array(shares), scores.softmax(-1)[0, ASCII].numpy(), 0.04)


@pytest.mark.download
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "prompts"),
    [
        ("distilbert/distilgpt2", ["The capital of France is", "One, two,", ""]),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", [CHAT, [{"role": "user", "content": "Why rain?"}]]),
    ],
)
def test_real_decoders(name, prompts):
    call = {"max_new_tokens": 30, "do_sample": False}
    theirs = transformers.pipeline("text-generation", name, dtype="float32")
    assert models.pipeline(name)(prompts, **call) == theirs(prompts, **call)


@pytest.mark.download
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("google-t5/t5-small", {"max_new_tokens": 40}),
        ("google/flan-t5-small", {"max_new_tokens": 40, "num_beams": 4}),
        ("facebook/bart-large-cnn", {}),
    ],
)
def test_real_encoder_decoders(name, call):
    texts = [
        "translate English to German: The house is wonderful.",
        "summarize: The tower is 324 metres tall, and the tallest structure in Paris. Its base is "
        "square. It was the tallest structure in the world for 41 years, until a building in New "
        "York was finished in 1930. Millions of people climb it every year.",
    ]
    assert models.pipeline(name)(texts, **call) == generated(name, texts, **call)

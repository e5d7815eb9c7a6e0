"""Stop strings, log-probabilities, tools, scores and the loss on examples equal transformers'."""

import numpy as np
import pytest
import torch
import transformers

import nnkit as nk
from nnkit import models
from tests.pipelines.chats import FEW, chat_folder, turns
from tests.pipelines.peers.tiny import byte_level, saved
from tests.pipelines.test_examples import CHAT, SYSTEM, TEMPLATES, templates
from tests.support import close, no_compilation


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chat_folder(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def chat(folder):
    return models.pipeline(folder)


@pytest.fixture(scope="module")
def peer(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_stop_strings_end_at_the_same_token(chat, peer):
    tokenizer, options = chat.tokenizer, {"max_new_tokens": 14, "no_repeat_ngram_size": 2, **FEW}
    ids = torch.tensor([tokenizer.encode("xyz")])
    whole = tokenizer.decode(peer.generate(ids, **options)[0, 3:])
    assert len(whole) > 18  # so some tokens hold several letters
    for stop in [whole[at : at + size] for at in range(0, 12) for size in (2, 5)] + ["zz"]:
        theirs = peer.generate(ids, stop_strings=[stop], tokenizer=tokenizer, **options)[0, 3:]
        (ours,) = chat("xyz", stop_strings=[stop], details=True, **options)
        assert ours["usage"]["completion_tokens"] == len(theirs)
        assert ours["generated_text"] == "xyz" + tokenizer.decode(theirs).partition(stop)[0]
        assert ours["finish_reason"] == ("stop" if stop in whole else "length")


def weather(city: str):
    """The weather now.

    Args:
        city: Where.
    """


def test_tools_and_log_probabilities(chat, peer):
    call = {"role": "assistant", "tool_calls": [{"name": "weather", "arguments": {"city": "Oslo"}}]}
    messages = [*turns("Rain?"), call, {"role": "tool", "content": "No"}]
    inputs = chat.tokenizer.apply_chat_template(
        messages, tools=[weather], brief=True, add_generation_prompt=True, return_tensors="pt"
    )
    theirs = peer.generate(
        **inputs, max_new_tokens=6, output_logits=True, return_dict_in_generate=True
    )
    options = {"tools": [weather], "chat_template_kwargs": {"brief": True}, "details": True}
    (ours,) = chat(messages, max_new_tokens=6, logprobs=3, **options)
    assert ours["usage"]["prompt_tokens"] == inputs["input_ids"].numel()
    for entry, logits in zip(ours["logprobs"], theirs.logits, strict=True):
        values, ids = logits[0].log_softmax(0).topk(3)
        assert [it["token"] for it in entry["top"]] == [chat.tokenizer.decode([at]) for at in ids]
        close(np.array([it["logprob"] for it in entry["top"]]), values.numpy(), 1e-4)
        assert entry == entry["top"][0] | {"top": entry["top"]}


def test_scores(chat, peer):
    texts = ["xy", "abc ab " * 30, "a 猫"]
    rows = [
        *map(chat.tokenizer.encode, texts),
        chat.tokenizer.apply_chat_template(CHAT)["input_ids"],
    ]
    rows = [torch.tensor([row]) for row in rows]
    expected = [-peer(row, labels=row).loss.item() * (row.numel() - 1) for row in rows]
    close(chat.score([*texts, CHAT]), expected, 1e-4)
    assert chat.score([]).shape == (0,)


@pytest.mark.sweep
def test_an_encoder_decoder_scores_and_warms_up(tmp_path):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    tokens = {"decoder_start_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    folder = saved(tmp_path, "T5ForConditionalGeneration", byte_level(), **sizes, **tokens)
    ours = models.pipeline(folder, slots=2)
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    pairs, expected = [("The cat sat.", "Yes"), ("a" * 36, "It did not")], []
    for source, target in pairs:
        inputs = ours.tokenizer(source, text_target=target, return_tensors="pt")
        expected.append(-peer(**inputs).loss.item() * inputs["labels"].numel())
    close(ours.score(pairs), expected, 1e-4)
    ours.warm_up()
    with no_compilation():
        ours(["a" * 36, "b", "cc"], max_new_tokens=40, top_k=5)
        first, again = (ours("xyz", max_new_tokens=3, details=True)[0] for _ in range(2))
    assert first["generated_text"] == again["generated_text"]
    assert [it["usage"]["cached_tokens"] for it in (first, again)] == [0, 5]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_loss_on_examples(name, chat, peer, monkeypatch):
    plain, tagged = templates(name)
    chats, total, count = [CHAT, SYSTEM + CHAT, turns("x", "y")], 0, 0
    for messages in chats:
        row = chat.tokenizer.apply_chat_template(
            messages, chat_template=tagged, return_assistant_tokens_mask=True, return_tensors="pt"
        )
        labels = row["input_ids"].where(row["assistant_masks"] > 0, -100)
        total += peer(row["input_ids"], labels=labels).loss.item() * (labels >= 0).sum().item()
        count += (labels >= 0).sum().item()
    monkeypatch.setattr(chat.tokenizer, "chat_template", plain)
    logs = nk.evaluate(chat.model, chat.state, chat.examples(chats), loss="cross_entropy")
    close(logs["loss"], total / count, 1e-4)

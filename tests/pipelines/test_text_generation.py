"""Text generation: its limits, settings, samples and streams."""

import pytest
import transformers

from nnkit import models
from nnkit.pipelines import text_generation
from nnkit.pipelines.new_text import NewText, decode_new_tokens
from tests.pipelines.checkpoints import VOCABULARY, edited
from tests.support import (
    no_compilation,
    refused,
    swept,
)


def test_generation_continues_as_generate_does(write):
    ids = models.generate(write.model, write.state, [2, 5, 6, 3], 5)[4:]
    text = write.tokenizer.decode(ids, skip_special_tokens=True)
    assert write("a b", max_new_tokens=5) == [{"generated_text": "a b" + text}]
    assert write("a b", max_new_tokens=0) == [{"generated_text": "a b"}]
    with no_compilation():
        write("c d e", max_new_tokens=7)


def test_later_turns_of_a_chat_compile_nothing(folders, tmp_path):
    template = "[CLS] {{ messages | map(attribute='content') | join(' ') }} [SEP]"
    folder = edited(
        folders["text-generation"], tmp_path, "tokenizer_config.json", chat_template=template
    )
    write = models.pipeline(folder)
    texts, options = ["a", "a b c " * 8, "d e f " * 19], {"return_full_text": False}
    chats = [[{"role": "user", "content": text}] for text in texts]
    answers = [write(chats[0], max_new_tokens=4, **options)]
    with no_compilation():
        answers += [write(chat, max_new_tokens=4, **options) for chat in chats[1:]]
    plain = write(texts, max_new_tokens=4, **options)
    assert answers == plain


def test_samples_differ_unless_a_key_is_given(write):
    def sample(**key):
        return write("a", temperature=5.0, max_new_tokens=20, num_return_sequences=2, **key)

    assert sample(key=1) == sample(key=1) != sample(key=2)
    assert sample() != sample()
    assert sample(key=1)[0] != sample(key=1)[1]


@pytest.mark.sweep
def test_a_top_p_of_zero_keeps_the_likeliest_token(write):
    assert write("a", top_p=0, temperature=9.0, max_new_tokens=9) == write("a", max_new_tokens=9)


def test_generation_at_the_end_of_the_context(write):
    with refused("not ended after 2 new tokens, which fill the context of 64.*max_new_tokens=2"):
        write("a " * 60, max_new_tokens=5)
    filled = write("a " * 60, max_new_tokens=2)
    assert write("a " * 60) == write("a " * 60, max_new_tokens=5, truncation=True) == filled
    write("a " * 60, max_new_tokens=1000, eos_token_id=list(range(len(VOCABULARY))))
    options = {"max_new_tokens": 5, "return_full_text": False, "truncation": True}
    (answer,) = write("b " * 90 + "c", **options)
    ids = models.generate(write.model, write.state, [*[6] * 57, 7, 3], 5)[59:]
    assert answer["generated_text"] == write.tokenizer.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("beams", swept([1, 2], [1]))
def test_an_answer_goes_on_to_its_end(beams, folders, tmp_path, monkeypatch):
    monkeypatch.setattr(text_generation, "NEW_TOKENS", 2)
    monkeypatch.setattr(text_generation, "LONGEST_ANSWER", 20)
    template = "{{ messages[0].content }}"
    folder = edited(
        folders["text-generation"], tmp_path, "tokenizer_config.json", chat_template=template
    )
    chat = models.pipeline(folder)
    chats = [[{"role": "user", "content": text}] for text in ("a", "b c d")]
    letters = range(5, len(VOCABULARY))
    options = {"num_beams": beams, "no_repeat_ngram_size": 1, "suppress_tokens": [0, 1, 2, 3, 4]}
    with refused("prompt 1 has not ended after 20 new tokens, the most without a max_new_tokens"):
        chat(chats, **options)
    assert chat(chats, truncation=True, **options) == chat(chats, max_new_tokens=20, **options)
    options |= {"min_new_tokens": 9, "eos_token_id": list(letters)[::3], "return_full_text": False}
    answers = chat(chats, **options)
    assert answers == chat(chats, max_new_tokens=20, **options)
    assert all(len(answer["generated_text"].split()) >= 10 for (answer,) in answers)
    if beams == 1:
        pieces = []
        chat(chats[0], stream=pieces.append, **options)
        assert "".join(pieces) == answers[0][0]["generated_text"]


def test_what_generation_refuses(write):
    with refused("no chat template"):
        write([{"role": "user", "content": "a"}])
    with refused('"role" and "content"', TypeError):
        write([{"role": "user"}])
    with refused("stream follows one text"):
        write(["a", "b"], stream=print, max_new_tokens=2)
    with refused("give num_beams=1"):
        write("a", stream=print, beams=2, max_new_tokens=2)
    with refused("counts the prompt too"):
        write("a b c", max_length=4)
    with refused("there is one beam"):
        write("a", length_penalty=2.0)
    sizes = "max_new_tokens max_length min_length min_new_tokens num_beams num_return_sequences"
    for name in [*sizes.split(), "no_repeat_ngram_size", "eos_token_id"]:
        with refused(f"{name} can be at most"):
            write("a", **{name: 10**12})


def test_a_setting_that_is_not_followed_is_refused_where_it_acts(write, folders, tmp_path):
    def writer(**settings):
        file = "generation_config.json"
        folder = edited(folders["text-generation"], tmp_path, file, max_new_tokens=2, **settings)
        return models.pipeline(folder)

    expected = write("a", max_new_tokens=2)
    idle = {"typical_p": 0.5, "num_beam_groups": 2, "sequence_bias": None, "guidance_scale": 1}
    pipe = writer(length_penalty=2.0, use_cache=True, **idle)
    assert pipe("a") == expected
    with refused("typical_p=0.5, which nnkit does not follow.*typical_p=None"):
        pipe("a", do_sample=True)
    with refused("num_beam_groups=2, which nnkit does not follow"):
        pipe("a", num_beams=2)
    pipe = writer(stop_strings=["b"], do_sample=True, num_beams=2, **dict.fromkeys(idle))
    with refused("do_sample=True, which nnkit does not follow with beams"):
        pipe("a")
    assert pipe("a", stop_strings=None, do_sample=False, num_beams=1) == expected


def test_new_text_keeps_every_leading_space():
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", "▁▁", "<0x20>"]
    llama = transformers.LlamaTokenizer({token: at for at, token in enumerate(tokens)}, [])
    t5 = transformers.T5Tokenizer([(token, -1.0) for token in tokens], extra_ids=0)
    for tokenizer in (llama, t5):
        for ids in ([6, 5], [3, 3, 4], [6], [2, 5], [4, 5], []):
            text = "".join(tokens[token] for token in ids if token > 2).replace("▁", " ")
            assert decode_new_tokens(tokenizer, ids, continues=True) == text
    assert decode_new_tokens(llama, [7, 5], continues=True) == "  a"


def test_a_stream_keeps_characters_whole_and_the_first_space():
    tokens = ["<unk>", "<s>", "</s>", "▁a", "b", "<0xC3>", "<0xA9>"]
    tokenizer = transformers.LlamaTokenizer({token: at for at, token in enumerate(tokens)}, [])
    ids = [3, 5, 6, 5, 6, 4, 3]
    pieces = []
    stream = NewText(tokenizer, continues=True, stream=pieces.append)
    for token in ids:
        stream.add(token)
    assert pieces == [" a", "é", "é", "b", " a"]
    assert decode_new_tokens(tokenizer, ids, continues=False) == "aééb a"

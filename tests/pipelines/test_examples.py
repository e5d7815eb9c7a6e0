"""`examples` counts the assistant's tokens under any template that lets them be found."""

import numpy as np
import pandas as pd
import pytest

from nnkit import models
from tests.pipelines.chats import CONTEXT, TEMPLATE, chat_folder, turns
from tests.support import refused, same

SYSTEM = [{"role": "system", "content": "Be ab."}]
# The same words come from both sides, so a search for them would find the wrong ones.
CHAT = turns("abc", " abc 猫\n", "assistant", "a")
# Each template, with what it makes of the two answers. Brackets stand for its generation tags.
TEMPLATES = {
    "chatml": (
        "{% for m in messages %}<s>{{ m.role + '\\n' }}"
        "{% if m.role == 'assistant' %}[{{ m.content + '</s>\\n' }}]"
        "{% else %}{{ m.content + '</s>\\n' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<s>{{ 'assistant\\n' }}{% endif %}",
        " abc 猫\n</s>\na</s>\n",
    ),
    "system-in-the-last-turn": (
        "<s>{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}(INST)"
        "{{ messages[0].content if messages[0].role == 'system' and loop.revindex <= 2 }}"
        "{{ m.content }}(/INST){% else %}[{{ m.content | trim }}</s>]{% endif %}{% endfor %}",
        "abc 猫</s>a</s>",
    ),
    "thinks-in-the-last-turn": (
        "{% for m in messages %}<s>{{ m.role }}:{% if m.role == 'assistant' %}"
        "[{{ '<think></think>' if loop.last }}{{ m.content }}</s>]"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant:{% endif %}",
        " abc 猫\n</s><think></think>a</s>",
    ),
}


def templates(name):
    """The template without generation tags, and with them."""
    text = TEMPLATES[name][0].replace("[0]", "\0")
    tags = [("", ""), ("{% generation %}", "{% endgeneration %}")]
    return [text.replace("[", a).replace("]", b).replace("\0", "[0]") for a, b in tags]


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return models.pipeline(chat_folder(tmp_path_factory.mktemp("chat")))


def counted(chat, conversation, **options):
    _, (y,), (weights,) = chat.examples([conversation], **options)
    return chat.tokenizer.decode(y[weights > 0])


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_the_assistants_tokens_count(chat, name, monkeypatch):
    for template in templates(name):
        monkeypatch.setattr(chat.tokenizer, "chat_template", template)
        assert counted(chat, CHAT) == counted(chat, SYSTEM + CHAT) == TEMPLATES[name][1]


def test_a_call_of_a_tool_counts_and_its_result_does_not(chat):
    call = {"role": "assistant", "tool_calls": [{"name": "f"}]}
    messages = [*turns("a"), call, {"role": "tool", "content": "7"}, turns("", "Seven.")[1]]
    row = {"messages": messages, "tools": [{"name": "f"}]}
    assert counted(chat, row) == '[{"name": "f"}]</s>Seven.</s>'
    assert chat.tokenizer.decode(chat.examples([row])[0][0]).startswith("<s>tools:")


def test_texts_count_whole_and_data_comes_in_any_form(chat):
    x, y, weights = chat.examples(["xyz", "zy"])
    assert [list(map(chat.tokenizer.decode, rows)) for rows in (x, y)] == [["xy", "z"], ["yz", "y"]]
    same(weights, [np.ones(2), np.ones(1)])
    same(chat.examples([{"text": "xyz"}, {"text": "zy"}]), (x, y, weights))
    column = pd.Series([np.array(CHAT, object)])  # as a Parquet file gives it
    for form in (CHAT, column, pd.DataFrame({"messages": column}), iter([{"messages": CHAT}])):
        same(chat.examples(form), chat.examples([CHAT]))


def test_what_examples_refuses(chat, monkeypatch):
    with refused('Chat 1 has no message with the role "assistant"'):
        chat.examples([CHAT, turns("a")])
    long = turns("a", "x" * CONTEXT)
    with refused(f"the context holds {CONTEXT}.*truncation=True"):
        chat.examples([long])
    assert len(chat.examples([long], truncation=True)[0][0]) == CONTEXT - 1
    with refused("no token of the assistant's among its 1024 tokens that fit"):
        chat.examples([turns("x" * CONTEXT, "a")], truncation=True)
    for template in [
        TEMPLATE.replace("in messages", "in messages | reverse"),
        TEMPLATE.replace("in messages", "in messages if m.role == 'user'"),
        TEMPLATE.replace("{{ m.content }}", "{{ m.content * 2 }}"),
        "{{ messages[-1].content }}",
    ]:
        monkeypatch.setattr(chat.tokenizer, "chat_template", template)
        with refused("assistant's tokens cannot be found in chat 0"):
            chat.examples([CHAT])

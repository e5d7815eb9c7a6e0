"""Texts and chats as training examples: their tokens, and which of those the assistant wrote.

Few templates say where the assistant's text is. For the others, the chat is rendered again with a
mark in place of a message, which shows what the template puts before and after it.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nnkit.errors import BadValueError
from nnkit.generation.slots import common_length
from nnkit.models.hub.repository import JsonObject
from nnkit.pipelines.base import Tokenizer, as_list
from nnkit.pipelines.prompts import Prompt, as_prompts
from nnkit.pipelines.text import Chat, apply_chat_template, run_tokenizer

_MARK = "\ue000"  # a character for private use, which no template changes
_TAGS_ITS_SPANS = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


def as_examples(value: object) -> list[tuple[Prompt, Any]]:
    """The texts or chats, each with its own tools. A dataset's row has "messages" or "text"."""
    rows = as_list(value, "a text, a chat", lambda value: isinstance(value, str))[0]
    if not rows or not all(isinstance(row, Mapping) and "role" not in row for row in rows):
        return [(prompt, None) for prompt in as_prompts(rows)[0]]
    prompts = as_prompts([row.get("messages", row.get("text", [row])) for row in rows])[0]
    return [(prompt, row.get("tools")) for prompt, row in zip(prompts, rows, strict=True)]


def assistant_mask(tokenizer: Tokenizer, chat: Chat, options: JsonObject, label: str) -> np.ndarray:
    """Which of a chat's tokens are the assistant's, with those that end its turns."""
    turns = [at for at, message in enumerate(chat) if message["role"] == "assistant"]
    if not turns:
        raise BadValueError(
            f'{label} has no message with the role "assistant", so there is nothing to learn from '
            "it. Add the answer, or drop the chat."
        )
    if _TAGS_ITS_SPANS.search(tokenizer.get_chat_template(tools=options.get("tools"))):
        asked = {"return_dict": True, "return_assistant_tokens_mask": True}
        return np.array(
            tokenizer.apply_chat_template(chat, **options, **asked)["assistant_masks"], bool
        )

    def render(messages: Chat, **more: bool) -> str:
        return apply_chat_template(tokenizer, messages, **options, **more)

    text = render(chat)
    spans = (
        [_span(render, chat, at, text) for at in turns] if _keeps_order(render, chat) else [None]
    )
    if None in spans or not tokenizer.is_fast:
        raise BadValueError(
            f"The assistant's tokens cannot be found in {label.lower()}: the chat template leaves "
            "out, repeats or reorders messages, or the tokenizer tells no offsets. Put "
            "{% generation %} and {% endgeneration %} around the assistant's text in "
            "tokenizer.chat_template."
        )
    (row,) = run_tokenizer(tokenizer, [text], add_special_tokens=False, return_offsets_mapping=True)
    ends = np.array([end for _, end in row["offset_mapping"]])
    return np.any([(start < ends) & (ends <= end) for start, end in filter(None, spans)], 0)


def _keeps_order(render: Callable[..., str], chat: Chat) -> bool:
    """Whether the messages come in their order. A system message may stand anywhere."""
    numbered = [message | {"content": f"{_MARK}{at}{_MARK}"} for at, message in enumerate(chat)]
    found = map(int, re.findall(rf"{_MARK}(\d+){_MARK}", render(numbered)))
    places = [at for at in found if chat[at]["role"] != "system"]
    return places == sorted(places)


def _span(render: Callable[..., str], chat: Chat, at: int, text: str) -> tuple[int, int] | None:
    """The characters of one message in the chat's `text`, from the end of its header."""
    prompt = render(chat[:at], add_generation_prompt=True) if at else None
    start = len(prompt) if prompt is not None and text.startswith(prompt) else None
    if chat[at].get("tool_calls") and start and text.startswith(so_far := render(chat[: at + 1])):
        return start, len(so_far)
    marked = [*chat[:at], chat[at] | {"content": _MARK * 8}, *chat[at + 1 :]]
    whole, so_far_marked = (render(part).split(_MARK * 8) for part in (marked, marked[: at + 1]))
    if len(whole) != 2 or len(so_far_marked) != 2:
        return None
    later_turns = whole[1][common_length(whole[1], so_far_marked[1]) :]
    if not text.endswith(later_turns):
        return None
    return common_length(whole[0], text) if start is None else start, len(text) - len(later_turns)

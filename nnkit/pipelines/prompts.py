"""A prompt, which is a text or a chat: its checks, its tokens, and how an answer extends it."""

from collections.abc import Mapping

import numpy as np

from nnkit.errors import BadTypeError, BadValueError, listing
from nnkit.models.hub.repository import JsonObject
from nnkit.pipelines.base import Tokenizer, as_list, shown
from nnkit.pipelines.text import Chat, apply_chat_template, as_string, run_tokenizer

Prompt = str | Chat

_NO_VARIABLES = {"tools", "tokenize", "add_generation_prompt", "continue_final_message"}


def _as_prompt(item: object, label: str) -> Prompt:
    if not isinstance(item, tuple | list | np.ndarray):
        return as_string(item, label)
    messages = [dict(message) for message in item if isinstance(message, Mapping)]
    is_whole = all("role" in it and it.keys() & {"content", "tool_calls"} for it in messages)
    if not messages or len(messages) < len(item) or not is_whole:
        raise BadTypeError(
            f'{label} must be a string, or a chat: a list of dicts with "role" and "content". '
            f"Got {shown(item)}."
        )
    return messages


def as_prompts(value: object) -> tuple[list[Prompt], bool]:
    """The texts or chats, and whether there was a single one."""
    items, single = as_list(value, "a text, a chat", lambda value: isinstance(value, str))
    if items and isinstance(items[0], Mapping):
        items, single = [items], True
    return [_as_prompt(item, f"Prompt {index}") for index, item in enumerate(items)], single


def is_continued(prompt: Prompt) -> bool:
    """Whether new text continues the prompt, rather than answering it in a new message."""
    return isinstance(prompt, str) or prompt[-1]["role"] == "assistant"


def template_options(tools: object, variables: object) -> JsonObject:
    """What a call passes to the chat template, from its `tools` and `chat_template_kwargs`."""
    if not isinstance(variables, Mapping | None):
        raise BadTypeError(f"chat_template_kwargs must be a dict, got {shown(variables)}.")
    if taken := _NO_VARIABLES & set(variables or ()):
        raise BadValueError(
            f"chat_template_kwargs holds the template's own variables. Leave out {listing(taken)}; "
            "tools go in tools=."
        )
    if not isinstance(tools, list | tuple | None):
        raise BadTypeError(
            f"tools must be a list of JSON schemas or functions, got {shown(tools)}."
        )
    return dict(variables or {}) | ({"tools": list(tools)} if tools else {})


def _chat_text(tokenizer: Tokenizer, chat: Chat, options: JsonObject) -> str:
    if not tokenizer.chat_template:
        raise BadValueError("This checkpoint has no chat template. Pass its prompt as a string.")
    text = apply_chat_template(tokenizer, chat, **options)
    if "tools" in options and text == apply_chat_template(
        tokenizer, chat, **options | {"tools": None}
    ):
        raise BadValueError(
            "The checkpoint's chat template has no place for tools, so the model would not see "
            "them. Describe them in a system message, or use a model that was trained with tools."
        )
    return text


def text_ids(tokenizer: Tokenizer, text: Prompt, options: JsonObject) -> list[int]:
    """The tokens of a text, or of a chat under these options of its template."""
    if isinstance(text, str):
        return run_tokenizer(tokenizer, [text])[0]["input_ids"]
    rendered = _chat_text(tokenizer, text, options)
    return run_tokenizer(tokenizer, [rendered], add_special_tokens=False)[0]["input_ids"]


def prompt_ids(tokenizer: Tokenizer, prompt: Prompt, options: JsonObject) -> list[int]:
    """The tokens that new ones are to follow. `options` are those of the chat template."""
    if isinstance(prompt, str):
        if options:
            raise BadValueError(
                f"Only a chat goes through the template, which takes {listing(options)}. Pass "
                '[{"role": "user", "content": text}].'
            )
        return text_ids(tokenizer, prompt, {})
    continues = is_continued(prompt)
    ending = {"add_generation_prompt": not continues, "continue_final_message": continues}
    return text_ids(tokenizer, prompt, ending | options)


def extended(prompt: Prompt, text: str) -> Prompt:
    """The text or chat with the new text at its end."""
    if isinstance(prompt, str):
        return prompt + text
    if is_continued(prompt):
        return [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + text}]
    return [*prompt, {"role": "assistant", "content": text}]

"""Prompts and chats as tokens, and new tokens as text, whole or as they come."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nnkit.errors import BadTypeError, BadValueError, import_extra
from nnkit.pipelines.items import as_string, listed, shown
from nnkit.pipelines.tokens import TOKENIZING

Chat = list[dict[str, Any]]
Prompt = str | Chat

WORD_START = "\u2581"  # SentencePiece's mark of a space
_SPACE_BYTE = "<0x20>"
_BROKEN = "\ufffd"  # stands for a character of which not all bytes have come


def _as_prompt(item: object, label: str) -> Prompt:
    if not isinstance(item, tuple | list | np.ndarray):
        return as_string(item, label)
    messages = [dict(message) for message in item if isinstance(message, Mapping)]
    is_whole = all({"role", "content"} <= message.keys() for message in messages)
    if not messages or len(messages) < len(item) or not is_whole:
        raise BadTypeError(
            f'{label} must be a string, or a chat: a list of dicts with "role" and "content". '
            f"Got {shown(item)}."
        )
    return messages


def as_prompts(value: object) -> tuple[list[Prompt], bool]:
    """The texts or chats, and whether there was a single one."""
    items, single = listed(value, "a text, a chat", lambda value: isinstance(value, str))
    if items and isinstance(items[0], Mapping):
        items, single = [items], True
    return [_as_prompt(item, f"Prompt {place}") for place, item in enumerate(items)], single


def _is_continued(chat: Chat) -> bool:
    return chat[-1]["role"] == "assistant"


def rendered(tokenizer: Any, chat: Chat, /, **options: object) -> str:
    """A chat as the text that the checkpoint's template makes of it."""
    jinja = import_extra("jinja2", "pipelines")
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False, **options)
    except (jinja.TemplateError, TypeError, ValueError) as error:
        raise BadValueError(f"The checkpoint's template refuses this chat: {error}") from error
    return as_string(text, "A chat")


def prompt_tokens(tokenizer: Any, prompt: Prompt) -> list[int]:
    if isinstance(prompt, str):
        with TOKENIZING:
            return tokenizer(prompt, verbose=False)["input_ids"]
    if not tokenizer.chat_template:
        raise BadValueError("This checkpoint has no chat template. Pass its prompt as a string.")
    text = rendered(
        tokenizer,
        prompt,
        add_generation_prompt=not _is_continued(prompt),
        continue_final_message=_is_continued(prompt),
    )
    with TOKENIZING:
        return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def new_text(tokenizer: Any, ids: Sequence[int], follows: bool) -> str:
    """`follows` keeps the leading spaces, which SentencePiece drops at the start of a text."""
    text = tokenizer.decode(ids, skip_special_tokens=True)
    if not follows:
        return text
    tokens = tokenizer.convert_ids_to_tokens(ids, skip_special_tokens=True)
    spelled = "".join(filter(None, tokens)).replace(_SPACE_BYTE, WORD_START)
    spaces = len(spelled) - len(spelled.lstrip(WORD_START))
    return " " * spaces + text.lstrip(" ") if spaces else text


def goes_on(prompt: Prompt) -> bool:
    """Whether new text continues the prompt's own, rather than answering it."""
    return _is_continued(prompt) if isinstance(prompt, list) else True


def with_new_text(prompt: Prompt, text: str) -> Prompt:
    if isinstance(prompt, str):
        return prompt + text
    if _is_continued(prompt):
        return [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + text}]
    return [*prompt, {"role": "assistant", "content": text}]


class TextStream:
    """Takes the tokens of one row, and passes on each piece of text once it cannot change."""

    def __init__(self, tokenizer: Any, receive: Callable[[str], object], follows: bool) -> None:
        self._tokenizer = tokenizer
        self._receive = receive
        self._follows = follows
        self._ids: list[int] = []
        self._sent = 0

    def __call__(self, tokens: np.ndarray) -> None:
        self._ids.append(int(tokens[0]))
        text = new_text(self._tokenizer, self._ids, self._follows).rstrip(_BROKEN)
        if self._tokenizer.clean_up_tokenization_spaces:  # which joins "do n ' t" only at its end
            text = text.rsplit(" ", 3)[0]
        self.send(text)

    def send(self, text: str) -> None:
        """Pass on what is new in the text so far."""
        if len(text) > self._sent:
            self._receive(text[self._sent :])
            self._sent = len(text)

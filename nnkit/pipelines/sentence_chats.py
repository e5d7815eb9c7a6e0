"""Texts and pairs as the chats that sentence-transformers makes of them, if there is a template."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from nnkit.errors import BadFileError
from nnkit.models.hub.sentence_config import SentenceConfig
from nnkit.pipelines.items import Text
from nnkit.pipelines.prompts import rendered
from nnkit.pipelines.tokens import Row, tokenized

# What a template holds if it reads a message's content as a list of parts.
_SIGNS_OF_PARTS = ("content[0]", ".type", "'type'", '"type"', "message.content[")


def uses_template(tokenizer: Any, config: SentenceConfig) -> bool:
    return config.chat_format is not None and bool(tokenizer.chat_template)


def _rendered(tokenizer: Any, config: SentenceConfig, text: Text, prompt: str) -> str:
    template = tokenizer.chat_template
    has_parts = config.chat_format == "structured" or (
        config.chat_format == "auto"
        and (not isinstance(template, str) or any(sign in template for sign in _SIGNS_OF_PARTS))
    )
    contents = {"system": prompt} if prompt else {}
    contents |= {"user": text} if isinstance(text, str) else {"query": text[0], "document": text[1]}
    chat = [
        {"role": role, "content": [{"type": "text", "text": content}] if has_parts else content}
        for role, content in contents.items()
    ]
    return rendered(tokenizer, chat, **config.template_options)


def check_takes_pairs(tokenizer: Any, config: SentenceConfig, name: str) -> None:
    pairs = [("a", "b"), ("c", "b"), ("a", "c")]
    if len({_rendered(tokenizer, config, pair, "") for pair in pairs}) < len(pairs):
        raise BadFileError(
            f"The chat template of {name} leaves out a message with the role 'query' or 'document', "
            "and a reranker's pairs go through it. Save the tokenizer with a template that has "
            "both, or with none."
        )


def chat_rows(
    tokenizer: Any,
    config: SentenceConfig,
    texts: Sequence[Text],
    prompt: str,
    context: int | None,
    truncation: bool,
) -> list[Row]:
    """A chat that is cut keeps the template's last tokens, which pooling may read."""

    def rows_of(texts: Sequence[Text], context: int | None) -> list[Row]:
        chats = [_rendered(tokenizer, config, text, prompt) for text in texts]
        return tokenized(tokenizer, chats, context, truncation, add_special_tokens=False)

    rows = rows_of(texts, context)
    if full := [row["input_ids"] for row in rows if len(row["input_ids"]) == context]:
        probes = [text if isinstance(texts[0], str) else (text, text) for text in ("0", "1 2 3 4")]
        first, second = (row["input_ids"][::-1] for row in rows_of(probes, None))
        common = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
        ending = [token for token, _ in common][:context][::-1]
        for ids in full:
            ids[len(ids) - len(ending) :] = ending
    return rows

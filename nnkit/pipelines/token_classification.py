"""Token classification: a label for each token, grouped into words and entities."""

import re
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.pipelines.base import Answer, Tokenizer
from nnkit.pipelines.classification import score_function
from nnkit.pipelines.text import WORD_START, Encoding, TextPipeline, as_texts, tokenize

# A word's scores from those of its tokens, `(tokens, classes)`.
_WORD_SCORES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "first": lambda scores: scores[0],
    "average": lambda scores: scores.mean(0),
    "max": lambda scores: scores[scores.max(1).argmax()],
}
_STRATEGIES = ("simple", "none", *_WORD_SCORES)
# The prefixes of the schemes BIOES, BILOU and BMES, each with its letter in BIOES.
_ROLES = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S"}
_PREFIXED = re.compile(f"([{''.join(_ROLES)}])[-_](.+)")


class TokenClassification(TextPipeline):
    task = "token-classification"
    _architectures = ("ForTokenClassification",)
    _output_axes = ("batch", "time", "classes")
    _needs_offsets = True

    def __call__(
        self,
        texts: Any,
        /,
        *,
        aggregation_strategy: str | None = "simple",
        ignore_labels: Collection[str] = ("O",),
        batch_size: int | None = None,
        progress: bool = True,
    ) -> Any:
        """For each text, a list of `{"entity_group", "score", "word", "start", "end"}`.

        "simple" groups tokens by their labels. "first", "average" and "max" label whole words
        before that, and "none" lists the tokens. A text past the context is read in windows.
        """
        strategy = aggregation_strategy or "none"
        checks.choice("aggregation_strategy", strategy, _STRATEGIES)
        ignored = {ignore_labels} if isinstance(ignore_labels, str) else set(ignore_labels)
        score, context = score_function(self._graph), self._context
        items, single = as_texts(texts, pairs=False)
        options = {"return_offsets_mapping": True, "return_special_tokens_mask": True}
        rows = tokenize(self.tokenizer, items, None, **options)
        windows = [_windows(row, context) for row in rows]
        window_rows = [window for parts in windows for window, _ in parts]
        outputs = iter(self._predict(window_rows, lambda _, logits: logits, batch_size, progress))
        answers = []
        for text, row, parts in zip(items, rows, windows, strict=True):
            logits = np.concatenate([next(outputs)[kept] for _, kept in parts])
            tokens = _tokens(self.tokenizer, str(text), row, score(logits))
            answers.append(self._aggregate(tokens, strategy, ignored))
        return answers[0] if single else answers

    def _aggregate(self, tokens: list["_Piece"], strategy: str, ignored: set[str]) -> list[Answer]:
        labels = self.labels or ()
        if strategy == "none":
            answers = [_token_answer(token, labels) for token in tokens]
            return [answer for answer in answers if answer["entity"] not in ignored]
        pieces = tokens if strategy == "simple" else _words(self.tokenizer, tokens, strategy)
        entities = _entities(self.tokenizer, pieces, labels)
        return [entity for entity in entities if entity["entity_group"] not in ignored]


class _Tag(NamedTuple):
    role: str  # whether it Begins an entity, is Inside one, Ends one, or is a Single piece
    entity_type: str


def _tags(labels: Sequence[str]) -> list[_Tag]:
    """Each label's tag. One without a prefix is "I", as is "E-MAIL" where no scheme uses "E-"."""
    matches = [_PREFIXED.fullmatch(str(label)) for label in labels]
    tags = [_Tag(_ROLES[match[1]], match[2]) if match else None for match in matches]
    begun = {tag.entity_type for tag in tags if tag and tag.role in "BI"}
    has_ends = any(tag and tag.role in "ES" and tag.entity_type in begun for tag in tags)
    return [
        tag if tag and (has_ends or str(label)[0] in "BI") else _Tag("I", str(label))
        for tag, label in zip(tags, labels, strict=True)
    ]


def _windows(row: Encoding, context: int | None) -> list[tuple[Encoding, slice]]:
    """A long row as windows that overlap by half, each with the row's special tokens around it.

    A window's slice has the tokens that no other window has nearer to its middle.
    """
    length = len(row["input_ids"])
    if context is None or length <= context:
        return [(row, slice(length))]
    special = row["special_tokens_mask"]
    size = context - sum(special)
    if size < 1:
        raise BadValueError(f"A context of {context} tokens has room for special tokens alone.")
    head, tail = special.index(0), length - special[::-1].index(0)
    starts = [*range(head, tail - size, max(size // 2, 1)), tail - size]
    borders = [0, *((start + size + after) // 2 for start, after in pairwise(starts)), length]
    return [
        (
            {key: ids[:head] + ids[start : start + size] + ids[tail:] for key, ids in row.items()},
            slice(low - start + head, high - start + head),
        )
        for start, (low, high) in zip(starts, pairwise(borders), strict=True)
    ]


class _Piece(NamedTuple):
    """A token or a word."""

    text: str
    scores: np.ndarray
    start: int
    end: int
    position: int  # among the row's tokens
    continues_word: bool


def _tokens(tokenizer: Tokenizer, text: str, row: Encoding, scores: np.ndarray) -> list[_Piece]:
    """The text's own tokens. Each kind of tokenizer has its way to mark where a word starts."""
    subword_mark = getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None)
    spellings = tokenizer.convert_ids_to_tokens(row["input_ids"])
    unknown = tokenizer.unk_token
    tokens: list[_Piece] = []
    for position, spelling in enumerate(spellings):
        if row["special_tokens_mask"][position]:
            continue
        start, end = row["offset_mapping"][position]
        if spelling == unknown:
            spelling = text[start:end]
            continues = False
        elif subword_mark:
            continues = spelling.startswith(subword_mark)
        elif spelling.startswith(WORD_START):
            continues = False
        elif tokens and tokens[-1].text == WORD_START:
            continues = True
        else:
            continues = start > 0 and not any(map(str.isspace, text[start - 1 : start + 1]))
        tokens.append(_Piece(spelling, scores[position], start, end, position, continues))
    return tokens


def _runs(pieces: Sequence[_Piece], joins: Callable[[_Piece, _Piece], bool]) -> list[list[_Piece]]:
    """Group neighbours into runs. A run goes on while `joins(previous, piece)`."""
    runs: list[list[_Piece]] = []
    for piece in pieces:
        if runs and joins(runs[-1][-1], piece):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return runs


def _text_of(tokenizer: Tokenizer, run: Sequence[_Piece]) -> str:
    return tokenizer.convert_tokens_to_string([piece.text for piece in run])


def _words(tokenizer: Tokenizer, tokens: Sequence[_Piece], strategy: str) -> list[_Piece]:
    words = []
    for run in _runs(tokens, lambda _, token: token.continues_word):
        scores = _WORD_SCORES[strategy](np.stack([token.scores for token in run]))
        text = _text_of(tokenizer, run)
        words.append(run[0]._replace(text=text, scores=scores, end=run[-1].end))
    return words


def _entities(
    tokenizer: Tokenizer, pieces: Sequence[_Piece], labels: Sequence[str]
) -> list[Answer]:
    """Neighbours of one type make an entity, until a label ends it or begins the next."""
    tags = _tags(labels)

    def tag(piece: _Piece) -> _Tag:
        return tags[int(piece.scores.argmax())]

    def joins(previous: _Piece, piece: _Piece) -> bool:
        last, this = tag(previous), tag(piece)
        if last.entity_type != this.entity_type or this.role == "B":
            return False
        repeats_tag = piece.continues_word and this.role in (last.role, "I")
        return repeats_tag or (last.role in "BI" and this.role != "S")

    return [
        {
            "entity_group": tag(run[0]).entity_type,
            "score": float(np.mean([piece.scores.max() for piece in run])),
            "word": _text_of(tokenizer, run),
            "start": run[0].start,
            "end": run[-1].end,
        }
        for run in _runs(pieces, joins)
    ]


def _token_answer(token: _Piece, labels: Sequence[str]) -> Answer:
    return {
        "entity": labels[int(token.scores.argmax())],
        "score": float(token.scores.max()),
        "index": token.position,
        "word": token.text,
        "start": token.start,
        "end": token.end,
    }

"""Token classification, with tokens grouped into words and entities."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnkit import checks
from nnkit.errors import BadFileError
from nnkit.models.pipelines.base import with_known_options
from nnkit.models.pipelines.checkpoint import Checkpoint
from nnkit.models.pipelines.items import as_texts
from nnkit.models.pipelines.scores import Answer, gives_probabilities, softmax
from nnkit.models.pipelines.text import TextPipeline
from nnkit.models.pipelines.tokens import Row, tokenized

# A word's scores from those of its tokens, `(tokens, classes)`.
_WORD_SCORES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "first": lambda scores: scores[0],
    "average": lambda scores: scores.mean(0),
    "max": lambda scores: scores[scores.max(1).argmax()],
}
_STRATEGIES = ("simple", "none", *_WORD_SCORES)


class _Piece(NamedTuple):
    """A token or a word."""

    text: str
    scores: np.ndarray
    start: int
    end: int
    place: int  # among the row's tokens
    continues_word: bool


def _tokens(tokenizer: Any, text: str, row: Row, scores: np.ndarray) -> list[_Piece]:
    marks_subwords = getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None)
    spellings = tokenizer.convert_ids_to_tokens(row["input_ids"])
    unknown = tokenizer.unk_token
    tokens = []
    for place, spelling in enumerate(spellings):
        if row["special_tokens_mask"][place]:
            continue
        start, end = row["offset_mapping"][place]
        if spelling == unknown:
            spelling = text[start:end]
            continues = False
        elif marks_subwords:
            continues = len(spelling) != end - start
        else:
            continues = start > 0 and " " not in text[start - 1 : start + 1]
        tokens.append(_Piece(spelling, scores[place], start, end, place, continues))
    return tokens


def _runs(pieces: Sequence[_Piece], joins: Callable[[_Piece, _Piece], bool]) -> list[list[_Piece]]:
    """The pieces in runs, where `joins(previous, piece)` says that a run goes on."""
    runs: list[list[_Piece]] = []
    for piece in pieces:
        if runs and joins(runs[-1][-1], piece):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return runs


def _spelled(tokenizer: Any, run: Sequence[_Piece]) -> str:
    return tokenizer.convert_tokens_to_string([piece.text for piece in run])


def _words(tokenizer: Any, tokens: Sequence[_Piece], strategy: str) -> list[_Piece]:
    words = []
    for run in _runs(tokens, lambda _, token: token.continues_word):
        scores = _WORD_SCORES[strategy](np.stack([token.scores for token in run]))
        text = _spelled(tokenizer, run)
        words.append(run[0]._replace(text=text, scores=scores, end=run[-1].end))
    return words


def _entities(tokenizer: Any, pieces: Sequence[_Piece], labels: Sequence[str]) -> list[Answer]:
    """Neighbours of one type make an entity, until a label with "B-" begins the next."""

    def label(piece: _Piece) -> str:
        return str(labels[int(piece.scores.argmax())])

    def entity_type(piece: _Piece) -> str:
        return label(piece)[2:] if label(piece).startswith(("B-", "I-")) else label(piece)

    def joins(previous: _Piece, piece: _Piece) -> bool:
        return entity_type(previous) == entity_type(piece) and not label(piece).startswith("B-")

    return [
        {
            "entity_group": label(run[0]).split("-", 1)[-1],
            "score": float(np.mean([piece.scores.max() for piece in run])),
            "word": _spelled(tokenizer, run),
            "start": run[0].start,
            "end": run[-1].end,
        }
        for run in _runs(pieces, joins)
    ]


def _labelled(token: _Piece, labels: Sequence[str]) -> Answer:
    return {
        "entity": labels[int(token.scores.argmax())],
        "score": float(token.scores.max()),
        "index": token.place,
        "word": token.text,
        "start": token.start,
        "end": token.end,
    }


class TokenClassification(TextPipeline):
    task = "token-classification"
    _heads = ("ForTokenClassification",)
    _output_axes = ("batch", "time", "classes")

    @classmethod
    def _prepare(cls, checkpoint: Checkpoint) -> object:
        if not checkpoint.tokenizer.is_fast:
            raise BadFileError(
                f"The tokenizer of {checkpoint.name} does not tell where each token stands in the "
                "text, which token classification needs. Use one that has a tokenizer.json."
            )
        return checkpoint.tokenizer

    def _answers(self, tokens: list[_Piece], strategy: str, ignored: set[str]) -> list[Answer]:
        assert self.labels is not None
        if strategy == "none":
            answers = [_labelled(token, self.labels) for token in tokens]
            return [answer for answer in answers if answer["entity"] not in ignored]
        pieces = tokens if strategy == "simple" else _words(self.tokenizer, tokens, strategy)
        entities = _entities(self.tokenizer, pieces, self.labels)
        return [entity for entity in entities if entity["entity_group"] not in ignored]

    @with_known_options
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
        before that, and "none" lists the tokens.
        """
        strategy = aggregation_strategy or "none"
        checks.choice("aggregation_strategy", strategy, _STRATEGIES)
        ignored = {ignore_labels} if isinstance(ignore_labels, str) else set(ignore_labels)
        score = np.asarray if gives_probabilities(self._graph) else softmax
        items, single = as_texts(texts, pairs=False)
        rows = tokenized(
            self.tokenizer,
            items,
            self._context,
            return_offsets_mapping=True,
            return_special_tokens_mask=True,
        )
        answers: list[list[Answer]] = [[] for _ in rows]
        for place, logits in self._each_output(rows, batch_size, progress):
            tokens = _tokens(self.tokenizer, str(items[place]), rows[place], score(logits))
            answers[place] = self._answers(tokens, strategy, ignored)
        return answers[0] if single else answers

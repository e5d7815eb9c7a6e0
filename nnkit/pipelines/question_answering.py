"""Extractive question answering: the span of a context that answers a question."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nnkit import checks
from nnkit.errors import BadTypeError, BadValueError
from nnkit.pipelines.base import Answer, as_list, shown
from nnkit.pipelines.batching import ModelInputs
from nnkit.pipelines.classification import logit_function, softmax
from nnkit.pipelines.text import (
    Encoding,
    TextPipeline,
    as_string,
    as_strings,
    rows_to_truncate,
    run_tokenizer,
)

Span = tuple[int, int]  # of characters in a context

_KEYS = ("question", "context")
_MAX_SEQ_LEN, _DOC_STRIDE = 384, 128  # with which models are trained on SQuAD
_NO_ANSWER = (0, 0)


class _Example(NamedTuple):
    context: str
    row: Encoding  # of the question and the whole context
    tokens: range  # the places of the context's tokens in the row
    spans: np.ndarray  # (tokens, 2): the characters of each, or of its word


class QuestionAnswering(TextPipeline):
    task = "question-answering"
    _architectures = ("ForQuestionAnswering",)
    _output_keys = ("start", "end")
    _output_axes = ("batch", "time")
    _progress_unit = ("windows", 100)
    _needs_offsets = True

    def __call__(
        self,
        question: Any,
        context: Any = None,
        *,
        top_k: int = 1,
        max_answer_len: int = 15,
        handle_impossible_answer: bool = False,
        align_to_words: bool = True,
        max_seq_len: int | None = None,
        doc_stride: int | None = None,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> Any:
        """For each question, `{"score", "start", "end", "answer"}`, or a list if `top_k` is over 1.

        Give `question` and `context`, each a text or a list, or dicts with those keys. A long
        context is read in windows of `max_seq_len` tokens that overlap by `doc_stride`.
        `handle_impossible_answer` lets the empty answer compete.
        """
        count = checks.integer("top_k", top_k)
        longest = checks.integer("max_answer_len", max_answer_len)
        checks.flags(
            handle_impossible_answer=handle_impossible_answer, align_to_words=align_to_words
        )
        length, overlap = self._window_sizes(max_seq_len, doc_stride)
        pairs, single = _as_pairs(question, context)
        examples = self._examples(pairs, align_to_words)
        windows = [
            (index, part)
            for index, example in enumerate(examples)
            for part in _windows(example, length, overlap, f"Question {index}")
        ]
        as_logits = logit_function(self._graph)

        def read(window: int, outputs: Mapping[str, np.ndarray]) -> dict[Span, float]:
            index, part = windows[window]
            start, end = (as_logits(outputs[key]) for key in self._output_keys)
            return _best_spans(examples[index], part, start, end, count, longest)

        rows = [_row(examples[index], part) for index, part in windows]
        found = self._predict(rows, read, batch_size, progress)
        scores: list[dict[Span, float]] = [{} for _ in examples]
        for (index, _), spans in zip(windows, found, strict=True):
            for span, score in spans.items():
                # One window is enough to hold an answer, and all must agree that there is none.
                combine = min if span == _NO_ANSWER else max
                if span != _NO_ANSWER or handle_impossible_answer:
                    scores[index][span] = combine(score, scores[index].get(span, score))
        ranked = [_ranked(e.context, s)[:count] for e, s in zip(examples, scores, strict=True)]
        answers = ranked if count > 1 else [best for (best,) in ranked]
        return answers[0] if single else answers

    def encode(
        self, question: Any, context: Any = None, *, truncation: bool = False
    ) -> ModelInputs:
        """The model's inputs for `fit` or `predict`, a row for each question with its context."""
        examples = self._examples(_as_pairs(question, context)[0], align_to_words=False)
        ids = [example.row["input_ids"] for example in examples]
        limit = self._context or max(map(len, ids), default=0)
        rows_to_truncate(ids, limit, truncation, "start")
        rows = [_row(e, _windows(e, limit, 0, f"Question {i}")[0]) for i, e in enumerate(examples)]
        return self._collate(rows)

    def _window_sizes(self, length: int | None, overlap: int | None) -> tuple[int, int]:
        """A call's `max_seq_len` and `doc_stride`, or their defaults."""
        context = self._context
        if length is None:
            length = min(_MAX_SEQ_LEN, context or _MAX_SEQ_LEN)
        if (length := checks.integer("max_seq_len", length)) > (context or length):
            raise BadValueError(f"max_seq_len={length} is past the context of {context} tokens.")
        overlap = min(_DOC_STRIDE, length // 2) if overlap is None else overlap
        return length, checks.integer("doc_stride", overlap, minimum=0)

    def _examples(self, pairs: list[tuple[str, str]], align_to_words: bool) -> list[_Example]:
        # transformers trains a model whose tokenizer pads on the left with the context first.
        side = int(self.tokenizer.padding_side == "right")
        ordered = [pair if side else pair[::-1] for pair in pairs]
        rows = run_tokenizer(self.tokenizer, ordered, return_offsets_mapping=True)
        examples = []
        for index, (pair, row) in enumerate(zip(pairs, rows, strict=True)):
            sides = row.pop("sequence_ids")
            for name, text, its_side in zip(_KEYS, pair, (1 - side, side), strict=True):
                if not text.strip() or its_side not in sides:
                    raise BadValueError(
                        f"{name.title()} {index} is {shown(text)}, so the model has nothing to "
                        "read. Fill it in or drop it."
                    )
            first, stop = sides.index(side), sides.index(side) + sides.count(side)
            spans, words = np.array(row.pop("offset_mapping")[first:stop]), row.pop("word_ids")
            spans = _word_spans(pair[1], spans, words[first:stop]) if align_to_words else spans
            examples.append(_Example(pair[1], row, range(first, stop), spans))
        return examples


def _as_pairs(question: Any, context: object) -> tuple[list[tuple[str, str]], bool]:
    """Each question with its context, and whether there was a single one."""
    if context is None:
        if not _has_keys(question):
            items, single = as_list(question, "a question with its context", _is_one_example)
            return [_as_pair(item, index) for index, item in enumerate(items)], single
        question, context = (question[key] for key in _KEYS)
    questions, one_question = as_strings(question, "Question")
    contexts, one_context = as_strings(context, "Context")
    questions *= len(contexts) if one_question else 1
    contexts *= len(questions) if one_context else 1
    if len(questions) != len(contexts):
        raise BadValueError(
            f"There are {len(questions)} questions and {len(contexts)} contexts. Give as many of "
            "each, or one of the two as a string."
        )
    return list(zip(questions, contexts, strict=True)), one_question and one_context


def _has_keys(value: Any) -> bool:
    """Whether a dict, a table or a table's row has a question and a context by those names."""
    return hasattr(value, "keys") and all(key in value for key in _KEYS)


def _is_one_example(value: object) -> bool:
    return isinstance(value, str) or (
        isinstance(value, tuple) and any(isinstance(part, str) for part in value)
    )


def _as_pair(item: Any, index: int) -> tuple[str, str]:
    if _has_keys(item):
        item = [item[key] for key in _KEYS]
    if not isinstance(item, tuple | list | np.ndarray) or len(item) != 2:
        raise BadTypeError(
            f"Question {index} needs its context, got {shown(item)}. Give question= and context=, "
            "dicts with those keys, or (question, context) pairs."
        )
    return as_string(item[0], f"Question {index}"), as_string(item[1], f"Context {index}")


def _word_spans(text: str, spans: np.ndarray, words: list[int]) -> np.ndarray:
    """For each token, the span of its word. A space ends one too, since some tokenizers know none."""
    spaced = [any(map(str.isspace, text[max(start - 1, 0) : start + 1])) for start in spans[:, 0]]
    is_apart = spans[:, 0] >= np.roll(spans[:, 1], 1)  # several tokens may share a character
    begins = (np.diff(words, prepend=-1) != 0) | (is_apart & spaced)
    return np.stack([spans[begins, 0], spans[np.roll(begins, -1), 1]], 1)[np.cumsum(begins) - 1]


def _windows(example: _Example, length: int, overlap: int, label: str) -> list[slice]:
    """The parts of a context's tokens that each fit in `length` beside the question."""
    count = len(example.tokens)
    room = length - (len(example.row["input_ids"]) - count)
    if count <= room:
        return [slice(0, count)]
    if room <= overlap:
        raise BadValueError(
            f"{label} takes {length - room} of a window's {length} tokens, and the context needs "
            f"more than the {overlap} by which windows overlap. Shorten the question or, in a "
            "call, give a higher max_seq_len or a lower doc_stride."
        )
    return [slice(start, start + room) for start in range(0, count - overlap, room - overlap)]


def _row(example: _Example, part: slice) -> Encoding:
    """The example's row with only that part of its context."""
    every, kept = example.tokens, example.tokens[part]
    return {
        key: values[: every.start] + values[kept.start : kept.stop] + values[every.stop :]
        for key, values in example.row.items()
    }


def _best_spans(
    example: _Example, part: slice, start: np.ndarray, end: np.ndarray, count: int, longest: int
) -> dict[Span, float]:
    """The probabilities of no answer, and of a window's `count` best of up to `longest` tokens."""
    spans, offset = example.spans[part], example.tokens.start
    places = [0, *range(offset, offset + len(spans))]  # the first token stands for no answer
    start, end = softmax(start[places]), softmax(end[places])
    best = {_NO_ANSWER: float(start[0] * end[0])}
    first, extra = np.indices((len(spans), min(longest, len(spans)))).reshape(2, -1)
    first, last = np.stack([first, first + extra])[:, first + extra < len(spans)]
    scores = start[1:][first] * end[1:][last]
    for choice in np.argsort(-scores, kind="stable"):
        low, high = int(spans[first[choice], 0]), int(spans[last[choice], 1])
        if text := example.context[low:high].lstrip():
            low = high - len(text)
            best.setdefault((low, low + len(text.rstrip())), float(scores[choice]))
        if len(best) > count:
            break
    return best


def _ranked(context: str, scores: dict[Span, float]) -> list[Answer]:
    return [
        {"score": score, "start": start, "end": end, "answer": context[start:end]}
        for (start, end), score in sorted(scores.items(), key=lambda item: -item[1])
    ]

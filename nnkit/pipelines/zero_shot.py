"""Zero-shot classification: a model of entailment judges a hypothesis about each label."""

from collections import Counter
from collections.abc import Set
from typing import Any

import numpy as np

from nnkit import checks
from nnkit.errors import BadTypeError, BadValueError, listing
from nnkit.pipelines.base import shown
from nnkit.pipelines.batching import ModelInputs, chunks
from nnkit.pipelines.classification import logit_function, softmax, top_indices
from nnkit.pipelines.text import (
    Encoding,
    TextPipeline,
    as_string,
    as_strings,
    rows_to_truncate,
    run_tokenizer,
)

_TEMPLATE = "This example is {}."


class ZeroShotClassification(TextPipeline):
    task = "zero-shot-classification"
    _architectures = ("ForSequenceClassification",)
    _output_axes = ("batch", "classes")
    _progress_unit = ("pairs", 200)

    def __call__(
        self,
        sequences: Any,
        candidate_labels: Any = None,
        *,
        hypothesis_template: str = _TEMPLATE,
        multi_label: bool = False,
        truncation: bool = False,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> Any:
        """For each text, `{"sequence", "labels", "scores"}`, with the likeliest label first.

        `candidate_labels` is a list, or a string with commas. Their scores sum to 1, unless
        `multi_label` judges each alone. A text past the context raises, unless `truncation`
        allows cutting it.
        """
        checks.flags(multi_label=multi_label)
        contradiction, entailment = self._classes()
        (texts, single), labels = as_strings(sequences, "Text"), _as_candidates(candidate_labels)
        rows = self._pairs(texts, labels, hypothesis_template, truncation)
        as_logits = logit_function(self._graph)
        outputs = self._predict(rows, lambda _, output: as_logits(output), batch_size, progress)
        answers = []
        for text, logits in zip(texts, map(np.stack, chunks(outputs, len(labels))), strict=True):
            if multi_label or len(labels) == 1:
                scores = softmax(logits[:, [contradiction, entailment]])[:, 1]
            else:
                scores = softmax(logits[:, entailment])
            order = top_indices(scores, None)
            ranked = [labels[index] for index in order]
            answers.append({"sequence": text, "labels": ranked, "scores": scores[order].tolist()})
        return answers[0] if single else answers

    def encode(
        self,
        sequences: Any,
        candidate_labels: Any = None,
        *,
        hypothesis_template: str = _TEMPLATE,
        truncation: bool = False,
    ) -> ModelInputs:
        """The model's inputs for `fit` or `predict`: for each text in turn, a row for each label."""
        texts, labels = as_strings(sequences, "Text")[0], _as_candidates(candidate_labels)
        return self._collate(self._pairs(texts, labels, hypothesis_template, truncation))

    def _classes(self) -> tuple[int, int]:
        """The ids of the model's classes for contradiction and for entailment."""
        names = [str(label).lower() for label in self.labels or ()]
        entails = [index for index, name in enumerate(names) if name.startswith("entail")]
        others = [index for index in range(len(names)) if index not in entails]
        if len(others) > 1:
            others = [index for index in others if names[index].startswith("contradict")]
        if len(entails) != 1 or len(others) != 1:
            raise BadValueError(
                "Zero-shot classification needs a model with a class 'entailment' and, if it has "
                f"more than two, a class 'contradiction'. This one has {listing(self.labels or ())}. "
                "Use a checkpoint that was trained on NLI, such as facebook/bart-large-mnli. If "
                "this one was, name its classes with replace(labels=[...])."
            )
        return others[0], entails[0]

    def _pairs(
        self, texts: list[str], labels: list[str], template: str, truncation: bool
    ) -> list[Encoding]:
        """A row for each text and each label's hypothesis. Only the text may be cut."""
        tokenizer, context = self.tokenizer, self._context
        hypotheses = _hypotheses(template, labels)
        pairs = [(text, hypothesis) for text in texts for hypothesis in hypotheses]
        rows = run_tokenizer(tokenizer, pairs)
        if context is None or all(len(row["input_ids"]) <= context for row in rows):
            return rows
        alone = run_tokenizer(tokenizer, [("", hypothesis) for hypothesis in hypotheses])
        for label, row in zip(labels, alone, strict=True):
            if len(row["input_ids"]) >= context:
                raise BadValueError(
                    f"The hypothesis for {shown(label)} fills the context of {context} tokens, and "
                    "leaves no room for a text. Shorten the label or hypothesis_template."
                )
        ids = chunks([row["input_ids"] for row in rows], len(labels))
        kept = "end" if tokenizer.truncation_side == "left" else "start"
        rows_to_truncate([max(each, key=len) for each in ids], context, truncation, kept)
        return run_tokenizer(tokenizer, pairs, truncation="only_first", max_length=context)


def _as_candidates(value: object) -> list[str]:
    if value is None:
        raise BadTypeError('Give the labels to choose from, as candidate_labels=["sport", "art"].')
    if isinstance(value, str):
        value = [label.strip() for label in value.split(",") if label.strip()]
    labels = as_strings(sorted(value, key=str) if isinstance(value, Set) else value, "Label")[0]
    if not labels or not all(map(str.strip, labels)):
        raise BadValueError(f"candidate_labels must hold labels, none empty; got {shown(labels)}.")
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise BadValueError(
            f"candidate_labels repeats {listing(repeated)}, which would split the score. Give each "
            "label once."
        )
    return labels


def _hypotheses(template: str, labels: list[str]) -> list[str]:
    fill = as_string(template, "hypothesis_template").format
    try:
        if fill("a") != fill("b"):
            return [fill(label) for label in labels]
    except (LookupError, ValueError, AttributeError, TypeError):
        pass
    raise BadValueError(
        f"hypothesis_template needs one {{}} where the label goes, as in {_TEMPLATE!r}; got "
        f"{shown(template)}. Write any other brace twice."
    )

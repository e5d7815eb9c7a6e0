"""Text and image classification, and the step from logits to scores that other tasks share.

NumPy computes the scores, since JAX would compile for each new shape.
"""

from collections.abc import Callable
from types import EllipsisType
from typing import Any

import numpy as np

from nnkit import checks
from nnkit.compiler.passes.logits import ending
from nnkit.graph.graph import Graph
from nnkit.pipelines.base import Answer, Pipeline
from nnkit.pipelines.images import ImagePipeline
from nnkit.pipelines.text import Encoding, TextPipeline, as_texts, tokenize

ScoreFunction = Callable[[np.ndarray], np.ndarray]


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


_SCORE_FUNCTIONS: dict[str, ScoreFunction] = {
    "softmax": softmax,
    "sigmoid": sigmoid,
    "none": np.asarray,
}


def score_function(graph: Graph, for_logits: ScoreFunction = softmax) -> ScoreFunction:
    """`for_logits`, or the identity if the model ends in a softmax or a sigmoid of its own."""
    end = ending(graph.outputs[0])
    return np.asarray if end is not None and end.squash in ("softmax", "sigmoid") else for_logits


def logit_function(graph: Graph) -> ScoreFunction:
    """The identity, or the logarithm if the model ends in a softmax or a sigmoid of its own."""
    if score_function(graph) is softmax:
        return np.asarray
    return lambda scores: np.log(np.maximum(scores, np.finfo(scores.dtype).tiny))


def top_indices(scores: np.ndarray, count: int | None) -> list[int]:
    return np.argsort(-scores, kind="stable")[:count].tolist()


class _Classifier(Pipeline):
    """The base class of the tasks that rank the labels for each input."""

    _output_axes = ("batch", "classes")

    def _ranking(
        self, top_k: int | None, function: str | None
    ) -> Callable[[int, np.ndarray], list[Answer]]:
        """The postprocessing for a call's `top_k` and `function_to_apply`."""
        labels = self.labels or ()
        count = None if top_k is None else checks.integer("top_k", top_k)
        is_stored = self._has_stored_head(len(labels))
        problem = self._assets.config.get("problem_type") if is_stored else None
        if function is not None:
            score = _SCORE_FUNCTIONS[checks.choice("function_to_apply", function, _SCORE_FUNCTIONS)]
        elif problem == "regression":
            score = np.asarray
        else:
            is_independent = problem == "multi_label_classification" or len(labels) == 1
            score = score_function(self._graph, sigmoid if is_independent else softmax)

        def rank(_: int, logits: np.ndarray) -> list[Answer]:
            scores = score(logits)
            return [
                {"label": labels[i], "score": float(scores[i])} for i in top_indices(scores, count)
            ]

        return rank


class TextClassification(TextPipeline, _Classifier):
    task = "text-classification"
    _architectures = ("ForSequenceClassification",)

    def _tokenize(self, texts: object, truncation: bool) -> tuple[list[Encoding], bool]:
        """As in transformers' pipeline, a pair whose second text is empty is its first alone."""
        items, single = as_texts(texts, pairs=True)
        items = [text[0] if isinstance(text, tuple) and not text[1] else text for text in items]
        return tokenize(self.tokenizer, items, self._context, truncation), single

    def __call__(
        self,
        texts: Any,
        /,
        *,
        top_k: int | EllipsisType | None = ...,
        function_to_apply: str | None = None,
        truncation: bool = False,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> Any:
        """A list with `{"label", "score"}` for each text or pair of texts.

        With `top_k`, each text gets a list of that many, or of all for None. A text past the
        context raises, unless `truncation` allows cutting it.
        """
        rank = self._ranking(1 if top_k is ... else top_k, function_to_apply)
        rows, single = self._tokenize(texts, truncation)
        answers = self._predict(rows, rank, batch_size, progress)
        if single:
            return answers[0]
        return [best for (best,) in answers] if top_k is ... else answers


class ImageClassification(ImagePipeline, _Classifier):
    task = "image-classification"
    _architectures = ("ForImageClassification",)

    def __call__(
        self,
        images: Any,
        /,
        *,
        top_k: int | None = 5,
        function_to_apply: str | None = None,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> Any:
        """For each image, the `top_k` of `{"label", "score"}`, or all of them for None."""
        return self._predict(images, self._ranking(top_k, function_to_apply), batch_size, progress)

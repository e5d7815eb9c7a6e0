"""From logits to scored labels. NumPy does it, where JAX would compile for each new shape."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnkit.compiler.passes.logits import ending
from nnkit.graph.analysis import Graph

Answer = dict[str, Any]
Scoring = Callable[[np.ndarray], np.ndarray]


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


SCORINGS: dict[str, Scoring] = {"softmax": softmax, "sigmoid": sigmoid, "none": np.asarray}


def gives_probabilities(graph: Graph) -> bool:
    end = ending(graph.outputs[0])
    return end is not None and end.squash in ("softmax", "sigmoid")


def default_scoring(graph: Graph, problem: str | None, classes: int) -> Scoring:
    """The function that a classifier calls for. `problem` is transformers' `problem_type`."""
    if problem == "regression" or gives_probabilities(graph):
        return np.asarray
    return sigmoid if problem == "multi_label_classification" or classes == 1 else softmax


def best_first(scores: np.ndarray, count: int | None) -> list[int]:
    return np.argsort(-scores, kind="stable")[:count].tolist()


def ranked(scores: np.ndarray, labels: Sequence[str], count: int | None) -> list[Answer]:
    return [{"label": labels[at], "score": float(scores[at])} for at in best_first(scores, count)]

"""The log-likelihood of rows of tokens under a language model."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit import functional as F
from nnkit.compiler.passes.logits import ending
from nnkit.functional.arrays import wide
from nnkit.graph.graph import Graph
from nnkit.graph.nodes import Model
from nnkit.graph.primitives import input
from nnkit.layers.shapes import fn
from nnkit.pipelines.batching import BatchRunner, Bucket, ModelInputs, pad_batch


def _picked(probabilities: Array, targets: Array) -> Array:
    return jnp.take_along_axis(probabilities, targets[..., None], -1)[..., 0]


def _from_logits(logits: Array, targets: Array) -> Array:
    return _picked(F.log_softmax(wide(logits)), targets)


def _from_probabilities(probabilities: Array, targets: Array) -> Array:
    return jnp.log(wide(_picked(probabilities, targets)))


def scoring_model(graph: Graph) -> Model:
    """The model with one more input, `targets`. It gives their log-probabilities."""
    end = ending(graph.outputs[0])
    score = _from_probabilities if end and end.squash == "softmax" else _from_logits
    return fn(score, name="score")(graph.outputs[0].node, input("targets", (None, None), "int32"))


def log_likelihoods(
    runner: BatchRunner,
    rows: Sequence[list[int]],
    buckets: Sequence[Bucket],
    other_inputs: Callable[[list[int]], ModelInputs],
) -> np.ndarray:
    """For each row, that of all its tokens after the first. `runner` has a `scoring_model`."""

    def batch(bucket: Bucket) -> ModelInputs:
        indices = pad_batch(bucket.indices, bucket.rows)
        table = np.zeros((bucket.rows, bucket.length + 1), np.int32)
        for row, index in zip(table, indices, strict=True):
            row[: len(rows[index])] = rows[index]
        return {"ids": table[:, :-1], "targets": table[:, 1:]} | other_inputs(indices)

    totals = np.zeros(len(rows))
    for bucket, output in zip(buckets, runner(map(batch, buckets)), strict=True):
        for index, logprobs in zip(bucket.indices, output, strict=False):
            totals[index] = logprobs[: len(rows[index]) - 1].sum(dtype=np.float64)
    return totals

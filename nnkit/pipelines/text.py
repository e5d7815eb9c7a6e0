"""What the tasks that read text share."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from nnkit.graph.analysis import Step
from nnkit.pipelines.base import Pipeline, with_known_options
from nnkit.pipelines.batches import filled, most_rows, planned
from nnkit.pipelines.items import as_texts
from nnkit.pipelines.runner import Inputs
from nnkit.pipelines.tally import tally
from nnkit.pipelines.tokens import Row, padded, tokenized

_LONG_LIST = 200
_NO_LIMIT = 1 << 30  # a tokenizer that has none gives a huge number


def context_of(steps: Iterable[Step], *limits: int | None) -> int | None:
    """The most tokens that these steps and all the limits allow."""
    every = [*limits, *(step.traits.max_length for step in steps)]
    return min((int(limit) for limit in every if limit and 0 < limit < _NO_LIMIT), default=None)


class TextPipeline(Pipeline):
    _classifiers = ("text-classification", "token-classification")
    _batch_tokens: ClassVar[tuple[int, int]] = (1024, 16384)  # on CPU, and on an accelerator

    @property
    def tokenizer(self) -> Any:
        """The checkpoint's tokenizer, from transformers."""
        return self._checkpoint.tokenizer

    def _needed_inputs(self) -> tuple[str, ...]:
        return ("ids", "mask")

    @property
    def _context(self) -> int | None:
        positions = self._checkpoint.config.get("max_position_embeddings")
        return context_of(self._graph.steps, self.tokenizer.model_max_length, positions)

    def _tokenized(self, texts: object, truncation: bool) -> tuple[list[Row], bool]:
        """The rows, and whether there was a single text."""
        items, single = as_texts(texts, pairs=False)
        return tokenized(self.tokenizer, items, self._context, truncation), single

    def _inputs(self, rows: Sequence[Row], length: int | None = None) -> Inputs:
        return padded(rows, length, self.tokenizer.pad_token_id, self._graph.inputs)

    @with_known_options
    def encode(self, texts: Any, /, *, truncation: bool = False) -> Inputs:
        """The model's inputs for `fit` or `predict`, padded at the end to the longest text."""
        return self._inputs(self._tokenized(texts, truncation)[0])

    def _each_output(
        self, rows: Sequence[Row], batch_size: int | None, progress: bool
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Each row's place and output, in the order of their batches."""
        lengths = [len(row["input_ids"]) for row in rows]
        batches = planned(lengths, self._context, most_rows(None, *self._batch_tokens), batch_size)
        inputs = (
            self._inputs([rows[place] for place in filled(batch.places, batch.rows)], batch.length)
            for batch in batches
        )
        with tally(self.task, len(rows), "texts", long=_LONG_LIST, progress=progress) as reach:
            done = 0
            for batch, output in zip(batches, self._runner(inputs), strict=True):
                yield from zip(batch.places, output, strict=False)
                done += len(batch.places)
                reach(done)

    def _outputs(
        self, rows: Sequence[Row], batch_size: int | None, progress: bool
    ) -> list[np.ndarray]:
        outputs = dict(self._each_output(rows, batch_size, progress))
        return [outputs[place] for place in range(len(rows))]

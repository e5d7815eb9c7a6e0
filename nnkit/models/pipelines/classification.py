"""Text classification."""

from types import EllipsisType
from typing import Any

from nnkit import checks
from nnkit.models.pipelines.base import with_known_options
from nnkit.models.pipelines.scores import ranked, scoring
from nnkit.models.pipelines.text import TextPipeline


class TextClassification(TextPipeline):
    task = "text-classification"
    _heads = ("ForSequenceClassification",)
    _output_axes = ("batch", "classes")
    _takes_pairs = True

    @with_known_options
    def __call__(
        self,
        texts: Any,
        /,
        *,
        top_k: int | EllipsisType | None = ...,
        function_to_apply: str | None = None,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> Any:
        """A list with `{"label", "score"}` for each text or pair of texts.

        With `top_k`, each text gets a list of that many, or of all for None.
        """
        assert self.labels is not None
        count = 1 if top_k is ... else None if top_k is None else checks.integer("top_k", top_k)
        score = scoring(function_to_apply, self._graph, self._checkpoint.config, len(self.labels))
        rows, single = self._tokenized(texts)
        outputs = self._outputs(rows, batch_size, progress)
        answers = [ranked(score(logits), self.labels, count) for logits in outputs]
        if single:
            return answers[0]
        return [best for (best,) in answers] if top_k is ... else answers

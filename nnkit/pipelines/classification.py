"""Text classification."""

from types import EllipsisType
from typing import Any

from nnkit import checks
from nnkit.pipelines.base import with_known_options
from nnkit.pipelines.items import as_texts
from nnkit.pipelines.scores import ranked
from nnkit.pipelines.text import TextPipeline
from nnkit.pipelines.tokens import Row, tokenized


class TextClassification(TextPipeline):
    task = "text-classification"
    _heads = ("ForSequenceClassification",)
    _output_axes = ("batch", "classes")

    def _tokenized(self, texts: object, truncation: bool) -> tuple[list[Row], bool]:
        """As in transformers' pipeline, a pair whose second text is empty is its first alone."""
        items, single = as_texts(texts, pairs=True)
        items = [text[0] if isinstance(text, tuple) and not text[1] else text for text in items]
        return tokenized(self.tokenizer, items, self._context, truncation), single

    @with_known_options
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
        assert self.labels is not None
        count = 1 if top_k is ... else None if top_k is None else checks.integer("top_k", top_k)
        score = self._scoring(function_to_apply)
        rows, single = self._tokenized(texts, truncation)
        outputs = self._outputs(rows, batch_size, progress)
        answers = [ranked(score(logits), self.labels, count) for logits in outputs]
        if single:
            return answers[0]
        return [best for (best,) in answers] if top_k is ... else answers

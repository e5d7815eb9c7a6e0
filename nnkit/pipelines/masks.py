"""Fill-mask."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.pipelines.base import with_known_options
from nnkit.pipelines.items import as_texts, shown
from nnkit.pipelines.scores import Answer, best_first, gives_probabilities, softmax
from nnkit.pipelines.text import TextPipeline
from nnkit.pipelines.tokens import tokenized


class FillMask(TextPipeline):
    task = "fill-mask"
    _heads = ("ForMaskedLM",)
    _output_axes = ("batch", "time", "vocabulary")
    _batch_tokens = (256, 1024)  # each token has a logit for the whole vocabulary

    def _target_ids(self, targets: object) -> np.ndarray:
        words = as_texts(targets, pairs=False)[0]
        if not words:
            raise BadValueError("targets must hold at least one word.")
        vocabulary = self.tokenizer.get_vocab()
        ids = []
        for word in words:
            tokens = [word] if word in vocabulary else self.tokenizer.tokenize(word)
            if len(tokens) != 1:
                raise BadValueError(
                    f"A mask stands for one token, and the target {word!r} makes {tokens}."
                )
            ids.append(vocabulary[tokens[0]])
        return np.unique(ids)

    def _check_masks(self, place: int, text: str, ids: list[int]) -> None:
        mask = self.tokenizer.mask_token
        count = ids.count(self.tokenizer.mask_token_id)
        if mask is not None and count < text.count(mask):
            raise BadValueError(
                f"Text {place} has a {mask} past the context of {self._context} tokens. Shorten it."
            )
        if not count:
            raise BadValueError(
                f"Text {place} has no mask to fill: {shown(text)}. This model's is {mask!r}."
            )

    def _fillings(
        self, ids: list[int], logits: np.ndarray, count: int, targets: np.ndarray | None
    ) -> list[Answer] | list[list[Answer]]:
        tokenizer = self.tokenizer
        masks = np.flatnonzero(np.equal(ids, tokenizer.mask_token_id)).tolist()
        padding = tokenizer.pad_token_id
        candidates = np.arange(logits.shape[1]) if targets is None else targets

        def filling(mask: int, token: int, score: float) -> Answer:
            whole = [kept for kept in (*ids[:mask], token, *ids[mask + 1 :]) if kept != padding]
            return {
                "score": score,
                "token": token,
                "token_str": tokenizer.decode([token]),
                "sequence": tokenizer.decode(whole, skip_special_tokens=len(masks) == 1),
            }

        score = np.asarray if gives_probabilities(self._graph) else softmax
        fillings = []
        for mask in masks:
            scores = score(logits[mask])[candidates]
            best = best_first(scores, count)
            fillings.append([filling(mask, int(candidates[at]), float(scores[at])) for at in best])
        return fillings[0] if len(masks) == 1 else fillings

    @with_known_options
    def __call__(
        self,
        texts: Any,
        /,
        *,
        top_k: int = 5,
        targets: str | Sequence[str] | None = None,
        truncation: bool = False,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> Any:
        """For each text, the `top_k` of `{"score", "token", "token_str", "sequence"}`.

        A text with several masks gets such a list for each. `targets` are the only candidates.
        A text past the context raises, unless `truncation` allows cutting it.
        """
        count = checks.integer("top_k", top_k)
        target_ids = None if targets is None else self._target_ids(targets)
        items, single = as_texts(texts, pairs=False)
        rows = tokenized(self.tokenizer, items, self._context, truncation)
        for place, row in enumerate(rows):
            self._check_masks(place, str(items[place]), row["input_ids"])
        answers: list[object] = [None] * len(rows)
        for place, logits in self._each_output(rows, batch_size, progress):
            answers[place] = self._fillings(rows[place]["input_ids"], logits, count, target_ids)
        return answers[0] if single else answers

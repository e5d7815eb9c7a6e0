"""Fill-mask: the likeliest tokens for each mask in a text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.pipelines.base import Answer, shown
from nnkit.pipelines.classification import score_function, top_indices
from nnkit.pipelines.text import TextPipeline, as_texts, run_tokenizer, tokenize


class FillMask(TextPipeline):
    task = "fill-mask"
    _architectures = ("ForMaskedLM",)
    _output_axes = ("batch", "time", "vocabulary")
    _batch_tokens = (256, 1024)  # each token has a logit for the whole vocabulary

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
        rows = tokenize(self.tokenizer, items, self._context, truncation)
        masks = [self._masks(i, str(items[i]), row["input_ids"]) for i, row in enumerate(rows)]
        score = score_function(self._graph)

        def fill(index: int, logits: np.ndarray) -> list[Answer] | list[list[Answer]]:
            candidates = np.arange(logits.shape[1]) if target_ids is None else target_ids
            fillings = []
            for mask in masks[index]:
                scores = score(logits[mask])[candidates]
                best = [(int(candidates[i]), float(scores[i])) for i in top_indices(scores, count)]
                fillings.append(
                    [self._answer(rows[index]["input_ids"], mask, *pair) for pair in best]
                )
            return fillings[0] if len(fillings) == 1 else fillings

        answers = self._predict(rows, fill, batch_size, progress)
        return answers[0] if single else answers

    def _target_ids(self, targets: object) -> np.ndarray:
        words = as_texts(targets, pairs=False)[0]
        if not words:
            raise BadValueError("targets must hold at least one word.")
        vocabulary = self.tokenizer.get_vocab()
        rows = run_tokenizer(self.tokenizer, words, add_special_tokens=False)
        found = []
        for word, row in zip(words, rows, strict=True):
            ids = [vocabulary[word]] if word in vocabulary else row["input_ids"]
            if len(ids) != 1:
                raise BadValueError(
                    f"A mask stands for one token, and the target {word!r} makes "
                    f"{self.tokenizer.convert_ids_to_tokens(ids)}."
                )
            found += ids
        return np.unique(found)

    def _masks(self, index: int, text: str, ids: list[int]) -> list[int]:
        """The positions of a text's masks. It raises if there is none, or one was truncated."""
        mask, mask_id = self.tokenizer.mask_token, self.tokenizer.mask_token_id
        positions = [position for position, token in enumerate(ids) if token == mask_id]
        if mask is not None and len(positions) < text.count(mask):
            raise BadValueError(
                f"Text {index} has a {mask} past the context of {self._context} tokens. Shorten it."
            )
        if not positions:
            raise BadValueError(
                f"Text {index} has no mask to fill: {shown(text)}. This model's is {mask!r}."
            )
        return positions

    def _answer(self, ids: list[int], mask: int, token: int, score: float) -> Answer:
        tokenizer, padding = self.tokenizer, self.tokenizer.pad_token_id
        filled = [kept for kept in (*ids[:mask], token, *ids[mask + 1 :]) if kept != padding]
        is_only_mask = ids.count(ids[mask]) == 1  # other masks stay visible, as in transformers
        return {
            "score": score,
            "token": token,
            "token_str": tokenizer.decode([token]),
            "sequence": tokenizer.decode(filled, skip_special_tokens=is_only_mask),
        }

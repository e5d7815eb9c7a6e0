"""From texts to rows of tokens within a context, and from those to a model's inputs."""

import threading
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from nnkit import checks
from nnkit.errors import BadValueError, listing
from nnkit.pipelines.items import Text, shown
from nnkit.pipelines.runner import Inputs

Row = dict[str, list[Any]]  # what a tokenizer gives for one text, such as "input_ids"

# A tokenizer keeps its limit as a setting, which each call changes.
TOKENIZING = threading.Lock()


def _rows(tokenizer: Any, texts: Sequence[Text], **options: object) -> list[Row]:
    rows: dict[int, Row] = {}
    for form in (str, tuple):
        places = [place for place, text in enumerate(texts) if isinstance(text, form)]
        if not places:
            continue
        with TOKENIZING:
            table = tokenizer(
                [texts[place] for place in places],
                return_attention_mask=False,
                verbose=False,
                **options,
            )
        for index, place in enumerate(places):
            rows[place] = {key: column[index] for key, column in table.items()}
    return [rows[place] for place in range(len(texts))]


def too_long(rows: Sequence[Sequence[int]], most: int, truncation: bool, part: str) -> list[int]:
    """The places of the rows with more than `most` tokens. Only `truncation` allows any."""
    checks.flags(truncation=truncation)
    places = [place for place, ids in enumerate(rows) if len(ids) > most]
    if places and not truncation:
        raise BadValueError(
            f"Text past the context of {most} tokens would go unread, at these places in the list: "
            f"{listing(places)}. The longest has {max(map(len, rows))} tokens. Split or shorten "
            f"each, or give truncation=True to read only its {part}."
        )
    return places


def tokenized(
    tokenizer: Any,
    texts: Sequence[Text],
    context: int | None,
    truncation: bool = False,
    **options: object,
) -> list[Row]:
    """A row for each text. One that is longer than the context raises, or `truncation` cuts it."""
    rows = _rows(tokenizer, texts, **options)
    ids = [row["input_ids"] for row in rows]
    if [] in ids:
        place = ids.index([])
        raise BadValueError(
            f"Text {place} is {shown(texts[place])}, of which this model's tokenizer makes no "
            "token, so the model has nothing to read. Fill it in or drop it."
        )
    if context is None:
        return rows
    part = "end" if tokenizer.truncation_side == "left" else "start"
    places = too_long(ids, context, truncation, part)
    long_texts = [texts[place] for place in places]
    cut = _rows(tokenizer, long_texts, truncation="longest_first", max_length=context, **options)
    for place, row in zip(places, cut, strict=True):
        rows[place] = row
    return rows


def padded(
    rows: Sequence[Row], length: int | None, padding: int | None, names: Collection[str]
) -> Inputs:
    """The inputs "ids", "mask" and, if it is among `names`, "types". Padding comes at the end."""
    lengths = np.array([len(row["input_ids"]) for row in rows], int)
    mask = np.arange(length or lengths.max(initial=0)) < lengths[:, None]

    def table(key: str, filler: int) -> np.ndarray:
        values = np.full(mask.shape, filler, np.int32)
        values[mask] = [value for row in rows for value in row[key]]
        return values

    inputs = {"ids": table("input_ids", padding or 0), "mask": mask}
    if "types" in names and all("token_type_ids" in row for row in rows):
        inputs["types"] = table("token_type_ids", 0)
    return inputs

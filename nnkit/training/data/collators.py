"""A batch that is one dict, as transformers' collators make, or a `datasets.Dataset` of such rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from nnkit.compiler.inputs import Inputs
from nnkit.errors import BadValueError, listing
from nnkit.training.data.padding import Padder
from nnkit.training.data.ragged import Ragged, as_rows

IGNORED = -100
_LABELS = ("labels", "label")
_NAMES = {"input_ids": "ids", "attention_mask": "mask", "token_type_ids": "types"}
_SEQ2SEQ = {"input_ids": "source", "attention_mask": "source_mask", "decoder_input_ids": "ids"}
_FEWEST_COPIES = 16  # labels that equal their inputs, of which a masked language model has a tenth


def is_dataset(data: object) -> bool:
    return type(data).__module__.startswith("datasets.") and hasattr(data, "num_rows")


def _values(rows: Any) -> Any:
    return rows.values if isinstance(rows, Ragged) else rows


def _with_values(rows: Any, values: Any) -> Any:
    return replace(rows, values=values) if isinstance(rows, Ragged) else values


def _shifted(labels: Any) -> Any:
    """At each position, the label of the next."""
    if isinstance(labels, Ragged):
        values = np.roll(labels.values, -1).astype(np.int64)
        values[labels.starts + labels.lengths - 1] = IGNORED
        return replace(labels, values=values)
    numpy = jax.numpy if isinstance(labels, jax.Array) else np
    return numpy.pad(labels[:, 1:].astype(int), [(0, 0), (0, 1)], constant_values=IGNORED)


class Collated:
    """Turns such dicts into `(x, y, weights)` for one model."""

    def __init__(self, inputs: Inputs, padder: Padder) -> None:
        self._specs = inputs.specs
        self._padder = padder
        names = _SEQ2SEQ if "source" in self._specs else dict(_NAMES)
        if len(required := [name for name in inputs.required if name != "mask"]) == 1:
            names = names | {"input_ids": required[0]}
        self._names = names | {name: name for name in self._specs}
        self._shifts: bool | None = None

    def columns(self, dataset: Any) -> dict[str, object]:
        """Those that bear on the model. The rest, such as the text, are left out, as `Trainer` does."""
        if not isinstance(dataset.num_rows, int):
            raise BadValueError(f"The data has the splits {listing(dataset)}. Pick one.")
        known = {*self._names, *_LABELS, "position_ids"}
        return {name: dataset[name] for name in dataset.column_names if name in known}

    def __call__(self, item: Mapping[str, object]) -> tuple[object, object, object]:
        label = next((name for name in _LABELS if name in item), None)
        if label is None:
            raise BadValueError(
                f'A batch that is one dict needs the targets as "labels", and has {listing(item)}. '
                'For a language model they are a copy of "input_ids". Or pass (x, y).'
            )
        rows = {name: as_rows(repr(name), a) for name, a in item.items() if a is not None}
        labels = rows.pop(label)
        x = {self._names[n]: a for n, a in rows.items() if self._names.get(n) in self._specs}
        for name in rows.keys() - {n for n in rows if self._names.get(n) in self._specs}:
            if not self._is_idle(name, rows[name], x):
                raise BadValueError(
                    f"The batch has {name!r}, for which the model has no input. It takes "
                    f"{listing(self._specs)}. Remove that key, if it is not needed."
                )
        if "source" in x and "ids" in self._specs.keys() - x.keys():
            raise BadValueError(
                'An encoder-decoder needs "decoder_input_ids": the labels, moved one to the right '
                "behind the start token."
            )
        ids = x.get(self._names["input_ids"]) if "source" not in x else x.get("ids")
        is_per_token = ids is not None and labels.shape == ids.shape[:2]
        if labels.dtype.kind not in "iu" or not (is_per_token or labels.ndim == 1):
            return x, labels, None
        if is_per_token and "source" not in x and self._is_causal_lm(x, ids, labels):
            labels = _shifted(labels)
        counts = _values(labels) != IGNORED
        kept = _values(labels) * counts.astype(labels.dtype)
        return x, _with_values(labels, kept), _with_values(labels, counts.astype(np.float32))

    def _is_idle(self, name: str, rows: Any, x: Mapping[str, object]) -> bool:
        """Whether the model gives the same without this entry."""
        values = _values(rows)
        if isinstance(values, jax.core.Tracer):
            return False
        if name == "attention_mask":
            is_at_end = values.ndim == 2 and (np.diff(np.asarray(values, int)) <= 0).all()
            return bool(values.all() or (is_at_end and not self._padder.why_not_causal(x)))
        return name == "token_type_ids" and not values.any()

    def _is_causal_lm(self, x: Mapping[str, Any], ids: Any, labels: Any) -> bool:
        """Whether the model is causal, and its classes are the rows of its table."""
        if self._shifts is None:
            tables = self._specs[self._names["input_ids"]].uses.tables
            widths = {a.shape[-1] for a in jax.tree.leaves(self._padder.outputs(x)) if a.ndim == 3}
            is_lm = any(width >= (table.traits.ids or 0) for table in tables for width in widths)
            cause = (
                self._padder.why_not_causal(x) if is_lm or not tables else "it has other classes."
            )
            self._shifts = is_lm and not cause
            if not self._shifts and (is_lm or not tables):
                _refuse_copies(_values(ids), _values(labels), cause)
        return self._shifts


def _refuse_copies(ids: Any, labels: Any, cause: str) -> None:
    """Labels that equal the inputs are meant to be shifted."""
    if isinstance(ids, jax.core.Tracer) or ids.shape != labels.shape:
        return
    counts = np.asarray(labels) != IGNORED
    if counts.sum() >= _FEWEST_COPIES and (np.asarray(ids) == np.asarray(labels))[counts].all():
        raise BadValueError(
            "The labels equal the inputs, as for a causal language model, but nnkit cannot tell "
            f"that this is one: {cause or 'no embedding reads its input.'} Shift them yourself, "
            "and pass (x, y, weights)."
        )

"""Texts as users hold them: alone, or in a list, an array, a column or an iterator."""

from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import numpy as np

from nnkit.errors import BadTypeError, BadValueError, listing

Text = str | tuple[str, str]
_PAIR_KEYS = ("text", "text_pair")


def shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def listed(value: Any, noun: str, is_one: Callable[[Any], bool]) -> tuple[list[Any], bool]:
    """The items, and whether `value` was a single one."""
    if is_one(value):
        return [value], True
    if hasattr(value, "to_pylist"):  # Arrow
        return value.to_pylist(), False
    if hasattr(value, "columns") and hasattr(value, "to_numpy"):
        return _rows(value), False
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return listed(value.item(), noun, is_one)
    if isinstance(value, Set):
        raise BadTypeError("A set has no order that the results could follow. Pass a list.")
    if isinstance(value, Mapping | bytes | str) or not isinstance(value, Iterable):
        raise BadTypeError(f"Expected {noun} or a list of them, got {shown(value)}.")
    return list(value), False


def _rows(frame: Any) -> list[Any]:
    names = list(frame.columns)
    if len(names) not in (1, 2):
        raise BadValueError(f"The table has the columns {listing(names)}. Pass those that apply.")
    rows = frame[list(_PAIR_KEYS) if set(names) == set(_PAIR_KEYS) else names].to_numpy().tolist()
    return rows if len(names) == 2 else [row[0] for row in rows]


def as_string(value: object, label: str) -> str:
    if not isinstance(value, str):
        advice = "Decode it." if isinstance(value, bytes) else "Convert, fill in or drop it."
        raise BadTypeError(f"{label} must be a string, got {shown(value)}. {advice}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadValueError(
            f"{label} is not valid Unicode, as when a file is read in the wrong encoding: {error}."
        ) from None
    return str(value)


def _as_text(item: object, label: str, pairs: bool) -> Text:
    if isinstance(item, Mapping) and set(item) in ({"text"}, set(_PAIR_KEYS)):
        item = item["text"] if item.get("text_pair") is None else [item[key] for key in _PAIR_KEYS]
    if isinstance(item, np.ndarray):
        item = item.tolist()
    if not isinstance(item, tuple | list):
        return as_string(item, label)
    if len(item) == 1:
        return as_string(item[0], label)
    if not pairs or len(item) != 2:
        wanted = "a string or a pair of them" if pairs else "one string"
        raise BadTypeError(f"{label} must be {wanted}, got {shown(item)}.")
    return as_string(item[0], label), as_string(item[1], f"The second part of {label.lower()}")


def as_texts(value: object, *, pairs: bool) -> tuple[list[Text], bool]:
    """The texts, of which some may be `pairs`, and whether there was a single one."""

    def is_one(value: object) -> bool:
        return isinstance(value, str) or (
            isinstance(value, Mapping) and isinstance(value.get("text"), str)
        )

    items, single = listed(value, "a text", is_one)
    return [_as_text(item, f"Text {place}", pairs) for place, item in enumerate(items)], single

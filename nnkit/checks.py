"""Checks of options and of host data. Each raises, or returns the value as a plain Python type."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import TypeGuard, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike

from nnkit.errors import BadIndexError, BadTypeError, BadValueError, suggestion

T = TypeVar("T")
Ints = int | Sequence[int]
Axis = int | Sequence[int] | None
MAX_LAYERS = 100_000


def is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_real(value: object) -> TypeGuard[float]:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return value.ndim == 0 and jax.numpy.isdtype(value.dtype, ("integral", "real floating"))
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def integer(name: str, value: object, minimum: int | None = 1) -> int:
    wanted = "an integer" if minimum is None else f"an integer of at least {minimum}"
    if not is_integer(value):
        raise BadTypeError(f"{name} must be {wanted}, got {value!r}.")
    if minimum is not None and value < minimum:
        raise BadValueError(f"{name} must be {wanted}, got {value!r}.")
    return int(value)


def layer_count(name: str, value: object, minimum: int = 1) -> int:
    """Check a number of layers to make. It has a limit, since a huge one would hang the caller."""
    if (count := integer(name, value, minimum)) > MAX_LAYERS:
        raise BadValueError(f"{name} makes {count} layers; the limit is {MAX_LAYERS}.")
    return count


def integers(name: str, value: object, minimum: int | None = 1) -> tuple[int, ...]:
    """Check one integer or a sequence of them."""
    items = value if isinstance(value, tuple | list) else [value]
    return tuple(integer(name, item, minimum) for item in items)


def number(
    name: str, value: object, low: float = -math.inf, high: float = math.inf, ends: str = "()"
) -> float:
    """Check a real number in an interval, whose `ends` are written as in mathematics."""
    if _is_real(value):
        above = value >= low if ends[0] == "[" else value > low
        below = value <= high if ends[1] == "]" else value < high
        if above and below:
            return float(value)
    interval = f"{ends[0]}{low:g}, {high:g}{ends[1]}"
    raise BadValueError(f"{name} must be a number in {interval}, got {value!r}.")


def positive(name: str, value: object) -> float:
    return number(name, value, 0)


def rate(value: object, name: str = "rate") -> float:
    return number(name, value, 0, 1, "[)")


def norm_order(p: object) -> float:
    return number("p", p, 1, ends="[)")


def flags(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, bool | np.bool_):
            raise BadTypeError(f"{name} must be True or False, got {value!r}.")


def choice(name: str, value: T, choices: Collection[object]) -> T:
    if not any(isinstance(value, type(known)) and value == known for known in choices):
        raise BadValueError(f"Unknown {name} {value!r}. {suggestion(value, choices)}")
    return value


def divides(part_name: str, part: int, whole_name: str, whole: int) -> None:
    if whole % part:
        raise BadValueError(f"{part_name} ({part}) must divide {whole_name} ({whole}).")


def axis_option(axis: Axis) -> None:
    if axis is not None:
        integers("axis", axis, minimum=None)


def axes(axis: Axis, ndim: int) -> tuple[int, ...]:
    """Resolve an axis option to sorted non-negative axes; None stands for all of them."""
    if axis is None:
        return tuple(range(ndim))
    given = integers("axis", axis, minimum=None)
    resolved = {item % ndim for item in given if -ndim <= item < ndim}
    if len(resolved) != len(given):
        raise BadValueError(f"axis {axis!r} does not name distinct axes of a rank-{ndim} array.")
    return tuple(sorted(resolved))


def on_host(value: object) -> bool:
    """Whether a tree holds no JAX array, so that it can be read without waiting for a device."""
    return not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))


def ids_in_range(noun: str, ids: ArrayLike, count: int, keep: ArrayLike = True) -> None:
    """Raise on the first host value outside `[0, count)`, among those that `keep` marks."""
    ids = np.asarray(ids)
    if ids.size == 0 or (ids.min() >= 0 and ids.max() < count):
        return
    bad = ~((ids >= 0) & (ids < count)) & np.asarray(keep)
    if bad.any():
        where = tuple(int(i) for i in np.unravel_index(bad.argmax(), bad.shape))
        raise BadIndexError(
            f"{noun} {ids[where]} at index {where} is out of range: "
            f"it must lie in [0, {count}), that is from 0 to {count - 1}."
        )

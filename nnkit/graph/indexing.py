"""The layer behind `node[key]`."""

import bisect
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from nnkit import checks
from nnkit.errors import BadIndexError, BadTypeError, BadValueError, suggestion
from nnkit.graph.context import Context, Forward
from nnkit.graph.kinds import BUILT_IN, Definition
from nnkit.graph.naming import NodeLike
from nnkit.graph.traits import Declared, Traits, Values

_LARGE = 1 << 20  # stands for a free size, as an export has them


def _fault(key: tuple[Any, ...], shape: list[int]) -> Exception | None:
    """Let NumPy judge the index, since JAX would clamp it."""
    try:
        np.broadcast_to(np.empty((), "V0"), shape)[key]
    except (IndexError, TypeError, ValueError) as error:
        return error
    return None


def _least_size(key: tuple[Any, ...], shape: list[int], axis: int) -> int:
    def suffices(size: int) -> bool:
        return _fault(key, [*shape[:axis], size, *shape[axis + 1 :]]) is None

    return 1 if suffices(1) else bisect.bisect_left(range(_LARGE), True, key=suffices)


def _check_bounds(key: tuple[Any, ...], x: jax.Array) -> None:
    shape = [size if isinstance(size, int) else _LARGE for size in x.shape]
    if error := _fault(key, shape):
        raise BadIndexError(f"Cannot index shape {x.shape} with {key!r}: {error}.")
    for axis, size in enumerate(x.shape):
        # An export makes a bound of this comparison.
        if not isinstance(size, int) and size < _least_size(key, shape, axis):
            raise BadIndexError(f"Cannot index shape {x.shape} with {key!r}: axis {axis} is short.")


def _narrowed(part: Any) -> Any:
    """Along a free size, JAX warns of an index of int64."""
    return (
        part.astype(np.int32) if isinstance(part, np.ndarray) and part.dtype == np.int64 else part
    )


def index(key: Any, *, name: str | None = None) -> Forward:
    """`x[key]`: part of a tuple or dict, or of an array with its batch axis. Also `node[key]`."""
    parts = key if isinstance(key, tuple) else (key,)
    if any(isinstance(part, NodeLike) for part in parts):
        raise BadTypeError(
            "An index is fixed. To index by a node, use nk.fn(lambda x, i: x[i])(x, i)."
        )

    def forward(ctx: Context, x: jax.Array | Mapping[object, object] | tuple[object]) -> object:
        if isinstance(x, Mapping):
            if not isinstance(key, str | int) or key not in x:
                raise BadValueError(f"There is no entry {key!r}. {suggestion(key, x)}")
            return x[key]
        if isinstance(x, tuple | list):
            in_range = checks.is_integer(key) and -len(x) <= key < len(x)
            if not (in_range or isinstance(key, slice)):
                raise BadIndexError(f"Cannot pick {key!r} from a tuple of {len(x)}.")
            return x[key]
        # New arrays each time: JAX remembers a NumPy array's dtype across `enable_x64`.
        arrays = tuple(
            np.array(p) if isinstance(p, list | np.ndarray | jax.Array) else p for p in parts
        )
        _check_bounds(arrays, x)
        return x[tuple(map(_narrowed, arrays))]

    return Declared(forward, Traits(values=Values.PICKED))


INDEX = Definition(f"{BUILT_IN}index", index)

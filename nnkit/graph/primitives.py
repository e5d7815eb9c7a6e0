"""The layers that the graph itself is made of: inputs, constants and picking."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from nnkit import checks
from nnkit.errors import BadIndexError, BadTypeError, BadValueError, suggestion
from nnkit.graph.context import Context, Forward
from nnkit.graph.definitions import layer
from nnkit.graph.nodes import Node
from nnkit.graph.scopes import only_within

INPUT = "nnkit.input"
# The compiler gives these their meaning, together with the scope around them.
SCAN, SCAN_ITEM, SCAN_CARRY, COND = (
    "nnkit.scan",
    "nnkit.scan_item",
    "nnkit.scan_carry",
    "nnkit.cond",
)
CONTROL_KINDS = (SCAN, SCAN_ITEM, SCAN_CARRY, COND)


def _numeric_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        if jnp.isdtype(np.dtype(dtype), ("bool", "integral", "real floating")):
            return np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        pass
    raise BadTypeError(f"Expected a bool, integer or floating dtype, got {dtype!r}.")


@layer(rowwise=True)
def _input(shape: Any, dtype: str | None, optional: bool, *, name: str) -> Forward:
    if not isinstance(name, str):
        raise BadTypeError(f"An input's first argument is its name, got {name!r}.")
    if shape is not None and not isinstance(shape, tuple):
        raise BadTypeError(f"shape must be a tuple such as (None, 64), got {shape!r}.")
    for size in shape or ():
        if size is not None:
            checks.integer("A size that is not None", size, minimum=0)
    if dtype is not None:
        _numeric_dtype(dtype)
    checks.flags(optional=optional)
    return lambda ctx: None


def input(
    name: str,
    shape: Sequence[int | None] | None = None,
    dtype: DTypeLike | None = None,
    *,
    optional: bool = False,
) -> Node:
    """A model's input. `shape` includes the batch axis, and None in it is a free size.

    Without a `dtype` it is float32, or int32 where it feeds an embedding, or bool where it is a
    `mask=`. An `optional` input that is left out is None: as a named argument, such as `mask=`, a
    layer does without it, and a layer that has it as a positional one gives None in turn.
    """
    sizes = tuple(shape) if isinstance(shape, list) else shape
    with only_within(None):
        return _input(
            sizes, None if dtype is None else _numeric_dtype(dtype).name, optional, name=name
        )()


@layer(rowwise=True)
def _constant(value: np.ndarray, *, name: str | None = None) -> Forward:
    if not isinstance(value, np.ndarray):
        raise BadTypeError(f"Expected an array, got {type(value).__name__}.")
    _numeric_dtype(value.dtype)
    return lambda ctx: jnp.asarray(value)


def constant(value: ArrayLike | Sequence[Any], *, name: str | None = None) -> Node:
    """A node with a fixed value, which is part of the model and not of its state."""
    return _constant(np.asarray(value), name=name)()


def _check_bounds(key: Any, x: jax.Array) -> None:
    """Let NumPy judge the index, since JAX would clamp it."""
    try:
        # A free batch size, as in an export, counts as large.
        shape = [size if isinstance(size, int) else 1 << 20 for size in x.shape]
        np.broadcast_to(np.empty((), "V0"), shape)[key]
    except (IndexError, TypeError, ValueError) as error:
        raise BadIndexError(f"Cannot index shape {x.shape} with {key!r}: {error}.") from None


@layer(rowwise=True)
def index(key: Any, *, name: str | None = None) -> Forward:
    """`x[key]`: part of a tuple or dict, or of an array with its batch axis. Also `node[key]`."""
    parts = key if isinstance(key, tuple) else (key,)
    if any(isinstance(part, Node) for part in parts):
        raise BadTypeError(
            "An index is fixed. To index by a node, use nk.fn(lambda x, i: x[i])(x, i)."
        )
    arrays = tuple(
        np.asarray(part) if isinstance(part, list | jax.Array) else part for part in parts
    )

    def forward(ctx: Context, x: Any) -> Any:
        if isinstance(x, Mapping):
            if not isinstance(key, str | int) or key not in x:
                raise BadValueError(f"There is no entry {key!r}. {suggestion(key, x)}")
            return x[key]
        if isinstance(x, tuple | list):
            if not isinstance(key, slice) and not (
                checks.is_integer(key) and -len(x) <= key < len(x)
            ):
                raise BadIndexError(f"Cannot pick {key!r} from a tuple of {len(x)}.")
            return x[key]
        _check_bounds(arrays, x)
        return x[arrays]

    return forward

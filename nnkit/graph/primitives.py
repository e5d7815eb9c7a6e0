"""The layers that the graph itself is made of: inputs, constants and picking."""

from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from nnkit import checks
from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import is_floating
from nnkit.graph.context import Forward
from nnkit.graph.definitions import layer, register
from nnkit.graph.indexing import INDEX
from nnkit.graph.nodes import Node
from nnkit.graph.scopes import in_scope
from nnkit.graph.traits import Declared, Role, Traits


def _numeric_dtype(dtype: DTypeLike) -> np.dtype[np.generic]:
    try:
        if jnp.isdtype(np.dtype(dtype), ("bool", "integral", "real floating")):
            return np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        pass
    raise BadTypeError(f"Expected a bool, integer or floating dtype, got {dtype!r}.")


def _check_columns(columns: object, shape: tuple[int | None, ...] | None) -> None:
    if not isinstance(columns, tuple) or not all(isinstance(name, str | int) for name in columns):
        raise BadTypeError(f"columns must be a list of names, got {columns!r}.")
    if not columns or len(set(columns)) < len(columns):
        raise BadValueError(f"columns must name one or more columns, each once; got {columns}.")
    if shape is not None and shape[1:] not in [(None,), (len(columns),)]:
        raise BadValueError(
            f"{len(columns)} columns need the shape (None, {len(columns)}), got {shape}."
        )


@layer(rowwise=True, positionwise=True)
def _input(
    shape: object, dtype: str | None, optional: bool, columns: object = None, *, name: str
) -> Forward:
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
    if columns is not None:
        _check_columns(columns, shape)
    return Declared(lambda ctx: None, Traits(role=Role.INPUT))


def input(
    name: str,
    shape: Sequence[int | None] | None = None,
    dtype: DTypeLike | None = None,
    columns: Iterable[str | int] | None = None,
    *,
    optional: bool = False,
) -> Node:
    """A model's input. `shape` includes the batch axis, and None in it is a free size.

    Without a `dtype` it is float32, or int32 where it feeds an embedding, or bool where it is a
    `mask=`. An `optional` input that is left out is None: as a named argument, such as `mask=`, a
    layer does without it, and a layer that has it as a positional one gives None in turn.

    With `columns`, a data frame gives those columns in that order, whatever else it holds.
    """
    sizes = tuple(shape) if isinstance(shape, list) else shape
    dtype_name = None if dtype is None else _numeric_dtype(dtype).name
    names: object = columns
    if isinstance(columns, Iterable) and not isinstance(columns, str | set | frozenset):
        names = tuple(name.item() if isinstance(name, np.generic) else name for name in columns)
        sizes = (None, len(names)) if sizes is None else sizes
    with in_scope(None):
        return _input(sizes, dtype_name, optional, names, name=name)()


@layer(rowwise=True)
def _constant(value: np.ndarray, *, name: str | None = None) -> Forward:
    if not isinstance(value, np.ndarray):
        raise BadTypeError(f"Expected an array, got {type(value).__name__}.")
    _numeric_dtype(value.dtype)
    floating = is_floating(value.dtype)
    return lambda ctx: jnp.asarray(value).astype(ctx.dtype) if floating else jnp.asarray(value)


def constant(value: ArrayLike | Sequence[object], *, name: str | None = None) -> Node:
    """A node with a fixed value, which is part of the model and not of its state."""
    return _constant(np.asarray(value), name=name)()


index = register(INDEX)

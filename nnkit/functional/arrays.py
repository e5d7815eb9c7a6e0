"""The dtype, shape and mask conventions that every pure function follows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from nnkit import checks
from nnkit.errors import BadTypeError, BadValueError

Axes = tuple[int, ...]
Arrays = tuple[Array, ...]


@contextmanager
def lenient() -> Iterator[None]:
    """Allow implicit dtype and rank promotion, on which other libraries' code may rely."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def is_static(*sizes: int) -> bool:
    """Whether none of these sizes is symbolic, as the free sizes of an export are."""
    return not any(map(jax.export.is_symbolic_dim, sizes))


def is_floating(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_half(dtype: DTypeLike) -> bool:
    return is_floating(dtype) and np.dtype(dtype).itemsize < 4


def floating(x: ArrayLike) -> Array:
    """`x` as a floating array: integers and bools become float32."""
    if isinstance(x, np.ndarray) and x.dtype.kind in "iu":
        x = x.astype(np.float32)  # JAX would first wrap int64 around to int32.
    x = jnp.asarray(x)
    if jnp.iscomplexobj(x):
        raise BadTypeError(f"Expected real numbers, got {x.dtype}.")
    return x.astype(x.dtype if is_floating(x.dtype) else jnp.float32)


def wide_dtype(dtype: DTypeLike) -> np.dtype[np.generic]:
    """The dtype that `wide` gives: float64 for float64, and else float32."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def wide(x: ArrayLike) -> Array:
    """`x` in at least float32, the precision of reductions and statistics."""
    x = floating(x)
    return x.astype(wide_dtype(x.dtype))


def common_dtype(dtypes: Sequence[DTypeLike]) -> np.dtype[np.generic]:
    """The narrowest floating dtype that holds all the floating ones given."""
    floats = {np.dtype(dtype) for dtype in dtypes if is_floating(dtype)}
    if len(floats) == 1:
        return floats.pop()
    return np.dtype(np.float64 if np.dtype(np.float64) in floats else np.float32)


def with_min_rank(x: Array, ndim: int, layout: str) -> Array:
    """`x`, which must have at least `ndim` axes. `layout` names them in the error."""
    if x.ndim < ndim:
        raise BadValueError(f"Expected an input of shape {layout}, got shape {x.shape}.")
    return x


def checked_weight(name: str, value: ArrayLike, shape: Sequence[int], x: Array) -> Array:
    """A weight that must have exactly this shape, cast to the dtype of the input `x`."""
    value = jnp.asarray(value)
    if value.shape != tuple(shape):
        raise BadValueError(
            f"Expected {name} of shape {tuple(shape)} for an input of shape {x.shape}, "
            f"got shape {value.shape}."
        )
    return value.astype(x.dtype)


def broadcast_weight(name: str, value: ArrayLike, x: Array, axes: Sequence[int] = (-1,)) -> Array:
    """A weight with one value for each position on `axes` of `x`, raised to the rank of `x`."""
    resolved = checks.axes(tuple(axes), x.ndim)
    value = checked_weight(name, value, [x.shape[axis] for axis in resolved], x)
    return jnp.expand_dims(value, [axis for axis in range(x.ndim) if axis not in resolved])


def append_axes(x: Array, ndim: int) -> Array:
    """Append axes of size one, so that `x` lines up with the leading axes of another array."""
    return x.reshape(x.shape + (1,) * (ndim - x.ndim))


def boolean(mask: ArrayLike, name: str = "mask") -> Array:
    """A mask as bools. Floats are refused: an additive mask would be read upside down."""
    mask = jnp.asarray(mask)
    if is_floating(mask.dtype):
        raise BadTypeError(
            f"{name} must hold bools or integers (True means keep), got {mask.dtype}. "
            "Compare it with something, or declare its input with dtype=bool."
        )
    return mask.astype(bool)


def leading_mask(mask: ArrayLike, x: Array, ndim: int) -> Array:
    """A mask over the first `ndim` axes of `x`, raised to the rank of `x`."""
    mask = boolean(mask)
    if mask.shape != x.shape[:ndim]:
        raise BadValueError(
            f"Expected a mask of shape {x.shape[:ndim]} for an input of shape {x.shape}, "
            f"got shape {mask.shape}."
        )
    return append_axes(mask, x.ndim)


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether NumPy would broadcast an array of `shape` to `target`."""
    sizes = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in sizes)


def as_sequence(x: ArrayLike) -> Array:
    """`x` as a floating array, which must have the shape `(batch, time, features)`."""
    x = floating(x)
    if x.ndim != 3:
        raise BadValueError(f"Expected an input of shape (batch, time, features), got {x.shape}.")
    return x


def as_ids(ids: ArrayLike, name: str) -> Array:
    """Token ids or positions, which must be integers."""
    ids = jnp.asarray(ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise BadTypeError(
            f"{name} must be integers, got {ids.dtype}. "
            'If they come from a model input, declare it with dtype="int32".'
        )
    return ids


def safe_divide(numerator: Array, denominator: Array) -> Array:
    """A quotient in which 0/0 is 0. The numerator must be zero wherever the denominator is."""
    return numerator / jnp.where(denominator == 0, 1, denominator)


def safe_root(x: Array, degree: float) -> Array:
    """`x ** (1 / degree)` with a gradient of zero, not infinity, at zero."""
    return jnp.where(x == 0, 0, jnp.where(x == 0, 1, x) ** (1 / degree))


def describe(tree: object) -> str:
    """Write the arrays of a tree as `float32[2, 3]`."""

    class Text(str):
        __repr__ = str.__str__

    def text(leaf: object) -> Text:
        if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
            return Text(f"{leaf.dtype}{list(leaf.shape)}")
        return Text(repr(leaf))

    return repr(jax.tree.map(text, tree))

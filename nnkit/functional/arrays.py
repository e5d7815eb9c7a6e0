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


@contextmanager
def lenient() -> Iterator[None]:
    """For calls of foreign code, which need not keep to strict promotion where a user asks for it."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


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


def at_least(x: Array, ndim: int, layout: str) -> Array:
    if x.ndim < ndim:
        raise BadValueError(f"Expected an input of shape {layout}, got shape {x.shape}.")
    return x


def weight(name: str, value: ArrayLike, shape: Sequence[int], like: Array) -> Array:
    """A weight of exactly this shape, in the dtype of the array it acts on."""
    value = jnp.asarray(value)
    if value.shape != tuple(shape):
        raise BadValueError(
            f"Expected {name} of shape {tuple(shape)} for an input of shape {like.shape}, "
            f"got shape {value.shape}."
        )
    return value.astype(like.dtype)


def spread(name: str, value: ArrayLike, x: Array, axes: Sequence[int] = (-1,)) -> Array:
    """A weight with one value for each position on `axes` of `x`, raised to the rank of `x`."""
    resolved = checks.axes(tuple(axes), x.ndim)
    value = weight(name, value, [x.shape[axis] for axis in resolved], x)
    return jnp.expand_dims(value, [axis for axis in range(x.ndim) if axis not in resolved])


def trailing(x: Array, ndim: int) -> Array:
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
    return trailing(mask, x.ndim)


def ratio(numerator: Array, denominator: Array) -> Array:
    """A quotient whose numerator is zero wherever its denominator is: 0/0 counts as 0."""
    return numerator / jnp.where(denominator == 0, 1, denominator)


def root(x: Array, degree: float) -> Array:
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

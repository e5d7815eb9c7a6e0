"""Data as users hold it, turned into arrays without changing a value."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnkit import checks
from nnkit.errors import BadTypeError, BadValueError


def as_array(label: str, value: Any) -> Any:
    """A JAX array as it is; lists, pandas, PyTorch and the like as a NumPy array of numbers."""
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        return value
    if isinstance(value, tuple | list) and not checks.on_host(value):
        return jnp.asarray(value)
    if isinstance(value, Mapping) or value is None:
        raise BadTypeError(f"{label} must be an array, got {type(value).__name__}.")
    if hasattr(value, "detach"):  # PyTorch, whose bfloat16 NumPy cannot read
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    if np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        raise BadValueError(f"{label} has masked values. Fill them in, or drop their rows.")
    try:
        array = np.asarray(value)
        if array.dtype == object:  # such as a table with both bool and float columns
            array = np.asarray(array.tolist())
    except ValueError as error:
        raise BadValueError(f"{label} has rows of different lengths: pad them. ({error})") from None
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        items = np.asarray(value, object).flat
        odd = next(
            (item for item in items if not isinstance(item, int | float | np.number | np.bool_)),
            array.dtype,
        )
        hint = (
            "Encode text as integer ids"
            if isinstance(odd, str | bytes)
            else "Convert, fill in or drop it"
        )
        raise BadTypeError(f"{label} must hold real numbers, but it holds {odd!r}. {hint}.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def narrowed(label: str, array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """`array` in the dtype that JAX has for `dtype` or its own. Integers must come through whole."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype if dtype is None else dtype)
    if array.dtype == dtype:
        return array
    if jnp.issubdtype(dtype, jnp.floating):
        return array.astype(dtype)
    with np.errstate(invalid="ignore"):
        result = array.astype(dtype)
    changed = result != array
    if changed.any():
        raise BadValueError(
            f"{label} must be {dtype}, which cannot hold its value {array[changed][0]}."
        )
    return result


def put(tree: Any, sharding: jax.sharding.Sharding | None) -> Any:
    """Send to the devices host arrays that every process holds whole."""
    if sharding is None or sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)

    def share(leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            return jax.device_put(leaf, sharding)
        return jax.make_array_from_callback(leaf.shape, sharding, np.asarray(leaf).__getitem__)

    return jax.tree.map(share, tree)

"""From a user's data (lists, NumPy, pandas, PyTorch) to arrays on a device, with no value changed."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nnkit import checks
from nnkit.errors import BadTypeError, BadValueError, listing

AnyArray = np.ndarray | jax.Array
T = TypeVar("T")


def is_readable(value: object) -> bool:
    """Whether a value is an array whose values this process can read."""
    if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
        return not value.is_deleted() and value.is_fully_addressable
    return isinstance(value, np.ndarray)


def select_columns(label: str, value: Any, columns: Sequence[str | int] | None) -> object:
    """These columns of a data frame, in this order. Any other data passes unchanged."""
    if columns is None or not hasattr(value, "columns"):
        return value
    held = list(value.columns)
    if missing := [name for name in columns if name not in held]:
        raise BadValueError(f"{label} needs the column {listing(missing)}; got {listing(held)}.")
    if repeated := [name for name in columns if held.count(name) > 1]:
        raise BadValueError(f"{label} got more than one column named {listing(repeated)}.")
    return value[list(columns)]


def check_row_order(*data: object) -> None:
    """pandas pairs rows by index and nnkit by position: raise where the two would disagree."""
    parts = jax.tree.leaves(data, is_leaf=lambda part: isinstance(part, list))
    indexes = [part.index for part in parts if hasattr(part, "iloc")]
    for one, other in itertools.combinations(indexes, 2):
        if len(one) == len(other) and not one.equals(other) and one.isin(other).all():
            raise BadValueError(
                "The pandas objects in the data have the same index in different orders. Align "
                "them, as with b.loc[a.index], or pass b.to_numpy() to pair rows by position."
            )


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
        numbers = int | float | np.number | np.bool_
        odd = next((item for item in items if not isinstance(item, numbers)), array.dtype)
        is_text = isinstance(odd, str | bytes)
        hint = "Encode text as integer ids" if is_text else "Convert, fill in or drop it"
        raise BadTypeError(f"{label} must hold real numbers, but it holds {odd!r}. {hint}.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def cast_exactly(label: str, array: np.ndarray, dtype: DTypeLike | None = None) -> np.ndarray:
    """Cast to JAX's version of `dtype`, or of the array's own. Raise if an integer would change."""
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


def platform_of(*trees: object) -> str:
    """The platform that a call on these arrays runs on, as "cpu" or "gpu".

    Like `jax.jit`, it follows an array that is committed to a device, and else the default device.
    """
    for leaf in jax.tree.leaves(trees):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
            device: Any = next(iter(leaf.sharding.device_set))
            return device.platform
    device = jax.default_device.value or jax.default_backend()
    return getattr(device, "platform", device)


def is_unplaced(value: object) -> bool:
    """Whether a value is an array that nothing ties to a device, a mesh or a trace, on CPU."""
    if not isinstance(value, jax.Array) or not is_readable(value) or value.committed:
        return False
    is_traced = isinstance(jax.device_put(value), jax.core.Tracer)
    return not is_traced and jax.sharding.get_abstract_mesh().empty and platform_of() == "cpu"


def to_devices(tree: T, sharding: jax.sharding.Sharding | None) -> T:
    """`jax.device_put` for host arrays that every process holds whole, also across processes."""
    if sharding is None or sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)

    def share(leaf: AnyArray) -> jax.Array:
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            return jax.device_put(leaf, sharding)
        return jax.make_array_from_callback(leaf.shape, sharding, np.asarray(leaf).__getitem__)

    return jax.tree.map(share, tree)

"""The layer behind `node[key]`."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from nnkit import checks
from nnkit.errors import BadIndexError, BadTypeError, BadValueError, suggestion
from nnkit.graph.context import Context, Forward
from nnkit.graph.kinds import BUILT_IN, Definition
from nnkit.graph.naming import Wired
from nnkit.graph.traits import Declared, Traits, Values


def _check_bounds(key: tuple[Any, ...], x: jax.Array) -> None:
    """Let NumPy judge the index, since JAX would clamp it."""
    try:
        # A free size, as in an export, counts as large.
        shape = [size if isinstance(size, int) else 1 << 20 for size in x.shape]
        np.broadcast_to(np.empty((), "V0"), shape)[key]
    except (IndexError, TypeError, ValueError) as error:
        raise BadIndexError(f"Cannot index shape {x.shape} with {key!r}: {error}.") from None


def index(key: Any, *, name: str | None = None) -> Forward:
    """`x[key]`: part of a tuple or dict, or of an array with its batch axis. Also `node[key]`."""
    parts = key if isinstance(key, tuple) else (key,)
    if any(isinstance(part, Wired) for part in parts):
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
        return x[arrays]

    return Declared(forward, Traits(values=Values.PICKED))


INDEX = Definition(f"{BUILT_IN}index", index)

"""A model's state as a file's tensors, and its entry in the file's description."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from nnkit.compiler.metadata import Metadata
from nnkit.compiler.state import GROUPS, ModelState, all_leaves, check_state, from_leaves
from nnkit.errors import BadValueError
from nnkit.storage.values import EXTRA


def state_parts(state: ModelState) -> tuple[dict[str, Array], dict[str, Any]]:
    """A state's tensors by path, and its entry in a file's description."""
    leaves = all_leaves(check_state(state))
    if reserved := [path for path in leaves if path.startswith(EXTRA)]:
        raise BadValueError(
            f"Cannot save {reserved[0]!r}: names that start with {EXTRA} are reserved."
        )
    tensors = {}
    record: dict[str, Any] = {group: [] for group in GROUPS}
    for path, (group, leaf) in leaves.items():
        tensors[path] = leaf
        record[group].append(path)
    record["frozen_buffers"] = list(state.frozen_buffers)
    record |= {name: values for name, values in state._metadata.dicts().items() if values}
    return tensors, record


def on_device(array: Array | np.ndarray) -> Array | np.ndarray:
    """A 64-bit leaf stays with NumPy where JAX is not set to hold it, so that nothing is lost."""
    if isinstance(array, np.ndarray) and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return jax.device_put(array, may_alias=True)
    return array


def state_from(tensors: Mapping[str, Array | np.ndarray], record: Mapping[str, Any]) -> ModelState:
    """The inverse of `state_parts`."""
    leaves: dict[str, Any] = {}
    for group in GROUPS:
        for path in record[group]:
            leaves[path] = (group, on_device(tensors[path]))
    outputs = {layer: tuple(map(str, names)) for layer, names in record.get("outputs", {}).items()}
    heads = {layer: tuple(map(int, head)) for layer, head in record.get("heads", {}).items()}
    alphas = {path: float(alpha) for path, alpha in record.get("alphas", {}).items()}
    return from_leaves(
        leaves, record["frozen_buffers"], Metadata.of(outputs=outputs, alphas=alphas, heads=heads)
    )

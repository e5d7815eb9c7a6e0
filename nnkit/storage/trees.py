"""A `ModelState`, or any pytree of arrays and keys, as a file's tensors and description.

Each leaf is a tensor, named by its path. The description has a "state" entry with the groups of a
`ModelState`, or a "tree" entry that marks the keys. A tree gets its structure from an example.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.host import AnyArray
from nnkit.compiler.metadata import StateMetadata
from nnkit.compiler.state import GROUPS, ModelState, all_leaves, check_state, from_leaves
from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import is_half
from nnkit.storage.container import EXTRA, check_dtype

Tensors = Mapping[str, AnyArray]
Description = Mapping[str, Any]
_ARRAYS = (Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


def on_device(array: AnyArray) -> AnyArray:
    """A loaded tensor as a JAX array. A 64-bit one stays with NumPy unless JAX is set to hold it."""
    if isinstance(array, np.ndarray) and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return jax.device_put(array, may_alias=True)
    return array


def encode_state(state: ModelState) -> tuple[dict[str, Array], dict[str, Any]]:
    """A state's tensors by path, and its "state" entry."""
    leaves = all_leaves(check_state(state))
    if reserved := [path for path in leaves if path.startswith(EXTRA)]:
        raise BadValueError(
            f"Cannot save {reserved[0]!r}: names that start with {EXTRA} are reserved."
        )
    groups = {group: [path for path in leaves if leaves[path][0] == group] for group in GROUPS}
    metadata = {name: values for name, values in state._metadata.dicts().items() if values}
    record = {**groups, "frozen_buffers": list(state.frozen_buffers), **metadata}
    return {path: leaf for path, (_, leaf) in leaves.items()}, record


def decode_state(tensors: Tensors, record: Description) -> ModelState:
    """The inverse of `encode_state`."""
    leaves: dict[str, Any] = {
        path: (group, on_device(tensors[path])) for group in GROUPS for path in record[group]
    }
    metadata = StateMetadata.of(
        outputs={layer: tuple(map(str, keys)) for layer, keys in record.get("outputs", {}).items()},
        alphas={path: float(alpha) for path, alpha in record.get("alphas", {}).items()},
        heads={layer: tuple(map(int, head)) for layer, head in record.get("heads", {}).items()},
    )
    return from_leaves(leaves, record["frozen_buffers"], metadata)


def _is_key(leaf: object) -> bool:
    return isinstance(leaf, _ARRAYS) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def leaf_name(path: tuple[object, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/") or "state"


def check_leaves(tree: object) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not isinstance(leaf, (*_ARRAYS, bool, int, float)):
            hint = " Pass its .state." if hasattr(leaf, "state") else ""
            raise BadTypeError(
                f"A state must be a pytree of arrays and keys, but {leaf_name(path)!r} is of type "
                f"{type(leaf).__name__}.{hint}"
            )


def named_leaves(tree: object) -> dict[str, Any]:
    """A tree's leaves in their order, by the names that they have in a file."""
    if isinstance(tree, ModelState):
        return {name: leaf for name, (_, leaf) in all_leaves(tree).items()}
    check_leaves(tree)
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = leaf_name(path)
        if name in leaves or name.startswith((EXTRA, "__metadata__")):
            raise BadValueError(f"In a file, the name {name!r} would be taken. Rename that leaf.")
        leaves[name] = leaf
    return leaves


def encode_tree(tree: object) -> tuple[dict[str, Array], dict[str, object]]:
    """The tensors and the description of a `ModelState` or of any other pytree."""
    if isinstance(tree, ModelState):
        leaves, record = encode_state(tree)
        return leaves, {"state": record}
    tensors: dict[str, Any] = {}
    key_impls: dict[str, str | None] = {}
    for name, leaf in named_leaves(tree).items():
        key_impls[name] = str(jax.random.key_impl(leaf)) if _is_key(leaf) else None
        if _is_key(leaf):
            leaf = jax.random.key_data(leaf)
        tensors[name] = leaf if isinstance(leaf, _ARRAYS) else jnp.asarray(leaf)
        check_dtype(name, tensors[name].dtype)
    return tensors, {"tree": key_impls}


def _stored_leaves(tensors: Tensors, description: Description) -> dict[str, Any]:
    """The leaves in a file by name, with keys as keys."""
    if "tree" not in description:
        return named_leaves(decode_state(tensors, description.get("state", {})))
    leaves = {name: tensors[name] for name in description["tree"]}
    for name, impl in description["tree"].items():
        if impl is not None:
            leaves[name] = jax.random.wrap_key_data(jnp.asarray(leaves[name]), impl=impl)
    return leaves


def _widens(stored: Any, example: Any) -> bool:
    """Whether a half-precision leaf is to be read as the example's float32, which loses nothing."""
    is_wide = not _is_key(example) and getattr(example, "dtype", None) == np.float32
    return is_wide and not _is_key(stored) and is_half(stored.dtype)


def _mismatch(stored: Any, example: Any) -> str | None:
    if stored.shape != np.shape(example):
        return f"has shape {stored.shape}, expected {np.shape(example)}"
    dtype = getattr(example, "dtype", stored.dtype)  # a Python number has none
    if _is_key(stored) or _is_key(example):
        agree = _is_key(stored) and _is_key(example) and stored.dtype == dtype
    else:
        same = jax.dtypes.canonicalize_dtype(stored.dtype) == jax.dtypes.canonicalize_dtype(dtype)
        agree = same or _widens(stored, example)
    return None if agree else f"has dtype {stored.dtype}, expected {dtype}"


def mismatches(tensors: Tensors, description: Description, example: object) -> list[str]:
    """All the ways in which a file is not of a tree like `example`."""
    if isinstance(example, ModelState) == ("tree" in description):
        held = "a pytree that is no ModelState" if "tree" in description else "one ModelState"
        return [f"it holds {held}"]
    wanted = named_leaves(example)
    stored = _stored_leaves(tensors, description)
    problems = [f"{name!r} is missing" for name in wanted if name not in stored]
    for name, leaf in stored.items():
        if name not in wanted:
            problems.append(f"{name!r} is not a leaf of this example")
        elif problem := _mismatch(leaf, wanted[name]):
            problems.append(f"{name!r} {problem}")
    return problems


def decode_tree(tensors: Tensors, description: Description, example: object) -> Any:
    """The inverse of `encode_tree`, for a file that has no `mismatches`."""
    stored = _stored_leaves(tensors, description)
    for name, leaf in named_leaves(example).items():
        if _widens(stored[name], leaf):
            stored[name] = stored[name].astype(np.float32)
        if _is_key(leaf) and getattr(leaf, "committed", True) and leaf.sharding is not None:
            stored[name] = jax.device_put(stored[name], leaf.sharding)
    if isinstance(example, ModelState):
        state = decode_state(stored, description["state"])
        return replace(state, _metadata=example._metadata | state._metadata)
    leaves = [on_device(stored[name]) for name in named_leaves(example)]
    return jax.tree.unflatten(jax.tree.structure(example), leaves)

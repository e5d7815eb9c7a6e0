"""Any pytree of arrays and keys as a file's tensors. An example gives its structure back."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.state import ModelState, all_leaves
from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import is_half
from nnkit.storage.states import on_device, state_from, state_parts
from nnkit.storage.tensor_files import DTYPES
from nnkit.storage.values import EXTRA

Tensors = Mapping[str, Array | np.ndarray]
Description = Mapping[str, Any]
_ARRAYS = (Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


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


def _named(tree: object) -> dict[str, Any]:
    """The leaves by their names in a file, in the order of the tree."""
    check_leaves(tree)
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = leaf_name(path)
        if name in leaves or name.startswith((EXTRA, "__metadata__")):
            raise BadValueError(f"In a file, the name {name!r} would be taken. Rename that leaf.")
        leaves[name] = leaf
    return leaves


def parts(tree: object) -> tuple[dict[str, Array], dict[str, object]]:
    """The tensors of a model's state or of any other pytree, and its entry in a description."""
    if isinstance(tree, ModelState):
        leaves, record = state_parts(tree)
        return leaves, {"state": record}
    tensors: dict[str, Any] = {}
    key_kinds: dict[str, str | None] = {}
    for name, leaf in _named(tree).items():
        key_kinds[name] = str(jax.random.key_impl(leaf)) if _is_key(leaf) else None
        if _is_key(leaf):
            leaf = jax.random.key_data(leaf)
        tensors[name] = leaf if isinstance(leaf, _ARRAYS) else jnp.asarray(leaf)
        if tensors[name].dtype not in DTYPES.values():
            raise BadTypeError(f"Cannot save {name!r}: files do not hold the dtype {leaf.dtype}.")
    return tensors, {"tree": key_kinds}


def _leaves(tensors: Tensors, description: Description) -> dict[str, Any]:
    """The leaves of a file by name, wherever they are."""
    if "tree" not in description:
        stored = all_leaves(state_from(tensors, description.get("state", {})))
        return {name: leaf for name, (_, leaf) in stored.items()}
    return {
        name: tensors[name]
        if kind is None
        else jax.random.wrap_key_data(jnp.asarray(tensors[name]), impl=kind)
        for name, kind in description["tree"].items()
    }


def _widens(stored: Any, example: Any) -> bool:
    """Half precision becomes float32 without loss, as trainable weights do."""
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


def _wanted(example: object) -> dict[str, Any]:
    if isinstance(example, ModelState):
        return {name: leaf for name, (_, leaf) in all_leaves(example).items()}
    return _named(example)


def mismatches(tensors: Tensors, description: Description, example: object) -> list[str]:
    """All the ways in which a file is not of a tree like `example`."""
    if isinstance(example, ModelState) == ("tree" in description):
        held = "a pytree that is no ModelState" if "tree" in description else "one ModelState"
        return [f"it holds {held}"]
    wanted = _wanted(example)
    stored = _leaves(tensors, description)
    problems = [f"{name!r} is missing" for name in wanted if name not in stored]
    for name, leaf in stored.items():
        if name not in wanted:
            problems.append(f"{name!r} is not a leaf of this example")
        elif problem := _mismatch(leaf, wanted[name]):
            problems.append(f"{name!r} {problem}")
    return problems


def tree_from(tensors: Tensors, description: Description, example: object) -> Any:
    """The inverse of `parts`, for a file that has no `mismatches`."""
    stored = _leaves(tensors, description)
    for name, leaf in _wanted(example).items():
        if _widens(stored[name], leaf):
            stored[name] = stored[name].astype(np.float32)
    if isinstance(example, ModelState):
        state = state_from(stored, description["state"])
        return replace(state, _metadata=example._metadata | state._metadata)
    leaves = [on_device(stored[name]) for name in _named(example)]
    return jax.tree.unflatten(jax.tree.structure(example), leaves)

"""The weights and statistics of a model."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array

from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import describe
from nnkit.graph.naming import matching

Leaves = dict[str, dict[str, Array]]
GROUPS = ("params", "frozen", "buffers")
STATISTICS = ("mean", "std", "min", "max")


def flat(leaves: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """`{layer: {leaf: value}}` as `{"layer/leaf": value}`."""
    return {
        f"{layer}/{leaf}": value for layer, own in leaves.items() for leaf, value in own.items()
    }


def nested(paths: Iterable[tuple[str, Any]]) -> Leaves:
    """The inverse of `flat`. A leaf's own name holds no slash."""
    leaves: Leaves = {}
    for path, value in paths:
        layer, _, leaf = path.rpartition("/")
        leaves.setdefault(layer, {})[leaf] = value
    return leaves


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class ModelState:
    """An immutable pytree of three dicts, each `{layer name: {leaf name: array}}`.

    `params` are trainable, `frozen` are parameters that no optimizer sees, and `buffers` are
    running statistics and the like. `frozen_buffers` lists the buffers that training keeps fixed.
    """

    params: Leaves = field(default_factory=dict)
    frozen: Leaves = field(default_factory=dict)
    buffers: Leaves = field(default_factory=dict)
    frozen_buffers: tuple[str, ...] = field(default=(), metadata={"static": True})

    def replace(
        self,
        *,
        params: Leaves | None = None,
        frozen: Leaves | None = None,
        buffers: Leaves | None = None,
    ) -> "ModelState":
        """A state with the given dicts in place of this one's."""
        given = zip(GROUPS, (params, frozen, buffers), strict=True)
        changes: dict[str, Any] = {group: leaves for group, leaves in given if leaves is not None}
        return dataclasses.replace(self, **changes)

    def freeze(self, *globs: str, statistics: bool = True) -> "ModelState":
        """Freeze the leaves whose `layer/leaf` path a glob matches. `*` crosses slashes.

        A batch norm whose statistics are matched uses and keeps them, even in training;
        `statistics=False` leaves all buffers as they are.

        >>> init, _ = nk.build(nk.input("x", (None, 4)) >> nk.dense(8) >> nk.dense(2))
        >>> list(init(0).freeze("dense_0/*").params)
        ['dense_1']
        """
        return self._marked(globs, statistics, freeze=True)

    def unfreeze(self, *globs: str, statistics: bool = True) -> "ModelState":
        """Undo `freeze` for the leaves that a glob matches."""
        return self._marked(globs, statistics, freeze=False)

    def _marked(self, globs: tuple[str, ...], statistics: bool, freeze: bool) -> "ModelState":
        if not globs:
            raise BadValueError('Give at least one glob; "*" matches every leaf.')
        weights, buffers = flat(self.params) | flat(self.frozen), flat(self.buffers)
        chosen = matching(globs, [*weights, *(buffers if statistics else ())], "layer/leaf path")
        before = {*flat(self.frozen), *self.frozen_buffers}
        marks = before | chosen if freeze else before - chosen
        return ModelState(
            nested(item for item in weights.items() if item[0] not in marks),
            nested(item for item in weights.items() if item[0] in marks),
            nested(buffers.items()),
            tuple(sorted(marks & buffers.keys())),
        )

    def __repr__(self) -> str:
        rows, more = leaf_rows(self)
        lines = [
            f"  {group} {path}: {shape}"
            + "".join(f"  {name} {value}" for name, value in own.items())
            for path, group, shape, own in rows
        ]
        lines += [f"  ... {more} more"] if more else []
        return "\n".join(["ModelState(", *lines, ")"]) if lines else "ModelState()"


def _statistics(leaf: Any) -> dict[str, str]:
    """Nothing for a leaf whose values are not at hand."""
    on_device = isinstance(leaf, Array) and not isinstance(leaf, jax.core.Tracer)
    if not (
        isinstance(leaf, np.ndarray)
        or (on_device and not leaf.is_deleted() and leaf.is_fully_addressable)
    ):
        return {}
    values = np.asarray(leaf).astype(np.float32, copy=False)
    with np.errstate(all="ignore"):
        return {name: f"{getattr(values, name)():.3g}" for name in STATISTICS if values.size}


def leaf_rows(state: ModelState) -> tuple[list[tuple[str, str, str, dict[str, str]]], int]:
    """The path, group, shape and statistics of the first leaves, and how many more there are."""
    leaves = [
        (path, group, leaf)
        for group in GROUPS
        for path, leaf in flat(getattr(state, group)).items()
    ]
    shown = leaves if len(leaves) <= 40 else leaves[:30]
    rows = [(path, group, describe(leaf), _statistics(leaf)) for path, group, leaf in shown]
    return rows, len(leaves) - len(shown)


def check_state(state: object, name: str = "state") -> ModelState:
    if not isinstance(state, ModelState):
        hint = "Make one with init(key)."
        if isinstance(state, Mapping):
            hint = "To use other parameters, pass state.replace(params=params)."
        elif hasattr(state, "model_state") or hasattr(state, "state"):
            hint = "Pass its .model_state." if hasattr(state, "model_state") else "Pass its .state."
        raise BadTypeError(f"{name} must be a ModelState, got {type(state).__name__}. {hint}")
    return state


def all_leaves(state: ModelState) -> dict[str, tuple[str, Any]]:
    """`{path: (group, value)}` for the whole state."""
    leaves: dict[str, tuple[str, Any]] = {}
    for group in GROUPS:
        for path, value in flat(getattr(state, group)).items():
            if path in leaves:
                raise BadValueError(
                    f"The state holds {path!r} in both {leaves[path][0]} and {group}."
                )
            leaves[path] = group, value
    return leaves


def from_leaves(leaves: Mapping[str, tuple[str, Any]], frozen_buffers: Iterable[str]) -> ModelState:
    """The inverse of `all_leaves`."""
    params, frozen, buffers = (
        nested((path, value) for path, (own, value) in leaves.items() if own == group)
        for group in GROUPS
    )
    return ModelState(params, frozen, buffers, tuple(sorted(leaves.keys() & set(frozen_buffers))))

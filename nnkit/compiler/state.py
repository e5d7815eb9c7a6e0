"""The weights and statistics of a model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array

from nnkit.compiler.host import is_at_hand
from nnkit.compiler.metadata import NO_METADATA, Metadata, check_made_for, graph_metadata
from nnkit.errors import BadTypeError, BadValueError, listing
from nnkit.functional.arrays import common_dtype, describe, is_half
from nnkit.graph.analysis import Graph
from nnkit.graph.naming import matching
from nnkit.graph.scopes import check_name

Leaves = dict[str, dict[str, Array]]
Leaf = tuple[str, Array]  # its group and its value
T = TypeVar("T")
GROUPS = ("params", "frozen", "buffers")
STATISTICS = ("mean", "std", "min", "max")


def flat(leaves: Mapping[str, Mapping[str, T]]) -> dict[str, T]:
    """`{layer: {leaf: value}}` as `{"layer/leaf": value}`."""
    paths = {}
    for layer, values in leaves.items():
        paths.update({f"{layer}/{leaf}": value for leaf, value in values.items()})
    return paths


def nested(paths: Iterable[tuple[str, T]]) -> dict[str, dict[str, T]]:
    """The inverse of `flat`. A leaf's own name holds no slash."""
    leaves: dict[str, dict[str, T]] = {}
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
    _metadata: Metadata = field(default=NO_METADATA, metadata={"static": True}, kw_only=True)

    def replace(
        self,
        *,
        params: Leaves | None = None,
        frozen: Leaves | None = None,
        buffers: Leaves | None = None,
    ) -> "ModelState":
        """A state with the given dicts in place of this one's."""
        return ModelState(
            self.params if params is None else params,
            self.frozen if frozen is None else frozen,
            self.buffers if buffers is None else buffers,
            self.frozen_buffers,
            _metadata=self._metadata,
        )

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
        weights = flat(self.params) | flat(self.frozen)
        buffers = flat(self.buffers)
        chosen = matching(globs, [*weights, *(buffers if statistics else ())], "layer/leaf path")
        before = {*flat(self.frozen), *self.frozen_buffers}
        marks = before | chosen if freeze else before - chosen
        return ModelState(
            nested(item for item in weights.items() if item[0] not in marks),
            nested(item for item in weights.items() if item[0] in marks),
            nested(buffers.items()),
            tuple(sorted(marks & buffers.keys())),
            _metadata=self._metadata,
        )

    def under(self, scope: str) -> "ModelState":
        """This state for its model inside `nk.block(..., name=scope)`. Frozen leaves stay frozen.

        >>> state = nk.build(nk.input("x", (None, 4)) >> nk.dense(2))[0](0)
        >>> list((state.under("teacher") | state.under("student")).params)
        ['teacher/dense_0', 'student/dense_0']
        """
        if scope is None:
            raise BadTypeError("under takes the name of a block, got None.")
        check_name(scope)
        leaves = {f"{scope}/{path}": leaf for path, leaf in all_leaves(self).items()}
        marks = [f"{scope}/{path}" for path in self.frozen_buffers]
        return from_leaves(leaves, marks, self._metadata.under(scope))

    def __or__(self, other: "ModelState") -> "ModelState":
        """The leaves of both states, which may have no path in common."""
        left = all_leaves(self)
        right = all_leaves(check_state(other, "Each side of |"))
        if common := [path for path in left if path in right]:
            raise BadValueError(
                f"Both states hold {listing(common)}. Put each model in an nk.block of its own, "
                'and move its state there with state.under("name").'
            )
        marks = self.frozen_buffers + other.frozen_buffers
        return from_leaves(left | right, marks, self._metadata | other._metadata)

    def __repr__(self) -> str:
        rows, more = leaf_rows(self)
        lines = [
            f"  {group} {path}: {shape}"
            + "".join(f"  {name} {value}" for name, value in figures.items())
            for path, group, shape, figures in rows
        ]
        lines += [f"  ... {more} more"] if more else []
        return "\n".join(["ModelState(", *lines, ")"]) if lines else "ModelState()"


class LeafRow(NamedTuple):
    path: str
    group: str
    shape: str
    statistics: dict[str, str]


def _statistics(leaf: object) -> dict[str, str]:
    if not is_at_hand(leaf):
        return {}
    values = np.asarray(leaf).astype(np.float32, copy=False)
    with np.errstate(all="ignore"):
        return {name: f"{getattr(values, name)():.3g}" for name in STATISTICS if values.size}


def leaf_rows(state: ModelState) -> tuple[list[LeafRow], int]:
    """The path, group, shape and statistics of the first leaves, and how many more there are."""
    leaves = [
        (path, group, leaf)
        for group in GROUPS
        for path, leaf in flat(getattr(state, group)).items()
    ]
    shown = leaves if len(leaves) <= 40 else leaves[:30]
    rows = [LeafRow(path, group, describe(leaf), _statistics(leaf)) for path, group, leaf in shown]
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


def all_leaves(state: ModelState) -> dict[str, Leaf]:
    """`{path: (group, value)}` for the whole state."""
    leaves: dict[str, Leaf] = {}
    for group in GROUPS:
        for path, value in flat(getattr(state, group)).items():
            if path in leaves:
                raise BadValueError(
                    f"The state holds {path!r} in both {leaves[path][0]} and {group}."
                )
            leaves[path] = group, value
    return leaves


def from_leaves(
    leaves: Mapping[str, Leaf], frozen_buffers: Iterable[str], metadata: Metadata = NO_METADATA
) -> ModelState:
    """The inverse of `all_leaves`."""
    params, frozen, buffers = (
        nested((path, value) for path, (home, value) in leaves.items() if home == group)
        for group in GROUPS
    )
    marks = tuple(sorted(leaves.keys() & set(frozen_buffers)))
    kept = metadata.about({*leaves, *params, *frozen, *buffers})
    return ModelState(params, frozen, buffers, marks, _metadata=kept)


def with_metadata(state: ModelState, graph: Graph) -> ModelState:
    """The state as one of this model's."""
    metadata = state._metadata | graph_metadata(graph, layers_of(state))
    return from_leaves(all_leaves(state), state.frozen_buffers, metadata)


def layers_of(state: ModelState) -> set[str]:
    return {*state.params, *state.frozen, *state.buffers}


def check_metadata(state: ModelState, graph: Graph) -> None:
    """Raise if weights would reach other layers, or adapters another alpha, than they were made for."""
    check_made_for(state._metadata, graph, layers_of(state))


def compute_dtype(state: ModelState) -> np.dtype[np.generic] | None:
    """The dtype in which a state computes by default, or None if it has no weights.

    Beside frozen weights in half precision, the trainable ones are float32 only to keep their updates.
    Beside matrices in half precision, vectors such as a norm's scale are so only to keep their digits.
    """
    groups = [flat(state.params).values(), flat(state.frozen).values()]
    arrays = [[leaf for leaf in group if hasattr(leaf, "dtype")] for group in groups]
    if any(leaf.ndim > 1 and is_half(leaf.dtype) for group in arrays for leaf in group):
        arrays = [[a for a in group if a.ndim > 1 or a.dtype != np.float32] for group in arrays]
    params, frozen = ([leaf.dtype for leaf in group] for group in arrays)
    if frozen and is_half(base := common_dtype(frozen)) and common_dtype(params) == np.float32:
        return base
    return common_dtype(params + frozen) if params or frozen else None

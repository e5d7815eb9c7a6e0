"""`ModelState`: a model's weights and statistics, and choosing among them by path."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array
from optax import MaskedNode

from nnkit.compiler.host import is_readable
from nnkit.compiler.metadata import NO_METADATA, StateMetadata, check_weights_match, metadata_for
from nnkit.errors import BadTypeError, BadValueError, listing, suggestion
from nnkit.functional.arrays import common_dtype, describe, is_half
from nnkit.graph.graph import Graph
from nnkit.graph.naming import matches, matching, prefixes
from nnkit.graph.scopes import check_name

Leaves = dict[str, dict[str, Array]]
Leaf = tuple[str, Array]  # its group and its value
T = TypeVar("T")
GROUPS = ("params", "frozen", "buffers")
STATISTICS = ("mean", "std", "min", "max")


def flat(leaves: Mapping[str, Mapping[str, T]]) -> dict[str, T]:
    """`{layer: {leaf: value}}` as `{"layer/leaf": value}`."""
    return {f"{layer}/{leaf}": v for layer, values in leaves.items() for leaf, v in values.items()}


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
    _metadata: StateMetadata = field(default=NO_METADATA, metadata={"static": True}, kw_only=True)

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
        return self._set_frozen(globs, statistics, freeze=True)

    def unfreeze(self, *globs: str, statistics: bool = True) -> "ModelState":
        """Undo `freeze` for the leaves that a glob matches."""
        return self._set_frozen(globs, statistics, freeze=False)

    def _set_frozen(self, globs: tuple[str, ...], statistics: bool, freeze: bool) -> "ModelState":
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

    def within(self, scope: str) -> "ModelState":
        """The part of this state that is inside the block `scope`: the inverse of `under`.

        >>> state = nk.build(nk.input("x", (None, 4)) >> nk.dense(2))[0](0)
        >>> list((state.under("policy") | state.under("reference")).within("policy").params)
        ['dense_0']
        """
        if not isinstance(scope, str):
            raise BadTypeError(f"within takes the name of a block, got {scope!r}.")
        leaves = all_leaves(self)
        blocks = dict.fromkeys(
            name for layer in nested(leaves.items()) for name in prefixes(layer)[:-1]
        )
        if scope not in blocks:
            raise BadValueError(
                f"The state has no layer inside a block {scope!r}. {suggestion(scope, blocks)}"
            )

        def inside(entries: Mapping[str, T]) -> dict[str, T]:
            start = f"{scope}/"
            return {k.removeprefix(start): v for k, v in entries.items() if k.startswith(start)}

        metadata = {name: inside(entries) for name, entries in self._metadata.dicts().items()}
        leaves = {path: leaf for path, leaf in inside(leaves).items() if "/" in path}
        marks = inside(dict.fromkeys(self.frozen_buffers))
        return from_leaves(leaves, marks, StateMetadata.of(**metadata))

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
        lines = []
        for path, group, shape, *figures in rows:
            statistics = [f"  {name} {v}" for name, v in zip(STATISTICS, figures, strict=True) if v]
            lines.append(f"  {group} {path}: {shape}{''.join(statistics)}")
        lines += [f"  ... {more} more"] if more else []
        return "\n".join(["ModelState(", *lines, ")"]) if lines else "ModelState()"


def _statistics(leaf: Array) -> list[str]:
    if not (is_readable(leaf) and leaf.size):
        return [""] * len(STATISTICS)
    values = np.asarray(leaf).astype(np.float32, copy=False)
    with np.errstate(all="ignore"):
        return [f"{getattr(values, name)():.3g}" for name in STATISTICS]


def leaf_rows(state: ModelState) -> tuple[list[list[str]], int]:
    """The path, group, shape and `STATISTICS` of the first leaves, and how many more there are."""
    leaves = [
        (path, group, a) for group in GROUPS for path, a in flat(getattr(state, group)).items()
    ]
    shown = leaves if len(leaves) <= 40 else leaves[:30]
    rows = [[path, group, describe(leaf), *_statistics(leaf)] for path, group, leaf in shown]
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
    leaves: Mapping[str, Leaf], frozen_buffers: Iterable[str], metadata: StateMetadata = NO_METADATA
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
    """The state, with the metadata of this model added to its own."""
    metadata = state._metadata | metadata_for(graph, layers_of(state))
    return from_leaves(all_leaves(state), state.frozen_buffers, metadata)


def layers_of(state: ModelState) -> set[str]:
    return {*state.params, *state.frozen, *state.buffers}


def check_metadata(state: ModelState, graph: Graph) -> None:
    """Raise if weights would reach other layers, or adapters another alpha, than they were made for."""
    check_weights_match(state._metadata, graph, layers_of(state))


def compute_dtype(state: ModelState) -> np.dtype[np.generic] | None:
    """The dtype in which a state computes by default, or None if it has no weights.

    Two kinds of float32 leaf do not make a half-precision model compute in float32: trainable
    weights beside frozen ones in half precision, which are wide so that small updates add up; and
    vectors such as a norm's scale beside half-precision matrices, which are wide to keep their digits.
    """
    groups = [flat(state.params).values(), flat(state.frozen).values()]
    arrays = [[leaf for leaf in group if hasattr(leaf, "dtype")] for group in groups]
    if any(leaf.ndim > 1 and is_half(leaf.dtype) for group in arrays for leaf in group):
        arrays = [[a for a in group if a.ndim > 1 or a.dtype != np.float32] for group in arrays]
    params, frozen = ([leaf.dtype for leaf in group] for group in arrays)
    if frozen and is_half(base := common_dtype(frozen)) and common_dtype(params) == np.float32:
        return base
    return common_dtype(params + frozen) if params or frozen else None


def _values_by_path(rules: tuple[tuple[str, object], ...], params: object) -> Any:
    """What `by_path` returns, once it has its `rules`."""
    name = partial(jax.tree_util.keystr, simple=True, separator="/")
    paths = [name(path) for path, _ in jax.tree.leaves_with_path(params)]
    if paths == [""]:
        raise BadTypeError(
            "by_path's function takes params, and got one array. optax.inject_hyperparams takes "
            'any function for a schedule: give it static_args="mask".'
        )
    values: dict[str | None, object] = dict(rules)
    # Within `optax.partition` or `masked`, a glob may be meant for a parameter that is hidden.
    every = jax.tree.leaves_with_path(params, is_leaf=lambda node: type(node) is MaskedNode)
    first_match = {
        path: next((glob for glob, _ in rules if matches(glob, path)), None)
        for path in (name(keys) for keys, _ in every)
    }
    if unmatched := [path for path in paths if first_match[path] is None]:
        raise BadValueError(
            f'No glob of by_path matches {listing(unmatched)}. End with "*" for all the rest.'
        )
    used = {"*", *first_match.values()}
    if paths and (unused := [glob for glob in values if glob not in used]):
        raise BadValueError(
            f"In by_path, {listing(unused)} decides for no parameter. A glob must match a whole path, "
            f"and the first match wins. Mend it or leave it out; the paths are {listing(paths)}."
        )
    return jax.tree.map_with_path(lambda keys, _: values[first_match[name(keys)]], params)


def by_path(values: Mapping[str, object]) -> Callable[[Any], Any]:
    """A function from params to a tree of values, for optax's `mask=` and `partition`.

    Each `layer/leaf` path gets the value of the first glob that matches it; `*` crosses slashes.
    A path that none matches raises, and so does a glob that decides for no path.

    >>> decayed = nk.by_path({"*/bias": False, "*": True})
    >>> init, _ = nk.build(nk.input("x", (None, 2)) >> nk.dense(1))
    >>> decayed(init(0).params)
    {'dense_0': {'bias': False, 'kernel': True}}
    >>> optimizer = optax.adamw(1e-3, weight_decay=0.05, mask=decayed)
    """
    if not isinstance(values, Mapping) or not all(isinstance(glob, str) for glob in values):
        raise BadTypeError(f"by_path takes a dict from globs to values, got {values!r}.")
    return partial(_values_by_path, tuple(values.items()))

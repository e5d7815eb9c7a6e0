"""Sparse gradients of embedding tables, and updates of only the rows that a step has read.

The gradient of a lookup adds a vector for each id to a table of zeros. `grad` finds those operations
in the traced backward pass, and gives the ids and vectors in place of the table. `RowsRead` gathers
those rows of the table and of the optimizer's state, and scatters them back after the update.

Under `sparse=True` the other rows stay as they are. A large table without that option takes the same
way on CPU, where its dense gradient would be fresh memory at every step. Its other rows get the
update for a gradient of zero, so the result is the dense one.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun

from nnkit.compiler.independence.proof import is_independent
from nnkit.compiler.jaxprs import as_jaxpr, equations
from nnkit.compiler.sharding import shapes_of, weight_path
from nnkit.compiler.state import Leaves, flat, nested
from nnkit.errors import BadValueError, listing
from nnkit.functional.linear import prefetched, zero_after
from nnkit.graph.graph import Graph
from nnkit.layers.linear import SPARSE_SCOPE, sparse_tables
from nnkit.training.optimizers import OptState, deferring_parts
from nnkit.weights.low_rank import DOWN

T = TypeVar("T")
Trained = tuple[Leaves, OptState]
Update = Callable[[Leaves, OptState, Leaves], Trained]  # from parameters, state and gradient

LARGE_BYTES = 1 << 22  # a smaller table's dense gradient stays in the cache
_ROWS_PER_ID = 8  # with more ids than that, sorting them costs what the dense gradient does


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseGradient:
    """The gradient of a table, as a vector for each id. Ids may repeat, and -1 is no row's."""

    ids: Array
    vectors: Array  # a row for each id, on any number of axes
    is_lazy: bool = field(metadata={"static": True})  # whether the table has `sparse=True`


SparseGradients = dict[str, SparseGradient]  # by the table's path


def joined(parts: Sequence[SparseGradients]) -> SparseGradients:
    """The sum of the parts, with the ids on one axis."""

    def total(terms: list[SparseGradient]) -> SparseGradient:
        ids = jnp.concatenate([term.ids.ravel() for term in terms])
        vectors = jnp.concatenate([jax.lax.collapse(term.vectors, 0, -1) for term in terms])
        return replace(terms[0], ids=ids, vectors=vectors)

    paths = sorted({path for part in parts for path in part})
    return {path: total([part[path] for part in parts if path in part]) for path in paths}


@partial(jax.jit, static_argnums=1)
def _padded(gradient: SparseGradient, size: int) -> SparseGradient:
    more = (0, size - len(gradient.ids))
    ids = jnp.pad(gradient.ids, more, constant_values=-1)
    return replace(gradient, ids=ids, vectors=jnp.pad(gradient.vectors, (more, (0, 0))))


def padded_alike(parts: Sequence[SparseGradients]) -> list[SparseGradients]:
    """The parts at one power of two, so that not each mix of lengths compiles its own update."""

    def size(path: str) -> int:
        return 1 << max(len(part[path].ids) - 1 for part in parts if path in part).bit_length()

    return [{path: _padded(one, size(path)) for path, one in part.items()} for part in parts]


# Finding the lookups in a backward pass


class _Lookup(NamedTuple):
    """The `scatter-add` that is a lookup's gradient, and its operands."""

    scatter: JaxprEqn
    ids: Any
    vectors: Any


def grad(
    loss: Callable[[Leaves], tuple[Array, T]], params: Leaves, graph: Graph, large_tables: bool
) -> tuple[Leaves, SparseGradients, T]:
    """`jax.grad` with `has_aux`, and with the gradients of sparse tables apart from the others.

    Where there are none, and `large_tables` is set, those of large tables are given in that form.
    """
    value, pullback, aux = jax.vjp(loss, params, has_aux=True)
    backward = jax.jit(lambda: pullback(jnp.ones_like(value))[0], inline=True)  # traced once
    program, shapes = jax.make_jaxpr(backward, return_shape=True)()
    jaxpr, sums = _sums_of_lookups(program.jaxpr)
    paths = [weight_path(keys) for keys, _ in jax.tree.leaves_with_path(shapes)]
    outputs, leaves = dict(zip(paths, jaxpr.outvars, strict=True)), flat(params)
    found = {path: sums[var] for path, var in outputs.items() if type(var) is Var and var in sums}
    lazy = _sparse_tables(found, program, leaves, graph)
    tables = lazy or (_large_tables(found, leaves) if large_tables else [])
    if not tables:
        return backward(), {}, aux

    dense = {path: var for path, var in outputs.items() if path not in tables}
    operands = {path: [(one.ids, one.vectors) for one in found[path]] for path in tables}
    wanted, structure = jax.tree.flatten((dense, operands))
    values = jaxpr_as_fun(ClosedJaxpr(jaxpr.replace(outvars=wanted), program.consts))()
    grads, operands = jax.tree.unflatten(structure, values)
    terms = []
    for path, table in [(path, leaves[path]) for path in tables]:
        for ids, vectors in operands[path] or [(jnp.full(1, -1), jnp.zeros_like(table[:1]))]:
            ids = jnp.where((ids >= 0) & (ids < len(table)), ids.astype(jnp.int32), -1)
            terms.append({path: SparseGradient(ids, vectors.astype(table.dtype), bool(lazy))})
    return nested(grads.items()), joined(terms), aux


def _shape(atom: Any) -> tuple[int, ...]:
    return tuple(atom.aval.shape)


def _adds_rows(equation: JaxprEqn) -> bool:
    """Whether it adds whole rows to a matrix by their ids, and drops those that are out of range."""
    if equation.primitive.name != "scatter-add":
        return False
    table, ids, vectors = (_shape(atom) for atom in equation.invars)
    rows = jax.lax.ScatterDimensionNumbers((len(ids) - 1,), (0,), (0,))
    return (
        equation.params["dimension_numbers"] == rows
        and equation.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
        and vectors[-1:] == table[1:]
    )


def _sums_of_lookups(jaxpr: Jaxpr) -> tuple[Jaxpr, dict[Var, list[_Lookup]]]:
    """The variables that are sums of lookups' gradients, in a jaxpr that has all their operands."""
    sums: dict[Var, list[_Lookup]] = {}
    eqns = []
    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, equation.invars
        known = [sums[atom] for atom in operands if type(atom) is Var and atom in sums]
        if name == "broadcast_in_dim" and isinstance(operands[0], Literal):
            if not jnp.shape(operands[0].val) and operands[0].val == 0:
                sums[equation.outvars[0]] = []
        elif name in ("add_any", "convert_element_type") and len(known) == len(operands):
            sums[equation.outvars[0]] = [lookup for term in known for lookup in term]
        elif _adds_rows(equation) and type(operands[0]) is Var and operands[0] in sums:
            sums[equation.outvars[0]] = [*sums[operands[0]], _Lookup(equation, *operands[1:])]
        elif name in ("jit", "remat2"):
            equation = _with_operands_returned(equation, sums)
        eqns.append(equation)
    return jaxpr.replace(eqns=eqns), sums


def _with_operands_returned(call: JaxprEqn, sums: dict[Var, list[_Lookup]]) -> JaxprEqn:
    """A call that also returns the ids and vectors of the lookups in it, which it adds to `sums`."""
    called = call.params["jaxpr"]
    body, inner_sums = _sums_of_lookups(as_jaxpr(called))
    inner, outer = [], []
    for result, var in zip(body.outvars, call.outvars, strict=True):
        if type(result) is Var and result in inner_sums:
            sums[var] = []
            for scatter, *operands in inner_sums[result]:
                inner += operands
                outer += [Var(atom.aval) for atom in operands]
                sums[var].append(_Lookup(scatter, *outer[-2:]))
    if not inner:
        return call
    body = body.replace(outvars=[*body.outvars, *inner])
    params = {"jaxpr": ClosedJaxpr(body, called.consts) if type(called) is ClosedJaxpr else body}
    for name in call.params.keys() & {"out_shardings", "out_layouts"}:
        params[name] = call.params[name] + call.params[name][-1:] * len(inner)
    return call.replace(outvars=[*call.outvars, *outer], params=call.params | params)


def _is_sparse(equation: JaxprEqn) -> bool:
    is_scatter = equation.primitive.name == "scatter-add"
    return is_scatter and SPARSE_SCOPE in str(equation.source_info.name_stack)


def _sparse_tables(
    found: dict[str, list[_Lookup]], program: ClosedJaxpr, leaves: dict[str, Array], graph: Graph
) -> list[str]:
    """The paths of the tables with `sparse=True`, whose gradients must hold nothing else.

    The graph tells of those that this step does not read, and the trace of those in a `ctx.call`.
    """
    declared = {path + end for path in sparse_tables(graph) for end in ("", DOWN)} & leaves.keys()
    tables = [
        path
        for path, lookups in found.items()
        if (lookups or path in declared) and all(_is_sparse(one.scatter) for one in lookups)
    ]
    rest = Counter(filter(_is_sparse, equations(program)))
    rest -= Counter(one.scatter for path in tables for one in found[path])
    shapes = [sorted(_shape(scatter.outvars[0])) for scatter in rest]
    suspects = {path for path, leaf in leaves.items() if sorted(leaf.shape) in shapes}
    if rest or declared.difference(tables):
        paths = sorted(declared.difference(tables) or suspects.difference(tables))
        raise BadValueError(
            f"With sparse=True, a table's gradient must be only the rows that a step reads, and "
            f"that of {listing(paths)} is not. The table is tied to a layer that is no sparse "
            "embedding, has a weight norm or a spectral norm, or is read within a loop or a branch: "
            "nk.scan, nk.cond or, unless optimize=False, a long nk.repeat. Untie it, or look the "
            "ids up outside of those; or use sparse=False."
        )
    return tables


def _large_tables(found: dict[str, list[_Lookup]], leaves: dict[str, Array]) -> list[str]:
    """Those of which a step reads little, if they are most of the weights and so of its time."""
    tables = [
        path
        for path, lookups in found.items()
        if lookups
        and leaves[path].nbytes >= LARGE_BYTES
        and sum(one.ids.aval.size for one in lookups) * _ROWS_PER_ID <= len(leaves[path])
    ]
    size = sum(leaves[path].size for path in tables)
    return tables if 2 * size > sum(leaf.size for leaf in leaves.values()) else []


# Updating the rows


class RowsRead:
    """What an update gets in place of each table with a sparse gradient: the rows that were read.

    `trained` and `grads` are its arguments, and `scatter` makes whole tables of its result.
    """

    def __init__(
        self, update: Update, whole: Trained, grads: Leaves, sparse: SparseGradients
    ) -> None:
        self._update, self._whole = update, whole
        self._tables = {path: flat(whole[0])[path] for path in sparse}
        self._is_lazy = any(gradient.is_lazy for gradient in sparse.values())
        self._ids: dict[str, Array] = {}
        rowwise = bool(sparse) and self._is_rowwise(grads)
        if self._is_lazy:
            self._check_optimizer(rowwise)
        summed = {}
        for path, gradient in joined([sparse]).items():
            if rowwise:
                self._ids[path], places = _distinct(gradient.ids)
                zeros = jnp.zeros_like(gradient.vectors)
            else:  # the dense gradient after all
                places, zeros = gradient.ids, jnp.zeros_like(self._tables[path])
            summed[path] = zeros.at[places].add(gradient.vectors, wrap_negative_indices=False)
        self.grads = _with_leaves(whole[0], flat(grads) | summed)
        self.trained = self._map(_get_rows, whole)

    def _table_of(self, keys: tuple[object, ...], leaf: Array) -> str | None:
        """The table that this leaf has the rows of, as its moments do."""
        path = weight_path(keys)
        has_rows = path in self._tables and leaf.shape[:1] == self._tables[path].shape[:1]
        return path if has_rows else None

    def _map(self, function: Callable[..., Array], tree: T, *others: T) -> T:
        """`function(ids, *leaves)` for the leaves that have a table's rows; else the last tree's."""

        def one(keys: tuple[object, ...], *leaves: Array) -> Array:
            path = self._table_of(keys, leaves[0])
            return function(self._ids[path], *leaves) if path in self._ids else leaves[-1]

        return jax.tree.map_with_path(one, tree, *others) if self._ids else (tree, *others)[-1]

    def _is_rowwise(self, grads: Leaves) -> bool:
        """Whether it is proved that the update of a row depends on no other, and nothing on a row."""
        arguments = (*self._whole, _with_leaves(self._whole[0], flat(grads) | self._tables))
        pairs, structure = jax.tree.flatten_with_path(arguments)
        free = [leaf for keys, leaf in pairs if self._table_of(keys, leaf)]

        def update(*rows: Array) -> Trained:
            given = iter(rows)
            leaves = [next(given) if self._table_of(*pair) else pair[1] for pair in pairs]
            return self._update(*jax.tree.unflatten(structure, leaves))

        return is_independent(update, shapes_of(free), 0)

    def _check_optimizer(self, rowwise: bool) -> None:
        params, state = self._whole
        parts = jax.tree.leaves_with_path(deferring_parts(state))
        if any(self._table_of(*pair) for pair in parts):
            problem = (
                "This one puts part of a step off until a later one, which may read other rows, as "
                "MultiSteps, apply_every, lookahead, SAM and schedule-free optimizers do. To add "
                "up batches, use accumulate=."
            )
        elif not rowwise:
            jax.eval_shape(self._update, params, state, params)  # which may have a better error
            problem = (
                "This one is not seen to be so: it may take a norm or a mean over the table, as "
                "clip_by_global_norm, adafactor and lamb do. optax.clip is elementwise."
            )
        else:
            return
        raise BadValueError(
            f"{listing(self._tables)} has sparse=True, which needs an elementwise optimizer, such as "
            f"sgd, adagrad or adam. {problem} Or give the table an optimizer of its own: "
            'optax.partition({"table": optax.adam(rate), "rest": yours}, '
            'nk.by_path({"*/table": "table", "*": "rest"})).'
        )

    def scatter(self, rows: Trained) -> Trained:
        """The parameters and the optimizer's state, from those that the update has made.

        XLA writes to a table in place only if the data flow puts all reads of it first. Otherwise it
        copies the table. So each stage here waits for the one before.
        """
        if not self._ids:
            return rows
        params, state = self._whole if self._is_lazy else self._without_gradient(rows)
        params = self._map(_set_rows, params, rows[0])
        late = zero_after([flat(params)[path][0, 0] for path in self._ids])
        return params, self._map(lambda ids, *a: _set_rows(ids + late, *a), state, rows[1])

    def _without_gradient(self, rows: Trained) -> Trained:
        """The tables and their state after an update with a gradient of zero."""
        pairs = zip(jax.tree.leaves_with_path(self._whole), jax.tree.leaves(rows), strict=True)
        late = zero_after([leaf for pair, leaf in pairs if self._table_of(*pair)])

        def zeros(table: Array) -> Array:
            # For a plain constant, XLA would compute the moments twice, and copy them to do so.
            row, column = jnp.indices(table.shape, jnp.int32)
            return (row + late + column < 0).astype(table.dtype)

        grads = flat(self.grads) | jax.tree.map(zeros, self._tables)
        return self._update(*self._whole, _with_leaves(self._whole[0], grads))


def _with_leaves(like: Leaves, leaves: dict[str, Array]) -> Leaves:
    return jax.tree.map_with_path(lambda keys, _: leaves[weight_path(keys)], like)


def _distinct(ids: Array) -> tuple[Array, Array]:
    """Each id once, among -1s, and the place of each of `ids` there. `jnp.unique` is slower."""
    ordered = jnp.sort(ids, stable=False)
    is_first = jnp.diff(ordered, prepend=jnp.int32(-1)) > 0
    return jnp.where(is_first, ordered, -1), jnp.searchsorted(ordered, ids)


def _get_rows(ids: Array, table: Array) -> Array:
    ids = prefetched(ids, table) if table.ndim == 2 else ids
    return table.at[ids].get(mode="clip", wrap_negative_indices=False)


def _set_rows(ids: Array, table: Array, rows: Array) -> Array:
    return table.at[ids].set(rows, mode="drop", wrap_negative_indices=False)

"""Operations along whole axes: reductions, running totals and sorting."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from nnkit.export.onnx.builder import UnsupportedError
from nnkit.export.onnx.rules.nodes import in_jax, node, nodes
from nnkit.export.onnx.tensors import Tensor, cast, computable, whole
from nnkit.export.onnx.translator import Operation, Rule, Translator


def _reduction(name: str, of_bools: bool = False) -> Callable[[Translator, Operation], Tensor]:
    def rule(translator: Translator, operation: Operation) -> Tensor:
        builder = translator.builder
        x = operation.operands[0]
        reduced = operation.params["axes"]
        if of_bools and x.dtype != bool:
            raise UnsupportedError("a bitwise reduction of integers")
        if not reduced:
            return x
        value = whole(builder, cast(builder, x, computable(x.dtype)), x.order)
        places = builder.sizes([x.order.index(axis) for axis in reduced])
        kept = [axis for axis in x.order if axis not in reduced]
        result = builder.add(name, [value, places], [x.shape[axis] for axis in kept], keepdims=0)
        return Tensor.of(result, [sorted(kept).index(axis) for axis in kept])

    return rule


def _extreme(name: str) -> Rule:
    """A runtime's maximum may skip a NaN, as of an id out of range. A sum of magnitudes keeps it."""

    def rule(translator: Translator, operation: Operation) -> Tensor | Sequence[Tensor]:
        extreme = _reduction(name)(translator, operation)
        if operation.dtype.kind != "f" or not operation.params["axes"]:
            return extreme
        total = _reduction("ReduceL1")(translator, operation)
        return translator.call(lambda y, total: y + jnp.minimum(total, 0), [extreme, total])

    return rule


def _sum(translator: Translator, operation: Operation) -> Tensor | Sequence[Tensor]:
    """ONNX Runtime's ReduceSum rounds integers to float64, and its CumSum does not."""
    if operation.dtype not in (np.int64, np.uint64):
        return _reduction("ReduceSum")(translator, operation)

    def total(x: Array) -> Array:
        for axis in sorted(operation.params["axes"], reverse=True):
            x = lax.index_in_dim(lax.cumsum(x, axis, reverse=True), 0, axis, keepdims=False)
        return x

    return translator.call(total, operation.operands)


def _extreme_place(name: str, x: Array, *, axes: tuple[int], index_dtype: DTypeLike) -> Array:
    """A NaN counts as infinite, so that it wins as in JAX."""
    (axis,) = axes
    if x.dtype.kind == "f":
        x = jnp.where(jnp.isnan(x), jnp.inf if name == "ArgMax" else -jnp.inf, x)
    like = jax.ShapeDtypeStruct(x.shape[:axis] + x.shape[axis + 1 :], index_dtype)
    return nodes(name, [x], [like], axis=axis, keepdims=0)[0]


def _running_sum(x: Array, *, axis: int, reverse: bool) -> Array:
    return node("CumSum", x, jnp.int32(axis), reverse=int(reverse))


def _running(
    combine: Callable[[Array, Array], Array],
    start: Callable[[Array], Array],
    x: Array,
    *,
    axis: int,
    reverse: bool,
) -> Array:
    """`start` gives a neutral element from the first one."""

    def step(before: Array, item: Array) -> tuple[Array, Array]:
        after = combine(before, item)
        return after, after

    items = jnp.moveaxis(x, axis, 0)
    totals = lax.scan(step, start(items[-1 if reverse else 0]), items, reverse=reverse)[1]
    return jnp.moveaxis(totals, 0, axis)


def _places_of_top(x: Array, count: int, axis: int, largest: bool) -> Array:
    """Ties keep their order. NaN, with which a runtime could not sort, counts as infinite."""
    if x.dtype.kind == "f":
        x = jnp.where(jnp.isnan(x), jnp.inf, x)
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    results = [jax.ShapeDtypeStruct(shape, dtype) for dtype in (x.dtype, np.int32)]
    return nodes("TopK", [x, (count,)], results, axis=axis, largest=int(largest))[1]


def _picked(x: Array, places: Array, axis: int) -> Array:
    return node("GatherElements", x, places, shape=places.shape, axis=axis)


def _top(x: Array, *, k: int, axis: int, **_: Any) -> tuple[Array, Array]:
    places = _places_of_top(x, k, axis, largest=True)
    return _picked(x, places, axis), places


def _sort(*arrays: Array, dimension: int, num_keys: int, **_: Any) -> tuple[Array, ...]:
    for key in reversed(range(num_keys)):
        places = _places_of_top(arrays[key], arrays[key].shape[dimension], dimension, largest=False)
        arrays = tuple(_picked(array, places, dimension) for array in arrays)
    return arrays


RULES: dict[str, Rule] = {
    "argmax": in_jax(partial(_extreme_place, "ArgMax")),
    "argmin": in_jax(partial(_extreme_place, "ArgMin")),
    "cumlogsumexp": in_jax(partial(_running, jnp.logaddexp, lambda x: jnp.full_like(x, -jnp.inf))),
    "cummax": in_jax(partial(_running, jnp.maximum, jnp.asarray)),
    "cummin": in_jax(partial(_running, jnp.minimum, jnp.asarray)),
    "cumprod": in_jax(partial(_running, jnp.multiply, jnp.ones_like)),
    "cumsum": in_jax(_running_sum),
    "reduce_and": _reduction("ReduceMin", of_bools=True),
    "reduce_max": _extreme("ReduceMax"),
    "reduce_min": _extreme("ReduceMin"),
    "reduce_or": _reduction("ReduceMax", of_bools=True),
    "reduce_prod": _reduction("ReduceProd"),
    "reduce_sum": _sum,
    "sort": in_jax(_sort),
    "top_k": in_jax(_top),
}

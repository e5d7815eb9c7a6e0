"""Running a function that only copies and fills arrays, as an optimizer's `init` does, uncompiled."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from nnkit.compiler.caching import jit
from nnkit.compiler.host import is_unplaced
from nnkit.compiler.keys import fold_on_host, host_words, key_from_words

T = TypeVar("T")


def _sources(program: ClosedJaxpr, arguments: list[Any]) -> list[Any] | None:
    """For each result, the array that it copies or the number that fills it, if all have one."""
    known = dict(zip(program.jaxpr.invars, arguments, strict=True))

    def source(atom: Any) -> Any:
        if isinstance(atom, Literal):
            return np.asarray(atom.val, getattr(atom.aval, "dtype", None))
        return known[atom]

    for equation in program.jaxpr.eqns:
        name = equation.primitive.name
        if name not in ("copy", "broadcast_in_dim", "random_fold_in"):
            return None
        value, *others = map(source, equation.invars)
        if name == "broadcast_in_dim" and (isinstance(value, jax.Array) or value.ndim):
            return None
        if name == "random_fold_in":
            if value.ndim or (words := host_words(value)) is None:
                return None
            value = key_from_words(fold_on_host(words, np.asarray(*others)))
        known[equation.outvars[0]] = value
    return list(map(source, program.jaxpr.outvars))


def run_once(function: Callable[..., T]) -> Callable[..., T]:
    """`jit(function)`, which on CPU compiles nothing if it only copies and fills arrays.

    Each result has a buffer of its own.
    """
    traced = jax.jit(function)
    compiled = jit(traced)

    def result(source: Any, like: Any) -> jax.Array:
        value = source if isinstance(source, jax.Array) else np.full(like.shape, source)
        return jax.device_put(value, may_alias=False)

    def call(*args: object) -> T:
        arguments = jax.tree.leaves(args)
        if all(map(is_unplaced, arguments)):
            trace = traced.trace(*args)
            shapes, structure = jax.tree.flatten(trace.out_info)
            if not trace.jaxpr.consts and (sources := _sources(trace.jaxpr, arguments)):
                return jax.tree.unflatten(structure, map(result, sources, shapes))
        return compiled(*args)

    return call

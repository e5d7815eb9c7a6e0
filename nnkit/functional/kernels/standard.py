"""Tracing for another runtime: definitions in place of tuned forms, and standard operations whole.

A function declares that it is a standard operation, and not a layer. So the softmax inside
attention is one too, and so is a norm inside a user's layer.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, TypeVar

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching

R = TypeVar("R")

# A user context is part of jit's cache key, so functions that are already traced follow it.
_portable = jax.make_user_context(default_value=False)


class Standard(Enum):
    """What ONNX has as one operation, and JAX as many."""

    BATCH_NORM = auto()
    GELU = auto()
    GROUP_NORM = auto()
    LAYER_NORM = auto()
    MAX_POOL = auto()
    RECURRENCE = auto()
    SOFTMAX = auto()
    SUM_POOL = auto()
    TANH_GELU = auto()


@contextmanager
def portably() -> Iterator[None]:
    """Trace each kernel as its definition. What is traced meanwhile can be read, but not compiled."""
    with _portable(True):
        yield


def is_portable() -> bool:
    return bool(_portable.value)


@dataclass(frozen=True, eq=False)
class Mark:
    """One call of a standard operation. Its operands are the leaves of `structure`."""

    standard: Standard
    options: object
    structure: Any
    definition: ClosedJaxpr

    def run(self, *operands: Array) -> list[Array]:
        return jaxpr_as_fun(self.definition)(*operands)


# A transformed call is no longer the standard operation, so it becomes its definition.
def _mapped(
    _: object, operands: Sequence[Array], axes: Sequence[int | None], *, mark: Mark
) -> tuple[list[Array], list[int | None]]:
    if all(axis is None for axis in axes):
        return mark.run(*operands), [None] * len(mark.definition.out_avals)
    results = jax.vmap(mark.run, tuple(axes))(*operands)
    return results, [0] * len(results)


def _differentiated(
    operands: Sequence[Array], tangents: Sequence[Array], *, mark: Mark
) -> tuple[list[Array], list[Array]]:
    return jax.jvp(mark.run, tuple(operands), tuple(map(ad.instantiate_zeros, tangents)))


_call = Primitive("standard_operation")
_call.multiple_results = True
_call.def_impl(lambda *operands, mark: mark.run(*operands))
_call.def_abstract_eval(lambda *_, mark: mark.definition.out_avals)
batching.fancy_primitive_batchers[_call] = _mapped
ad.primitive_jvps[_call] = _differentiated


def marked(
    standard: Standard | None,
    reference: Callable[..., R],
    options: object,
    arrays: Sequence[object],
) -> R:
    """`reference(options, *arrays)`, traced as one equation if it is a standard operation."""
    if standard is None:
        return reference(options, *arrays)
    definition, shapes = jax.make_jaxpr(partial(reference, options), return_shape=True)(*arrays)
    operands, structure = jax.tree.flatten(arrays)
    results = _call.bind(*operands, mark=Mark(standard, options, structure, definition))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)

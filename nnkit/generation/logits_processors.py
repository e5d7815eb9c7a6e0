"""What edits the logits before a token is chosen: the repetition penalty, and a user's `process`."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from nnkit.compiler.caching import jit
from nnkit.compiler.jaxprs import program_key
from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import describe, is_floating, lenient

Process = Callable[[Array, Array, Array], Array]

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def check_process(process: object) -> None:
    if process is not None and not callable(process):
        raise BadTypeError(f"process must be a function (logits, ids, lengths), got {process!r}.")


def penalized(logits: Array, ids: Array, lengths: Array, penalty: float) -> Array:
    """Less likely by that factor for each token that its row holds, as in transformers."""
    is_real = jnp.arange(ids.shape[1], dtype=lengths.dtype)[None] < lengths[:, None]
    rows = jnp.arange(len(ids))[:, None]
    columns = jnp.where(is_real, ids, logits.shape[1])
    held = jnp.zeros(logits.shape, bool).at[rows, columns].set(True, mode="drop")
    return jnp.where(held, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Chained:
    """One `process` after another, if there is a second."""

    first: Process
    second: Process | None

    def __call__(self, logits: Array, ids: Array, lengths: Array) -> Array:
        logits = self.first(logits, ids, lengths)
        return logits if self.second is None else self.second(logits, ids, lengths)


@dataclass(frozen=True)
class _Program:
    key: Hashable
    jaxpr: ClosedJaxpr = field(compare=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TracedProcess:
    """A `process` as what it computes now. Those that compute the same share a compiled loop."""

    arrays: list[object]  # those that it holds as a pytree, which can change with no compilation
    program: _Program = field(metadata={"static": True})

    def __call__(self, logits: Array, ids: Array, lengths: Array) -> Array:
        (edited,) = jaxpr_as_fun(self.program.jaxpr)(*self.arrays, logits, ids, lengths)
        return jnp.asarray(edited)


def traced(process: Process, logits: jax.ShapeDtypeStruct, width: int) -> TracedProcess:
    """`process` for logits like these, and ids of this width."""
    leaves, structure = jax.tree.flatten(process)
    kinds = (Array, np.ndarray, np.generic, int, float)
    arrays = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, kinds)}

    def call(arrays: dict[int, object], logits: Array, ids: Array, lengths: Array) -> Array:
        parts = [arrays.get(at, leaf) for at, leaf in enumerate(leaves)]
        function = jax.tree.unflatten(structure, parts)
        with lenient():
            edited = function(logits, ids, lengths)
        if getattr(edited, "shape", None) != logits.shape or not is_floating(edited.dtype):
            raise BadValueError(
                f"process must return logits like those it gets, {describe(logits)}; "
                f"got {describe(edited)}."
            )
        return jnp.asarray(edited, logits.dtype)

    rows = logits.shape[0]
    ids = jax.ShapeDtypeStruct((rows, width), np.int32)
    try:
        jaxpr = jax.make_jaxpr(call)(arrays, logits, ids, jax.ShapeDtypeStruct((rows,), np.int32))
    except _NEEDS_VALUES as error:
        raise BadTypeError(
            "process is traced, so it cannot read its arrays' values. Use jax.numpy in place of "
            "NumPy, and jnp.where in place of `if`."
        ) from error
    return TracedProcess(list(arrays.values()), _Program(program_key(jaxpr), jaxpr))


def compiled(process: Process) -> Process:
    """`process` as a program of its own. It is traced once for each width of the ids."""
    run, forms = jit(TracedProcess.__call__), dict[int, TracedProcess]()

    def call(logits: Array, ids: Array, lengths: Array) -> Array:
        if (width := ids.shape[1]) not in forms:
            forms[width] = traced(process, jax.ShapeDtypeStruct(logits.shape, logits.dtype), width)
        return run(forms[width], logits, ids, lengths)

    return call

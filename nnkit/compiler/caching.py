"""The cache of compiled programs, through which an equal model compiles nothing anew.

An entry is found in one of two ways:

- By its jaxpr, in `jit`. A user's function may read anything, such as a field of a config, so it
  is traced again for each `build` or `fit`. The trace decides whether anything is compiled.
- By its graph and settings, in `cached` and `shared_jit`. That saves the trace too, and is done
  only where those are constant: where they hold none of the user's code.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, Literal, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.tree_util import PyTreeDef

from nnkit.compiler.jaxprs import program_key, refresh_constants
from nnkit.compiler.metadata import positional_heads
from nnkit.functional.derivatives import in_forward_mode
from nnkit.graph.fingerprints import fingerprint, is_constant
from nnkit.graph.graph import Graph

T = TypeVar("T")

# Each kind of key has its own limit, so that neither pushes the other out. That of graphs is
# lower, since such an entry holds a program for every shape that it has been called with.
_LIMITS = {"jaxpr": 128, "graph": 32}
_cache: dict[str, OrderedDict[Hashable, Any]] = {by: OrderedDict() for by in _LIMITS}
_lock = threading.Lock()


def _get(by: Literal["jaxpr", "graph"], key: Hashable, make: Callable[[], T]) -> T:
    """The entry for a key, from `make()` if there is none. The least recently used one leaves.

    `make` runs outside the lock, so it holds up no other thread and may use the cache itself.
    Threads that miss one key at once each call it, and all get the result that came first.
    """
    entries = _cache[by]
    with _lock:
        if (value := entries.pop(key, None)) is not None:  # keys are large, so compare only once
            entries[key] = value
            return value
    made = make()
    with _lock:
        value = entries.setdefault(key, made)
        if len(entries) > _LIMITS[by]:
            entries.popitem(last=False)
    return value


def clear() -> None:
    with _lock:
        for entries in _cache.values():
            entries.clear()


class jit(Generic[T]):
    """`jax.jit` for positional arguments, except that functions with one jaxpr compile it once."""

    def __init__(
        self,
        function: Callable[..., T],
        *,
        static: tuple[int, ...] = (),
        donate: tuple[int, ...] = (),
    ) -> None:
        self._static = static
        self._donate = donate
        # JAX finds earlier traces by the function's identity, so it gets a new function.
        self._plain = jax.jit(lambda *args: function(*args), static_argnums=static)
        # For each signature: a function from leaves to leaves, and the structure of the result.
        self._programs: dict[Hashable, tuple[jax.stages.Wrapped, PyTreeDef]] = {}

    def __call__(self, *args: object) -> T:
        # Under a transformation, derivative rules matter too, and they cannot be compared.
        eager = jax.config.jax_disable_jit  # type: ignore[attr-defined]
        if eager or any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(args)):
            return self._plain(*args)
        run, structure, leaves = self._program(args)
        return structure.unflatten(run(*leaves))

    def specialized(self, *args: object) -> Callable[..., T]:
        """The function for arguments with leaves like these, which then spares a call their checks."""
        run, structure, _ = self._program(args)
        return lambda *args: structure.unflatten(run(*jax.tree.leaves(args)))

    def eval_shape(self, *args: object) -> T:
        return self._plain.eval_shape(*args)

    def lower(self, *args: object) -> jax.stages.Lowered:
        """Lower for these arguments. Compiling the result, in any thread, spares their first call."""
        run, _, leaves = self._program(args)
        return run.lower(*leaves)

    def _program(
        self, args: tuple[object, ...]
    ) -> tuple[jax.stages.Wrapped, PyTreeDef, list[object]]:
        """The program for such arguments, the structure of its result, and the leaves to give it."""
        arrays = [None if i in self._static else arg for i, arg in enumerate(args)]
        leaves, structure = jax.tree.flatten(arrays)
        signature = (
            structure,
            *map(jax.typeof, leaves),
            *(args[i] for i in self._static),
            jax.enable_x64.value,
            jax.default_matmul_precision.value,
            jax.default_device.value,
            in_forward_mode(),
        )
        if (program := self._programs.get(signature)) is None:
            trace = jax.make_jaxpr(self._plain, static_argnums=self._static, return_shape=True)
            jaxpr, shapes = trace(*args)
            argnums = [i for i, arg in enumerate(arrays) for _ in jax.tree.leaves(arg)]
            donated = tuple(place for place, i in enumerate(argnums) if i in self._donate)
            program = self._programs[signature] = (
                _compiled(jaxpr, donated),
                jax.tree.structure(shapes),
            )
        return *program, leaves


def _compiled(jaxpr: ClosedJaxpr, donated: tuple[int, ...]) -> jax.stages.Wrapped:
    """The one jitted function for all jaxprs that equal this one."""

    def run(*leaves: jax.Array) -> list[jax.Array]:
        return jaxpr_as_fun(jaxpr)(*leaves)

    refresh_constants(jaxpr)
    return _get(
        "jaxpr", (program_key(jaxpr), donated), lambda: jax.jit(run, donate_argnums=donated)
    )


def _graph_key(graph: Graph, settings: tuple[object, ...]) -> Hashable | None:
    """A key for a graph with its settings, or None if they are not constant."""
    if is_constant([step.layer for step in graph.steps]) and is_constant(settings):
        return graph.signature, tuple(positional_heads(graph).items()), fingerprint(settings)
    return None


def cached(graph: Graph, settings: tuple[object, ...], make: Callable[[], T]) -> T:
    """`make()`, or its earlier result if the graph and the settings are constant and the same.

    `make` must copy what it keeps of the lists and dicts in `settings`.
    """
    if (key := _graph_key(graph, settings)) is None:
        return make()
    # An object's errors name the lines that made its model, so those must be the same too.
    lines = tuple((step.layer.origin, step.node.origin) for step in graph.steps)
    return _get("graph", (key, lines), make)


def shared_jit(
    graph: Graph,
    settings: tuple[object, ...],
    function: Callable[..., T],
    *,
    donate: tuple[int, ...] = (),
) -> Callable[..., T]:
    """`jit` for a function that the graph and the settings determine, with less work in each call.

    Where they are constant, equal models share one `jax.jit`, and so its traces too.
    """
    if (key := _graph_key(graph, settings)) is None:
        return jit(function, donate=donate)
    own = jax.jit(lambda *args: function(*args), donate_argnums=donate)
    shared = _get("graph", (key, function.__code__, donate), lambda: own)
    if shared is own:
        return own

    def call(*args: object) -> T:
        try:
            return shared(*args)
        except Exception as error:  # it names the lines of the model that came first
            failure = error
        own.trace(*args)  # which raises the same with this model's lines
        raise failure

    return call

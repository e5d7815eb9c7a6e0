"""Reusing compiled programs. A key is what was traced, or values that cannot change.

A user's function may read anything, such as a field of a config, so it is traced again for each
new `build` or `fit`. What comes out decides whether anything has to be compiled.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar, cast

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from nnkit.compiler import constants
from nnkit.compiler.jaxprs import program_key
from nnkit.compiler.metadata import positional_heads
from nnkit.functional.derivatives import in_forward_mode
from nnkit.graph.analysis import Graph
from nnkit.graph.fingerprints import fingerprint, is_constant

T = TypeVar("T")
Function = Callable[..., Any]


class _Recent:
    """Keeps the values that were asked for last."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._values: OrderedDict[Hashable, object] = OrderedDict()
        self._lock = threading.RLock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            value = self._values.pop(key, None) or make()
            self._values[key] = value
            if len(self._values) > self._size:
                self._values.popitem(last=False)
        return cast(T, value)

    def clear(self) -> None:
        self._values.clear()


_programs = _Recent(160)


def clear() -> None:
    _programs.clear()


class _Compiled(NamedTuple):
    run: Function  # from the leaves of the arguments to those of the result
    result: jax.tree_util.PyTreeDef


def _compile(program: ClosedJaxpr, donated: tuple[int, ...]) -> Function:
    def run(*leaves: jax.Array) -> list[jax.Array]:
        return jaxpr_as_fun(program)(*leaves)

    return jax.jit(run, donate_argnums=donated)


class Jitted(Generic[T]):
    """`jax.jit`, except that functions which trace to one program compile it once."""

    def __init__(
        self, function: Callable[..., T], static: tuple[int, ...], donated: tuple[int, ...]
    ) -> None:
        self._static = static
        self._donated = donated
        # JAX finds earlier traces by the function's identity, so it gets a new function.
        self._plain = jax.jit(lambda *args: function(*args), static_argnums=static)
        self._compiled: dict[Hashable, _Compiled] = {}

    def eval_shape(self, *args: object) -> T:
        return self._plain.eval_shape(*args)

    def lower(self, *args: object) -> jax.stages.Lowered:
        """Compiling the result, in any thread, spares the first call with such arguments."""
        compiled, leaves = self._program(args)
        return cast(jax.stages.Wrapped, compiled.run).lower(*leaves)

    def __call__(self, *args: object) -> T:
        # Under a transformation, derivative rules matter too, and they cannot be compared.
        eager = jax.config.jax_disable_jit  # type: ignore[attr-defined]
        if eager or any(isinstance(a, jax.core.Tracer) for a in jax.tree.leaves(args)):
            return self._plain(*args)
        compiled, leaves = self._program(args)
        return compiled.result.unflatten(compiled.run(*leaves))

    def _program(self, args: tuple[object, ...]) -> tuple[_Compiled, list[object]]:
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
        if (compiled := self._compiled.get(signature)) is None:
            compiled = self._compiled[signature] = self._find(args, arrays)
        return compiled, leaves

    def _find(self, args: tuple[object, ...], arrays: list[object]) -> _Compiled:
        trace = jax.make_jaxpr(self._plain, static_argnums=self._static, return_shape=True)
        program, shapes = trace(*args)
        constants.refresh(program)
        gives = [i in self._donated for i, arg in enumerate(arrays) for _ in jax.tree.leaves(arg)]
        donated = tuple(place for place, given in enumerate(gives) if given)
        run = _programs.get((program_key(program), donated), partial(_compile, program, donated))
        return _Compiled(run, jax.tree.structure(shapes))


def jit(
    function: Callable[..., T], *, static: tuple[int, ...] = (), donate: tuple[int, ...] = ()
) -> Jitted[T]:
    """Compile a function of positional arguments, unless an equal program has been compiled."""
    return Jitted(function, static, donate)


def _value_key(graph: Graph, settings: tuple[object, ...]) -> Hashable | None:
    if is_constant([step.layer for step in graph.steps]) and is_constant(settings):
        return graph.signature, tuple(positional_heads(graph).items()), fingerprint(settings)
    return None


def cached(graph: Graph, settings: tuple[object, ...], make: Callable[[], T]) -> T:
    """`make()`, or its earlier result if the graph and the settings are constant and the same.

    That saves tracing again. `make` must copy what it keeps of the lists and dicts in `settings`.
    """
    if (key := _value_key(graph, settings)) is None:
        return make()
    lines = tuple((step.layer.origin, step.node.origin) for step in graph.steps)  # for errors
    return _programs.get((key, lines), make)


def shared_jit(
    graph: Graph,
    settings: tuple[object, ...],
    function: Callable[..., T],
    *,
    donate: tuple[int, ...] = (),
) -> Callable[..., T]:
    """`jit` of a function that the graph and the settings determine, for calls in a tight loop.

    Where they are constant, equal models share one `jax.jit`, and so its traces too.
    """
    if (key := _value_key(graph, settings)) is None:
        return jit(function, donate=donate)
    own = jax.jit(lambda *args: function(*args), donate_argnums=donate)
    shared = _programs.get((key, function.__code__, donate), lambda: own)
    if shared is own:
        return own

    def call(*args: object) -> T:
        try:
            return shared(*args)
        except Exception as error:  # it names the lines of the model that came first
            failure = error
        own.trace(*args)
        raise failure

    return call

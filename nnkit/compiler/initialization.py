"""Making a state: an abstract trace lists the leaves, and only their initializers run."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.host import put
from nnkit.compiler.keys import as_key, folded, tag
from nnkit.compiler.programs import Program
from nnkit.compiler.specs import Spec
from nnkit.compiler.state import ModelState, all_leaves, check_state, from_leaves
from nnkit.compiler.stores import Collector, Reader
from nnkit.errors import BadValueError, NNKitError, listing
from nnkit.functional.arrays import describe
from nnkit.graph.analysis import Step
from nnkit.initializers import Initializer

# Stand-ins for the free sizes of the batch axis and of other axes. Tracing allocates nothing.
_PROBES = ((2, 384), (3, 192), (2, 96), (3, 32), (2, 16), (3, 8), (2, 4), (3, 2), (1, 1))

Shapes = dict[str, jax.ShapeDtypeStruct]
Specs = dict[str, Spec]
T = TypeVar("T")


class Shape(tuple[int | None, ...]):
    """A tuple that is a leaf of a tree."""


def _completed(program: Program, given: Shapes, batch: int, other: int) -> Shapes:
    """Add stand-ins for absent inputs, whose free sizes follow the inputs given."""
    shapes = dict(given)
    for name, spec in program.inputs.specs.items():
        if name in shapes or (spec.shape is None and spec.optional):
            continue
        if spec.shape is None:
            raise BadValueError(
                f"{spec.label} has no declared shape: pass an example, as in init(key, x)."
            )
        free = [*next((x.shape for x in given.values()), (batch,)), *[other] * len(spec.shape)]
        sizes = [free[axis] if size is None else size for axis, size in enumerate(spec.shape)]
        dtype = jax.dtypes.canonicalize_dtype(spec.dtype or np.float32)
        shapes[name] = jax.ShapeDtypeStruct(sizes, dtype)
    return shapes


def _trace(program: Program, shapes: Shapes, **settings: Any) -> Specs:
    declared = [spec.dtype for spec in program.inputs.specs.values() if spec.dtype is not None]
    doubles = np.dtype(np.float64) in declared and program.precision is None
    store = Collector(
        program.graph, jax.dtypes.canonicalize_dtype(np.float64 if doubles else np.float32)
    )
    jax.eval_shape(
        lambda x: program.trace(store, x, False, key=jax.random.key(0), **settings)[0], shapes
    )
    store.check_ties()
    return {
        path: Spec(
            spec.shape,
            spec.init,
            spec.is_buffer,
            np.dtype(spec.dtype or store.dtype),
            spec.transposed,
        )
        for path, spec in store.specs.items()
    }


def _given(program: Program, x: Any) -> Shapes:
    return program.inputs.stand_ins({} if x is None else program.inputs.arrays(x))


def leaf_specs(program: Program, x: Any = None) -> Specs:
    """The leaves that a model needs for an example input, or for its declared shapes."""
    given = _given(program, x)
    key = (jax.enable_x64.value, *given.items())
    if key not in program.specs:
        program.specs[key] = _settled(program.written, given)
    return program.specs[key]


def _probe(program: Program, given: Shapes, trace: Callable[[Shapes], T]) -> tuple[T, T]:
    """What `trace` gives for two sets of stand-ins, or twice for the only one that works."""
    found: list[T] = []
    errors: list[NNKitError] = []
    tried: list[Shapes] = []
    for probe in _PROBES:
        shapes = _completed(program, given, *probe)
        if shapes in tried or len(found) == 2:
            continue
        tried.append(shapes)
        try:
            found.append(trace(shapes))
        except NNKitError as error:
            errors.append(error)
    if not found:
        if len(tried) > 1:
            errors[0].add_note(f"Free sizes had stand-ins: the inputs were {describe(tried[0])}.")
        raise errors[0]
    return found[0], found[-1]


def value_shapes(program: Program, x: Any = None) -> dict[Step, Any]:
    """Each step's shapes, as a tree of `Shape`s with None for a size that is free."""

    def trace(shapes: Shapes) -> dict[Step, Any]:
        seen: dict[Step, Any] = {}
        _trace(program, shapes, watch=seen.__setitem__)
        return seen

    def merged(a: Any, b: Any) -> Shape:
        return Shape(m if m == n else None for m, n in zip(np.shape(a), np.shape(b), strict=False))

    first, last = _probe(program, _given(program, x), trace)
    return {
        step: jax.tree.map(merged, first[step], last[step])
        for step in program.graph.steps
        if step in first
    }


def _settled(program: Program, given: Shapes) -> Specs:
    found = _probe(program, given, partial(_trace, program))
    first, last = ({path: spec.shape for path, spec in specs.items()} for specs in found)
    if varying := [path for path in first | last if first.get(path) != last.get(path)]:
        raise BadValueError(
            f"The shape of {listing(varying)} depends on a free size of the input. "
            "Declare that size in nk.input, or pass an example, as in init(key, x)."
        )
    return found[0]


def mismatches(program: Program, specs: Specs, state: ModelState, complete: bool) -> list[str]:
    """All the ways in which a state does not fit the model."""
    graph, leaves = program.graph, all_leaves(state)
    problems = [f"{path!r} is missing" for path in specs if complete and path not in leaves]
    for path, (group, value) in leaves.items():
        if path not in specs:
            if (
                graph.owner_of(path.rpartition("/")[0]) not in graph.retired
                and path not in graph.ties
            ):
                problems.append(f"{path!r} is not a leaf of this model")
        elif np.shape(value) != specs[path].shape:
            problems.append(f"{path!r} has shape {np.shape(value)}, expected {specs[path].shape}")
        elif (group == "buffers") != specs[path].is_buffer:
            problems.append(f"{path!r} does not belong in {group}")
    return problems


def check_fit(program: Program, state: ModelState, x: Any = None) -> None:
    """Raise on a state that does not fit, as far as `x` or the declared shapes can tell."""
    Reader(program.graph, check_state(state)).check_layers()
    shapes = [spec.shape for spec in program.inputs.specs.values()]
    if x is not None or all(shape is not None and None not in shape[1:] for shape in shapes):
        require_fit(program, state, x, "The state")


def require_fit(program: Program, state: ModelState, x: Any, what: object) -> None:
    if problems := mismatches(program, leaf_specs(program, x), state, complete=True):
        raise BadValueError(f"{what} does not fit this model:\n  " + "\n  ".join(problems))


def _draw(spec: Spec, key: Array, layer: Array, leaf: Array) -> Array:
    shape = spec.shape[::-1] if spec.transposed else spec.shape
    value = jnp.asarray(spec.init(folded(key, layer, leaf), shape, spec.dtype), spec.dtype)
    if value.shape != shape:
        raise BadValueError(f"The initializer gave shape {value.shape}, expected {shape}.")
    return value.T if spec.transposed else value


# One small program for each distinct leaf, so that equal blocks compile once.
_draw_compiled = jax.jit(_draw, static_argnums=0)


def draw_leaf(key: Array, path: str, shape: tuple[int, ...], init: Initializer) -> Array:
    """A float32 leaf, as `init` would make it."""
    spec = Spec(shape, init, False, np.dtype(np.float32))
    return _draw_compiled(spec, key, tag(path.rpartition("/")[0]), tag(path))


Placement = Callable[[str, tuple[int, ...]], Any]


def initialize(
    program: Program,
    specs: Specs,
    key: object,
    start: Any = None,
    placement: Placement | None = None,
) -> ModelState:
    """A state with the leaves of `start`, and new ones for the rest, each made where it belongs."""
    key = as_key(key)
    if isinstance(start, Mapping):
        start = ModelState(dict(start))
    start = ModelState() if start is None else check_state(start, "start")
    if problems := mismatches(program, specs, start, complete=False):
        raise BadValueError("start does not fit this model:\n  " + "\n  ".join(problems))
    kept, leaves = all_leaves(start), {}
    drawers: dict[Any, Any] = {None: _draw_compiled}
    for path, spec in specs.items():
        sharding = placement and placement(path, spec.shape)
        if path in kept:
            group, value = kept[path]
            leaves[path] = group, jnp.asarray(value) if sharding is None else put(value, sharding)
            continue
        if sharding not in drawers:
            drawers[sharding] = jax.jit(_draw, static_argnums=0, out_shardings=sharding)
        try:
            value = drawers[sharding](spec, key, tag(path.rpartition("/")[0]), tag(path))
        except (TypeError, ValueError) as error:
            raise BadValueError(
                f"Cannot initialize {path!r} with {spec.init!r}: {error}"
            ) from error
        leaves[path] = "buffers" if spec.is_buffer else "params", value
    return from_leaves(leaves, start.frozen_buffers)

"""Making a state: only the initializers of the leaves that are needed run."""

from collections.abc import Callable, Mapping
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.caching import jit
from nnkit.compiler.host import put
from nnkit.compiler.keys import as_key, folded, tag
from nnkit.compiler.programs import Program
from nnkit.compiler.shapes import Specs, leaf_specs
from nnkit.compiler.state import ModelState, all_leaves, check_state, from_leaves
from nnkit.compiler.stores import Reader
from nnkit.errors import BadValueError
from nnkit.graph.fingerprints import is_constant
from nnkit.graph.numbering import warn_of_numbering
from nnkit.weights.leaves import Spec


def mismatches(program: Program, specs: Specs, state: ModelState, complete: bool) -> list[str]:
    """All the ways in which a state does not fit the model."""
    graph = program.graph
    leaves = all_leaves(state)
    problems = [f"{path!r} is missing" for path in specs if complete and path not in leaves]
    for path, (group, value) in leaves.items():
        if path not in specs:
            retired = graph.owner_of(path.rpartition("/")[0]) in graph.retired
            if not retired and path not in graph.ties:
                problems.append(f"{path!r} is not a leaf of this model")
        elif np.shape(value) != specs[path].shape:
            problems.append(f"{path!r} has shape {np.shape(value)}, expected {specs[path].shape}")
        elif (group == "buffers") != specs[path].is_buffer:
            problems.append(f"{path!r} does not belong in {group}")
    return problems


def check_fit(program: Program, state: ModelState, x: object = None) -> None:
    """Raise on a state that does not fit, as far as `x` or the declared shapes can tell."""
    Reader(program.graph, check_state(state)).check_layers()
    shapes = [spec.shape for spec in program.inputs.specs.values()]
    if x is not None or all(shape is not None and None not in shape[1:] for shape in shapes):
        require_fit(program, state, x, "The state")


def require_fit(program: Program, state: ModelState, x: object, what: object) -> None:
    if problems := mismatches(program, leaf_specs(program, x), state, complete=True):
        raise BadValueError(f"{what} does not fit this model:\n  " + "\n  ".join(problems))


def check_names(program: Program, state: ModelState) -> None:
    """Warn if a state that was made elsewhere may reach other layers than it was made for."""
    warn_of_numbering(program.written, [*state.params, *state.frozen, *state.buffers])


Sharding = jax.sharding.Sharding | None
Placement = Callable[[str, tuple[int, ...]], Sharding]


def _draw(spec: Spec, sharding: Sharding, key: Array) -> Array:
    shape = spec.shape[::-1] if spec.transposed else spec.shape
    value = jnp.asarray(spec.init(key, shape, spec.dtype), spec.dtype)
    if value.shape != shape:
        raise BadValueError(f"The initializer gave shape {value.shape}, expected {shape}.")
    value = value.T if spec.transposed else value
    return value if sharding is None else jax.lax.with_sharding_constraint(value, sharding)


_draw_compiled = jax.jit(_draw, static_argnums=(0, 1))
_leaf_key = jax.jit(folded)  # apart from the draws, each of which would compile it again


def drawer() -> Callable[[Array, str, Spec, Sharding], Array]:
    """A function that makes leaves, with one small program for all that are alike."""
    # A user's initializer may read what has changed since the last state, so it is traced again.
    traced = cache(lambda spec, sharding: jit(partial(_draw, spec, sharding)))

    def draw(key: Array, path: str, spec: Spec, sharding: Sharding) -> Array:
        key = _leaf_key(key, tag(path.rpartition("/")[0]), tag(path))
        try:
            if is_constant(spec.init):
                return _draw_compiled(spec, sharding, key)
            return traced(spec, sharding)(key)
        except (TypeError, ValueError) as error:
            raise BadValueError(
                f"Cannot initialize {path!r} with {spec.init!r}: {error}"
            ) from error

    return draw


def initialize(
    program: Program,
    specs: Specs,
    key: object,
    start: object = None,
    placement: Placement | None = None,
) -> ModelState:
    """A state with the leaves of `start`, and new ones for the rest, each made where it belongs."""
    key = as_key(key)
    if isinstance(start, Mapping):
        start = ModelState(dict(start))
    start = ModelState() if start is None else check_state(start, "start")
    if problems := mismatches(program, specs, start, complete=False):
        raise BadValueError("start does not fit this model:\n  " + "\n  ".join(problems))
    check_names(program, start)
    kept = all_leaves(start)
    draw = drawer()
    leaves = {}
    for path, spec in specs.items():
        sharding = placement(path, spec.shape) if placement else None
        if path in kept:
            group, value = kept[path]
            leaves[path] = group, jnp.asarray(value) if sharding is None else put(value, sharding)
        else:
            leaves[path] = (
                "buffers" if spec.is_buffer else "params",
                draw(key, path, spec, sharding),
            )
    return from_leaves(leaves, start.frozen_buffers)

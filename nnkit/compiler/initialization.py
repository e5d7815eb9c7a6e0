"""Making a state: only the initializers of the leaves that are needed run."""

import math
import os
from collections.abc import Callable, Mapping
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.caching import jit
from nnkit.compiler.draws import draw_on_host
from nnkit.compiler.host import to_devices
from nnkit.compiler.keys import (
    as_key,
    derive_key,
    fold_on_host,
    host_words,
    key_from_words,
    stable_hash,
)
from nnkit.compiler.metadata import check_new_heads
from nnkit.compiler.programs import Program
from nnkit.compiler.shapes import Specs, leaf_specs
from nnkit.compiler.state import (
    ModelState,
    all_leaves,
    check_metadata,
    check_state,
    from_leaves,
    layers_of,
    with_metadata,
)
from nnkit.compiler.stores import Reader
from nnkit.errors import BadValueError, OutOfMemoryError
from nnkit.graph.fingerprints import is_constant
from nnkit.graph.weights import LeafSpec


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
    check_metadata(state, program.written)
    shapes = [spec.shape for spec in program.inputs.specs.values()]
    if x is not None or all(shape is not None and None not in shape[1:] for shape in shapes):
        require_fit(program, state, x, "The state")


def require_fit(program: Program, state: ModelState, x: object, what: object) -> None:
    if problems := mismatches(program, leaf_specs(program, x), state, complete=True):
        raise BadValueError(f"{what} does not fit this model:\n  " + "\n  ".join(problems))


_LARGE = 1 << 26  # bytes
Sharding = jax.sharding.Sharding | None
Placement = Callable[[str, tuple[int, ...]], Sharding]


def _draw(spec: LeafSpec, sharding: Sharding, key: Array) -> Array:
    shape = spec.shape[::-1] if spec.transposed else spec.shape
    value = jnp.asarray(spec.init(key, shape, spec.dtype), spec.dtype)
    if value.shape != shape:
        raise BadValueError(f"The initializer gave shape {value.shape}, expected {shape}.")
    value = value.T if spec.transposed else value
    return value if sharding is None else jax.lax.with_sharding_constraint(value, sharding)


_draw_compiled = jax.jit(_draw, static_argnums=(0, 1))
_leaf_key = jax.jit(derive_key)  # apart from the draws, each of which would compile it again


def device_memory(device: jax.Device) -> float:
    """Its memory in bytes, as far as that is known."""
    if device.platform == "cpu" and hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (device.memory_stats() or {}).get("bytes_limit", math.inf)


def _bytes(spec: LeafSpec, sharding: Sharding) -> int:
    """How much of a leaf one device holds."""
    shape = spec.shape if sharding is None else sharding.shard_shape(spec.shape)
    return math.prod(shape) * np.dtype(spec.dtype).itemsize


def check_memory(wanted: Mapping[str, tuple[LeafSpec, Sharding]]) -> None:
    """Raise on leaves that no device could hold: XLA would abort the process at their first use."""
    sizes = {path: _bytes(*leaf) for path, leaf in wanted.items()}
    probe = jax.device_put(0)
    if isinstance(probe, jax.core.Tracer):  # as under `jax.eval_shape`, which allocates nothing
        return
    if (total := sum(sizes.values())) > (capacity := device_memory(probe.device)):
        largest = max(sizes, key=sizes.__getitem__)
        raise OutOfMemoryError(
            f"The weights need {total / 1e9:,.1f} GB on a device that has {capacity / 1e9:,.1f} GB. "
            f"The largest is {largest!r}, of shape {wanted[largest][0].shape}. Check the sizes with "
            "nk.summary, or spread the weights with sharding=."
        )


def drawer() -> Callable[[Array, str, LeafSpec, Sharding], Array]:
    """A function that makes leaves, with one small program for all that are alike."""
    # A user's initializer may read what has changed since the last state, so it is traced again.
    traced = cache(lambda spec, sharding: jit(partial(_draw, spec, sharding)))

    def draw(key: Array, path: str, spec: LeafSpec, sharding: Sharding) -> Array:
        tags = stable_hash(path.rpartition("/")[0]), stable_hash(path)
        words = host_words(key) if sharding is None else None
        try:
            if words is None:
                key = _leaf_key(key, *tags)
            elif (values := draw_on_host(words := fold_on_host(words, *tags), spec)) is None:
                key = key_from_words(words)
            else:
                return jax.device_put(values)
            if is_constant(spec.init):
                leaf = _draw_compiled(spec, sharding, key)
            else:
                leaf = traced(spec, sharding)(key)
            # A failed allocation raises only where it is waited for.
            return jax.block_until_ready(leaf) if _bytes(spec, sharding) > _LARGE else leaf
        except (jax.errors.JaxRuntimeError, MemoryError) as error:
            if "memory" not in repr(error).lower():
                raise
            raise OutOfMemoryError(
                f"There is no memory left for {path!r}, of shape {spec.shape}: {error}"
            ) from error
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
    check_metadata(start, program.written)
    layers = {path.rpartition("/")[0] for path in specs}
    check_new_heads(start._metadata, program.written, layers_of(start), layers)
    kept = all_leaves(start)
    draw = drawer()
    leaves = {}
    placed = {
        path: (spec, placement(path, spec.shape) if placement else None)
        for path, spec in specs.items()
    }
    check_memory({path: leaf for path, leaf in placed.items() if path not in kept})
    for path, (spec, sharding) in placed.items():
        if path in kept:
            group, value = kept[path]
            leaves[path] = (
                group,
                jnp.asarray(value) if sharding is None else to_devices(value, sharding),
            )
        else:
            leaves[path] = (
                "buffers" if spec.is_buffer else "params",
                draw(key, path, spec, sharding),
            )
    return with_metadata(
        from_leaves(leaves, start.frozen_buffers, start._metadata), program.written
    )

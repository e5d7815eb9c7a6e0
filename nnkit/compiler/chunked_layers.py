"""Calling a layer on a chunk of a stream, in the way that the `StreamPlan` has laid down."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.compiler.causality import without_whole_outputs
from nnkit.compiler.chunks import CacheKind, Caches, Chunk, Rows, StreamedLayer, Write, where_rows
from nnkit.compiler.frames import Arguments, Call, Frame
from nnkit.graph.graph import Step


def call_on_chunk(frame: Frame, step: Step, arguments: Arguments, call: Call) -> object:
    """The observer of every chunk."""
    chunk = frame.chunk
    assert chunk is not None
    layer = chunk.plan.layers.get(frame.caller + step.name)
    if layer is None:
        return call(frame.without_chunk(), arguments)
    rows, length = chunk.positions.shape
    if step.traits.ids is not None and length == 1 and chunk.platform == "cpu":
        # Outside a branch, XLA would convert a whole table in half precision for one look-up.
        look_up = partial(call, frame, arguments)
        zeros = partial(jax.tree.map, jnp.zeros_like, jax.eval_shape(look_up))
        return jax.lax.cond(chunk.positions[0, 0] >= 0, look_up, zeros)
    if chunk.mask is not None and not layer.handles_padding:
        value = _position_by_position(frame, chunk, layer, arguments, call)
    elif (beams := rows // _shared_rows(chunk, layer)) > 1:
        value = _beams_as_positions(frame, chunk, layer, arguments, call, beams)
    else:
        value = call(frame, arguments)
    return without_whole_outputs(value, layer.output_axes)


def _position_by_position(
    frame: Frame, chunk: Chunk, layer: StreamedLayer, arguments: Arguments, call: Call
) -> object:
    """Keep padding from a layer that does not read `ctx.time_mask`: a row that has ended keeps its cache."""
    leaves, structure = jax.tree.flatten(arguments)
    assert chunk.mask is not None

    def run(caches: Caches, time: Array, is_dry_run: bool = False) -> tuple[object, Caches]:
        def cut(array: Array, axis: int | None) -> Array:
            return array if axis is None else jax.lax.dynamic_slice_in_dim(array, time, 1, axis)

        one = Chunk(chunk.plan, cut(chunk.positions, 1), None, chunk.max_length, caches, is_dry_run)
        inner = replace(frame.nested({}), chunk=one)
        value = call(inner, jax.tree.unflatten(structure, map(cut, leaves, layer.input_axes)))
        return value, caches | {path: write.value for path, write in inner.writes.items()}

    def step(caches: Caches, now: tuple[Array, Array]) -> tuple[Caches, object]:
        time, is_real = now
        value, updated = run(caches, time)
        return where_rows(is_real, updated, caches), value

    def joined(stack: Array, axis: int | None) -> Array:
        return stack if axis is None else stack.swapaxes(0, axis + 1)[0]

    times = jnp.arange(chunk.mask.shape[1], dtype=jnp.int32)
    stored = {path: chunk.load(path) for path in layer.caches if path in chunk.stored}
    caches = stored or run({}, times[0], is_dry_run=True)[1]
    caches, values = jax.lax.scan(step, caches, (times, chunk.mask.T))
    for path, cache in caches.items():
        if layer.caches[path] is not CacheKind.CONSTANT or path not in stored:
            frame.writes[path] = Write(cache)
    stacks, structure = jax.tree.flatten(values)
    return jax.tree.unflatten(structure, map(joined, stacks, layer.output_axes))


def _shared_rows(chunk: Chunk, layer: StreamedLayer) -> int:
    """The rows of a layer's caches if all are constant, and else those of the chunk."""
    caches = [chunk.stored.get(path) for path in layer.caches]
    arrays = jax.tree.leaves([cache for cache in caches if not isinstance(cache, Rows)])
    is_constant = set(layer.caches.values()) == {CacheKind.CONSTANT}
    has_one_time_axis = {*layer.input_axes, *layer.output_axes} <= {1, None}
    return len(arrays[0] if arrays and is_constant and has_one_time_axis else chunk.positions)


def _beams_as_positions(
    frame: Frame, chunk: Chunk, layer: StreamedLayer, arguments: Arguments, call: Call, beams: int
) -> object:
    """Let adjacent rows read one copy of a constant cache, as beams do in cross-attention.

    A causal layer that carries nothing from chunk to chunk is position-wise. So those rows can go
    through it as the positions of one row.
    """
    rows, length = chunk.positions.shape

    def folded(array: Array, axis: int | None) -> Array:
        if axis is None:
            return array[::beams] if array.shape[:1] == (rows,) else array
        return array.reshape(rows // beams, beams * length, *array.shape[2:])

    def unfolded(array: Array, axis: int | None) -> Array:
        return array if axis is None else array.reshape(rows, length, *array.shape[2:])

    mask = None if chunk.mask is None else folded(chunk.mask, 1)
    inner = replace(frame, chunk=replace(chunk, positions=folded(chunk.positions, 1), mask=mask))
    leaves, structure = jax.tree.flatten(arguments)
    value = call(inner, jax.tree.unflatten(structure, map(folded, leaves, layer.input_axes)))
    leaves, structure = jax.tree.flatten(value)
    return jax.tree.unflatten(structure, map(unfolded, leaves, layer.output_axes))

"""The observers that make the layers' caches and step through them. Both write them as notes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from nnkit.compiler.calls import blamed
from nnkit.compiler.context import LayerContext
from nnkit.compiler.frames import Arguments, Call, Frame, Notes
from nnkit.compiler.independence.positions import by_name
from nnkit.compiler.passes import on_cpu
from nnkit.graph.analysis import Step
from nnkit.graph.decoding import Cursor


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Bits:
    array: Array
    dtype: DTypeLike = field(metadata={"static": True})


class Stacked(NamedTuple):
    """The caches of a loop over layers, whose arrays have the turns ahead of the batch."""

    caches: object


def reads_a_source(step: Step) -> bool:
    return bool(step.traits.decoding and step.traits.decoding.source)


def reordered(caches: Notes, rows: Array) -> Notes:
    """The caches of these rows."""

    def reorder(cache: object) -> object:
        axis = int(isinstance(cache, Stacked))
        return jax.tree.map(lambda array: jnp.take(array, rows, axis, mode="clip"), cache)

    return {name: reorder(cache) for name, cache in caches.items()}


def packed(caches: Notes) -> Notes:
    """With bfloat16 as integers. To write into it, XLA's CPU backend converts a whole array twice."""

    def pack(array: Array) -> Array | _Bits:
        return _Bits(array.view(jnp.uint16), array.dtype) if array.dtype == jnp.bfloat16 else array

    return jax.tree.map(pack, caches)


def unpacked(caches: Notes) -> Notes:
    def unpack(leaf: Array | _Bits) -> Array:
        return leaf.array.view(leaf.dtype) if isinstance(leaf, _Bits) else leaf

    return jax.tree.map(unpack, caches, is_leaf=lambda leaf: isinstance(leaf, _Bits))


@dataclass(frozen=True)
class Start:
    """Watches the prompts. `timed` are the steps that depend on them."""

    timed: set[Step]
    cursor: Cursor

    def __call__(self, frame: Frame, step: Step, arguments: Arguments, call: Call) -> object:
        if step in self.timed and (decoding := step.traits.decoding):
            x, further = by_name(step, arguments)
            ctx = LayerContext(frame, step)
            frame.notes[step.name] = decoding.start(ctx, x, self.cursor, **further)
        return call(frame, arguments)


@dataclass(frozen=True)
class Advance:
    """Takes one token through the layers.

    A loop over layers only reads its stacked caches, and gives their `changes`, which are written
    after it. For a stack that is written within the loop, XLA makes a copy at every turn.
    """

    timed: set[Step]
    cursor: Cursor
    caches: Notes

    def __call__(self, frame: Frame, step: Step, arguments: Arguments, call: Call) -> object:
        if step in self.timed and step.traits.ids is not None and on_cpu():
            return _in_a_branch(partial(call, frame, arguments), self.cursor.position[0] >= 0)
        if step not in self.timed or not (decoding := step.traits.decoding):
            return call(frame, arguments)
        x, further = by_name(step, arguments)
        with blamed(step, [x, *further.values()]):
            ctx = LayerContext(frame, step)
            y, cache = decoding.step(ctx, x, self.caches[step.name], self.cursor, **further)
        if not decoding.source:
            frame.notes[step.name] = cache
        return y

    def of(self, steps: list[Step]) -> Notes:
        """The stacked caches of a loop's first iteration."""
        return {
            step.name: self.caches[step.name].caches for step in steps if step.name in self.caches
        }

    def _time_axes(self, steps: list[Step]) -> dict[str, int]:
        """Those of the caches that grow."""
        axes = {
            step.name: step.traits.decoding and step.traits.decoding.time_axis for step in steps
        }
        return {name: axis for name, axis in axes.items() if axis and name in self.caches}

    def _place(self, axis: int, array: Array) -> tuple[Array | slice, ...]:
        """The index of what a step writes."""
        rows = jnp.arange(len(array), dtype=self.cursor.position.dtype)
        return rows, *[slice(None)] * (axis - 1), self.cursor.slot(array.shape[axis])

    def _read(self, axis: int, array: Array) -> Array:
        place = array.at[self._place(axis, array)]
        return place.get(mode="promise_in_bounds", wrap_negative_indices=False)

    def _written(self, axis: int, array: Array, value: Array) -> Array:
        place = array.at[self._place(axis, array)]
        return place.set(value, mode="promise_in_bounds", wrap_negative_indices=False)

    def changes(self, steps: list[Step], caches: Notes) -> Notes:
        """What is new in the caches of one turn."""
        changes = dict(caches)
        for name, axis in self._time_axes(steps).items():
            changes[name] = jax.tree.map(partial(self._read, axis), caches[name])
        return changes

    def changed(self, steps: list[Step], changes: Notes) -> Notes:
        """The stacked caches, after the `changes` of all turns."""
        caches = dict(changes)
        for name, axis in self._time_axes(steps).items():
            write = jax.vmap(partial(self._written, axis))
            caches[name] = jax.tree.map(write, self.caches[name].caches, changes[name])
        return caches


def _in_a_branch(look_up: Callable[[], object], true: Array) -> object:
    """Or XLA would convert a whole table in half precision, ahead of the loop over tokens."""
    shapes = jax.eval_shape(look_up)
    return jax.lax.cond(true, look_up, lambda: jax.tree.map(jnp.zeros_like, shapes))

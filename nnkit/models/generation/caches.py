"""The observers that make the layers' caches and step through them. Both write them as notes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from nnkit.compiler.calls import blamed
from nnkit.compiler.context import LayerContext
from nnkit.compiler.frames import Arguments, Call, Frame, Notes
from nnkit.compiler.passes import on_cpu
from nnkit.graph.analysis import Step
from nnkit.graph.decoding import Cursor


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Bits:
    array: Array
    dtype: DTypeLike = field(metadata={"static": True})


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
            (x,) = jax.tree.leaves(arguments)
            frame.notes[step.name] = decoding.start(LayerContext(frame, step), x, self.cursor)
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
        (x,) = jax.tree.leaves(arguments)
        with blamed(step, [x]):
            ctx = LayerContext(frame, step)
            y, frame.notes[step.name] = decoding.step(ctx, x, self.caches[step.name], self.cursor)
        return y

    def of(self, steps: list[Step]) -> Notes:
        return {step.name: self.caches[step.name] for step in steps if step.name in self.caches}

    def _places(self, steps: list[Step]) -> dict[str, tuple[Array | slice, ...]]:
        """The index of what a step writes, for each cache that grows."""
        position = self.cursor.position
        rows = jnp.arange(len(position), dtype=position.dtype)
        places: dict[str, tuple[Array | slice, ...]] = {}
        for step in steps:
            axis = step.traits.decoding and step.traits.decoding.time_axis
            if axis and step.name in self.caches:
                places[step.name] = (rows, *[slice(None)] * (axis - 1), position)
        return places

    def changes(self, steps: list[Step], caches: Notes) -> Notes:
        """What is new in the caches of one turn."""
        changes = dict(caches)
        for name, place in self._places(steps).items():
            changes[name] = jax.tree.map(partial(_read, place), caches[name])
        return changes

    def changed(self, steps: list[Step], changes: Notes) -> Notes:
        """The stacked caches, after the `changes` of all turns."""
        caches = dict(changes)
        for name, place in self._places(steps).items():
            write = jax.vmap(partial(_written, place))
            caches[name] = jax.tree.map(write, self.caches[name], changes[name])
        return caches


def _in_a_branch(look_up: Callable[[], object], true: Array) -> object:
    """Or XLA would convert a whole table in half precision, ahead of the loop over tokens."""
    shapes = jax.eval_shape(look_up)
    return jax.lax.cond(true, look_up, lambda: jax.tree.map(jnp.zeros_like, shapes))


def _read(place: tuple[Array | slice, ...], array: Array) -> Array:
    return array.at[place].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _written(place: tuple[Array | slice, ...], array: Array, value: Array) -> Array:
    return array.at[place].set(value, mode="promise_in_bounds", wrap_negative_indices=False)

"""Running a long `nk.repeat` as a loop, so that one of its iterations is traced and compiled.

The loop's body has the names of the first iteration. In `predict` and in training, it scans over
stacks of the weights. A stream cannot afford to copy them for each token: there each product picks
its matrix where it lies, and it is the caches that are stacked.
"""

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.chunks import Write, packed
from nnkit.compiler.frames import Effects, Frame, LoopIteration, Results
from nnkit.compiler.planning import Plan, Region, entries_of, members
from nnkit.compiler.state import from_leaves
from nnkit.compiler.stores import Reader
from nnkit.functional.arrays import describe
from nnkit.functional.derivatives import with_reverse_rule
from nnkit.functional.kernels.matmul import OneOf, select_tree
from nnkit.graph.graph import Step
from nnkit.graph.weights import LeafSpec, Weight
from nnkit.weights.in_place import in_place
from nnkit.weights.low_rank import base_format
from nnkit.weights.normalized import Norm

Paths = dict[str, list[str]]  # for each leaf of the first iteration, its path in every one
Stacks = dict[str, Array]
Lists = dict[str, list[Array]]

MOST_COPIED = 1 << 22  # bytes of a stream's loop, or an eighth of its leaves if that is more


class _CannotRollError(Exception):
    """An iteration changes the shape or dtype of its input, or the loop would copy too much."""


def _unstack(count: int, _: None, stacks: Stacks) -> tuple[Lists]:
    # XLA compiles a kernel for each constant offset, and one for all offsets that it cannot know.
    # Two flips in a loop hide them from it.
    places = list(np.arange(count, dtype=np.uint32))
    places = jax.lax.fori_loop(0, 2, lambda _, before: [place ^ 1 for place in before], places)
    pick = partial(jax.lax.dynamic_index_in_dim, keepdims=False)
    return ({path: [pick(stack, at) for at in places] for path, stack in stacks.items()},)


def _stack(_: int, lists: Lists) -> Stacks:
    return {path: jnp.stack(leaves) for path, leaves in lists.items()}


_stack_trainable = with_reverse_rule(_stack, lambda *args: (_stack(*args), None), _unstack)


class _IterationStore(Reader):
    """The leaves of one iteration: `copies`, and `matrices` that stay where they lie."""

    def __init__(self, store: Reader, copies: Stacks, matrices: Mapping[str, OneOf]) -> None:
        leaves = {path: store.leaves[path] for path in matrices}
        leaves |= {path: (store.leaves[path][0], value) for path, value in copies.items()}
        super().__init__(store.graph, from_leaves(leaves, store.frozen_buffers))
        self._matrices = matrices
        self.copied = set(copies)  # a matrix joins them when its layer needs it as an array

    def weight(self, path: str, spec: LeafSpec, buffers: MutableMapping[str, Array]) -> Weight:
        weight = super().weight(path, spec, buffers)
        if path not in self._matrices:
            return weight
        return in_place(weight, self._matrices[path], lambda: self.copied.add(path))


def _from_stacks(
    store: Reader, lists: Lists, count: int
) -> tuple[Stacks, Callable[..., _IterationStore]]:
    """What the loop scans over, and the function from an iteration's number and slice to its store."""
    trained = {path: lists[path] for path in lists if store.leaves[path][0] == "params"}
    fixed = {path: lists[path] for path in lists if path not in trained}
    stacks = _stack_trainable(count, trained) | _stack(count, fixed)
    return stacks, lambda number, copies: _IterationStore(store, copies, {})


def _from_lists(
    store: Reader, lists: Lists, count: int
) -> tuple[Stacks, Callable[..., _IterationStore]]:
    """As `_from_stacks`, with nothing to scan over. One switch copies all the small leaves."""
    formats = store.graph.formats.items()
    copied = {path + suffix for path, format in formats for suffix in format.suffixes}
    copied |= {path for path, format in formats if isinstance(base_format(format), Norm)}
    matrices = {
        path: tuple(arrays)
        for path, arrays in lists.items()
        if arrays[0].ndim == 2 and path not in copied
    }
    small = [
        {path: lists[path][at] for path in lists if path not in matrices} for at in range(count)
    ]

    def iteration(number: Array, _: Stacks) -> _IterationStore:
        chosen = {path: OneOf(arrays, number) for path, arrays in matrices.items()}
        return _IterationStore(store, select_tree(number, small), chosen)

    return {}, iteration


def _copies_much(lists: Lists, copied: set[str]) -> bool:
    sizes = {path: arrays[0].nbytes * len(arrays) for path, arrays in lists.items()}
    # Four bits count as the floats that they stand for, or their steps alone would be too much.
    packed = sum(sizes[path] for path, arrays in lists.items() if arrays[0].dtype == np.uint32)
    total = sum(sizes.values()) + 7 * packed
    return sum(sizes[path] for path in copied) > max(MOST_COPIED, total // 8)


def _roll(
    frame: Frame,
    store: Reader,
    plans: list[Plan],
    paths: Paths,
    results: Results,
    limits_copies: bool,
) -> None:
    iterations = [members(body) for body in plans]
    entry = entries_of(iterations)[0]
    counterparts = {steps[0]: steps for steps in zip(*iterations, strict=True)}
    owners = {first.owner: [step.owner for step in steps] for first, steps in counterparts.items()}
    lists = {
        first: [frame.buffers.get(path, store.leaves[path][1]) for path in alike]
        for first, alike in paths.items()
    }
    source = _from_stacks if frame.stacks_weights else _from_lists
    stacks, store_of = source(store, lists, len(plans))
    chunk = frame.chunk

    def body(x: object, item: tuple[Array, Stacks]) -> tuple[object, Effects]:
        number = item[0]
        leaves = store_of(*item)
        inner = replace(
            frame.nested({}),
            store=leaves,
            iteration=LoopIteration(number, counterparts),
            chunk=chunk and replace(chunk, iteration=number),
        )
        y = inner.evaluate(plans[0], ChainMap({entry: x}, results))[iterations[0][-1]]
        if describe(y) != describe(x) or (limits_copies and _copies_much(lists, leaves.copied)):
            raise _CannotRollError
        store.adopt(leaves, paths, owners)
        writes = packed(inner.writes) if chunk and chunk.packs else inner.writes
        return y, inner.effects._replace(notes={}, writes=writes)

    items = jnp.arange(len(plans), dtype=jnp.int32), stacks
    results[iterations[-1][-1]], effects = jax.lax.scan(body, results[entry], items)
    buffers: Stacks = {}
    for first, stack in effects.buffers.items():
        buffers.update(zip(paths[first], stack, strict=True))
    # Caches are written only now: for a stack that is written within a loop, XLA copies all of it
    # at every iteration.
    writes = {}
    for path, write in jax.tree.map(lambda a: a.swapaxes(0, 1), effects.writes).items():
        stacked = replace(write, axis=write.axis + 1)
        writes[path] = Write(stacked.onto(chunk and chunk.stored.get(path)))
    frame.absorb(Effects(buffers, jax.tree.map(jnp.sum, effects.losses), {}, writes))


def _alike_paths(store: Reader, iterations: list[list[Step]]) -> Paths | None:
    """None unless all iterations have leaves of the same names, shapes, dtypes and formats."""

    def leaves(steps: list[Step]) -> dict[str, object]:
        traits: dict[str, object] = {}
        for place, step in enumerate(steps):
            for path in sorted(store.by_owner.get(step.owner, ())):
                group, value = store.leaves[path]
                frozen = store.is_frozen(path.rpartition("/")[0])
                format = store.graph.formats.get(path)
                name = path.removeprefix(step.owner)
                traits[path] = (place, name, group, value.shape, value.dtype, frozen, format)
        return traits

    each = list(map(leaves, iterations))
    if len({tuple(traits.values()) for traits in each}) > 1:
        return None
    return {paths[0]: list(paths) for paths in zip(*each, strict=True)}


def run_repeat(frame: Frame, region: Region, results: Results) -> None:
    """Run the iterations as a loop or, where that is not possible, one after the other."""
    plans = region.iterations()
    iterations = [members(body) for body in plans]
    store = frame.store
    # The layout of a stream's caches depends on the answer, so all its chunks keep to the first.
    rolled = frame.chunk.plan.rolled if frame.chunk else {}
    if (
        rolled.get(region.scope, True)
        and isinstance(store, Reader)
        and results[entries_of(iterations)[0]] is not None
        and (paths := _alike_paths(store, iterations)) is not None
    ):
        with suppress(_CannotRollError):
            limits_copies = not frame.stacks_weights and region.scope not in rolled
            _roll(frame, store, plans, paths, results, limits_copies)
            rolled[region.scope] = True
            return
    rolled[region.scope] = False
    frame.run(frame, region.body, results)

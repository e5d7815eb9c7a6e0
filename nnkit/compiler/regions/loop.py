"""A rolled repeat: a loop over stacked weights, whose body compiles once."""

from collections import ChainMap
from collections.abc import Hashable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.frames import Frame, Results, Turn
from nnkit.compiler.planning import Plan, Region, entries_of, members
from nnkit.compiler.regions.effects import Effects, absorb, apart, run_apart
from nnkit.compiler.state import from_leaves
from nnkit.compiler.stores import Reader
from nnkit.functional.arrays import describe
from nnkit.functional.derivatives import with_reverse_rule
from nnkit.graph.analysis import Step

Paths = dict[str, list[str]]  # for each leaf of the first iteration, its path in every one
Stacks = dict[str, Array]


class _UnevenError(Exception):
    """An iteration changes the shape or dtype of its input."""


def _unstacked(count: int, _: None, stacks: Stacks) -> tuple[dict[str, list[Array]]]:
    # XLA compiles a kernel for each constant offset, and one for all offsets that it cannot know.
    # Two flips in a loop hide them from it.
    places = list(np.arange(count, dtype=np.uint32))
    places = jax.lax.fori_loop(0, 2, lambda _, before: [place ^ 1 for place in before], places)
    pick = partial(jax.lax.dynamic_index_in_dim, keepdims=False)
    return ({path: [pick(stack, at) for at in places] for path, stack in stacks.items()},)


def _stack(_: int, lists: dict[str, list[Array]]) -> Stacks:
    return {path: jnp.stack(leaves) for path, leaves in lists.items()}


_stacked = with_reverse_rule(_stack, lambda *args: (_stack(*args), None), _unstacked)


def _leaves(store: Reader, steps: list[Step]) -> dict[str, Hashable]:
    """The paths of an iteration's leaves, each with all that must be alike in every iteration."""
    leaves: dict[str, Hashable] = {}
    for place, step in enumerate(steps):
        for path in sorted(store.by_owner.get(step.owner, ())):
            group, value = store.leaves[path]
            frozen = store.is_frozen(path.rpartition("/")[0])
            form = store.graph.forms.get(path)
            name = path.removeprefix(step.owner)
            leaves[path] = (place, name, group, value.shape, value.dtype, frozen, form)
    return leaves


def alike_paths(store: Reader, iterations: list[list[Step]]) -> Paths | None:
    leaves = [_leaves(store, steps) for steps in iterations]
    if len({tuple(iteration.values()) for iteration in leaves}) > 1:
        return None
    return {paths[0]: list(paths) for paths in zip(*leaves, strict=True)}


def _roll(frame: Frame, store: Reader, plans: list[Plan], paths: Paths, results: Results) -> None:
    iterations = [members(body) for body in plans]
    entry = entries_of(iterations)[0]
    twins = {steps[0]: steps for steps in zip(*iterations, strict=True)}
    owners = {first.owner: [step.owner for step in steps] for first, steps in twins.items()}
    trained: dict[str, list[Array]] = {}
    fixed: dict[str, list[Array]] = {}
    for first, alike in paths.items():
        lists = trained if store.leaves[first][0] == "params" else fixed
        lists[first] = [frame.buffers.get(path, store.leaves[path][1]) for path in alike]
    stacks = _stacked(len(plans), trained) | _stack(len(plans), fixed)

    def body(x: object, item: tuple[Array, Stacks]) -> tuple[object, Effects]:
        number, values = item
        leaves = {path: (store.leaves[path][0], value) for path, value in values.items()}
        reader = Reader(store.graph, from_leaves(leaves, store.state.frozen_buffers))
        inner = replace(apart(frame, {}), store=reader, turn=Turn(number, twins))
        done, effects = run_apart(inner, plans[0], ChainMap({entry: x}, results))
        y = done[iterations[0][-1]]
        if describe(y) != describe(x):
            raise _UnevenError
        store.adopt(reader, paths, owners)
        return y, effects

    items = jnp.arange(len(plans), dtype=jnp.int32), stacks
    results[iterations[-1][-1]], effects = jax.lax.scan(body, results[entry], items)
    buffers: Stacks = {}
    for first, stack in effects.buffers.items():
        buffers.update(zip(paths[first], stack, strict=True))
    absorb(frame, Effects(buffers, jax.tree.map(jnp.sum, effects.losses), {}))


def run_loop(frame: Frame, region: Region, results: Results) -> None:
    """Run the iterations as a loop or, where their leaves or values differ in shape, in turn."""
    plans = region.iterations()
    iterations = [members(body) for body in plans]
    store = frame.store
    if isinstance(store, Reader) and results[entries_of(iterations)[0]] is not None:
        try:
            if (paths := alike_paths(store, iterations)) is not None:
                return _roll(frame, store, plans, paths, results)
        except _UnevenError:
            pass
    return frame.run(frame, region.body, results)

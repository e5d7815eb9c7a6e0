"""Decoding a long repeat as a loop, so that one of its blocks is traced and compiled.

The caches are stacked, and the weights are not. Each turn copies its small leaves, and each product
picks its matrix where it lies.
"""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.compiler.frames import Frame, Notes, Results
from nnkit.compiler.planning import Plan, Region, entries_of, members
from nnkit.compiler.regions.effects import apart, run_apart
from nnkit.compiler.regions.loop import Paths, alike_paths
from nnkit.compiler.state import from_leaves
from nnkit.compiler.stores import Reader
from nnkit.functional.arrays import describe
from nnkit.functional.matrices import OneOf, picked
from nnkit.generation.caches import Advance, Stacked, packed, unpacked
from nnkit.graph.analysis import Step
from nnkit.graph.scopes import Construct
from nnkit.weights.leaves import Spec
from nnkit.weights.turns import in_turn
from nnkit.weights.weight import Weight

FEWEST_ITERATIONS = 4
MOST_COPIED = 1 << 22  # bytes, or an eighth of the loop's leaves if that is more


class _UnevenError(Exception):
    """An iteration changes the shape or dtype of its input."""


class _Turn(Reader):
    """The leaves of one turn, under the names of the first iteration."""

    matrices: Mapping[str, OneOf]

    def weight(self, path: str, spec: Spec, buffers: MutableMapping[str, Array]) -> Weight:
        weight = super().weight(path, spec, buffers)
        return in_turn(weight, self.matrices[path]) if path in self.matrices else weight


def _matrices(store: Reader, steps: list[Step]) -> set[str]:
    """The leaves that these layers only multiply by."""
    layers = [step for step in steps if step.traits.ids is None]
    paths = {f"{step.owner}/{leaf}" for step in layers for leaf in step.traits.matrices}
    return {path for path in paths & store.leaves.keys() if store.leaves[path][1].ndim == 2}


def _copies_little(store: Reader, paths: Paths, steps: list[Step]) -> bool:
    sizes = {first: store.leaves[first][1].nbytes * len(alike) for first, alike in paths.items()}
    copies = sum(sizes[path] for path in sizes.keys() - _matrices(store, steps))
    return copies <= max(MOST_COPIED, sum(sizes.values()) // 8)


def _roll(frame: Frame, store: Reader, plans: list[Plan], paths: Paths, results: Results) -> None:
    iterations = [members(body) for body in plans]
    entry = entries_of(iterations)[0]
    twins = zip(*iterations, strict=True)
    owners = {steps[0].owner: [step.owner for step in steps] for steps in twins}
    arrays = {first: [store.leaves[path][1] for path in alike] for first, alike in paths.items()}
    matrices = _matrices(store, iterations[0])
    others = [path for path in paths if path not in matrices]
    options = [{path: arrays[path][at] for path in others} for at in range(len(plans))]
    advance = frame.observer if isinstance(frame.observer, Advance) else None

    def turn(x: object, item: tuple[Array, Notes]) -> tuple[object, Notes]:
        number, caches = item
        leaves = {path: store.leaves[path] for path in paths}
        leaves |= {path: (leaves[path][0], leaf) for path, leaf in picked(number, options).items()}
        reader = _Turn(store.graph, from_leaves(leaves, store.frozen_buffers))
        reader.matrices = {path: OneOf(tuple(arrays[path]), number) for path in matrices}
        observer = replace(advance, caches=unpacked(caches)) if advance else frame.observer
        inner = replace(apart(frame, {}), store=reader, observer=observer)
        done, effects = run_apart(inner, plans[0], ChainMap({entry: x}, results))
        y = done[iterations[0][-1]]
        if describe(y) != describe(x):
            raise _UnevenError
        store.adopt(reader, paths, owners)
        notes = packed(effects.notes)
        return y, advance.changes(iterations[0], notes) if advance else notes

    items = jnp.arange(len(plans), dtype=jnp.int32), advance.of(iterations[0]) if advance else {}
    results[iterations[-1][-1]], notes = jax.lax.scan(turn, results[entry], items)
    notes = advance.changed(iterations[0], notes) if advance else notes
    frame.notes.update({name: Stacked(caches) for name, caches in notes.items()})


def _run_loop(frame: Frame, store: Reader, region: Region, results: Results) -> None:
    plans = region.iterations()
    iterations = [members(body) for body in plans]
    paths = alike_paths(store, iterations)
    present = results[entries_of(iterations)[0]] is not None
    try:
        if present and paths is not None and _copies_little(store, paths, iterations[0]):
            return _roll(frame, store, plans, paths, results)
    except _UnevenError:
        pass
    return frame.run(frame, region.body, results)


def run_rolled(frame: Frame, store: Reader, body: Plan, results: Results) -> None:
    """Run a plan. A loop's caches go by the names of its first iteration."""
    for unit in body:
        if isinstance(unit, Region) and unit.scope.construct is Construct.LOOP:
            _run_loop(frame, store, unit, results)
        else:
            frame.run(frame, [unit], results)

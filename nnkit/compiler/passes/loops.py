"""A long `repeat` as a loop over stacked weights, so that its body compiles once."""

from collections import ChainMap, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.evaluation import Effects, Values, absorb, run_apart, run_plan
from nnkit.compiler.frames import Frame
from nnkit.compiler.planning import Plan, Region, members, plan, readers_of
from nnkit.compiler.state import from_leaves
from nnkit.compiler.stores import Reader
from nnkit.functional.arrays import describe
from nnkit.functional.derivatives import with_reverse_rule
from nnkit.graph.analysis import Graph, Step
from nnkit.graph.fingerprints import fingerprint
from nnkit.graph.primitives import INPUT
from nnkit.graph.scopes import Scope, lineage

# A loop's steps are slower than unrolled ones, so a short repeat is better left as it is.
FEWEST_ITERATIONS = 16


class _UnevenError(Exception):
    """An iteration changes the shape or dtype of its input."""


def _unstacked(count: int, _: None, stacks: dict[str, Array]) -> tuple[dict[str, list[Array]]]:
    # XLA compiles a kernel for each constant offset, and one for all offsets that it cannot know.
    # Two flips in a loop hide them from it.
    places = list(np.arange(count, dtype=np.uint32))
    places = jax.lax.fori_loop(0, 2, lambda _, own: [place ^ 1 for place in own], places)
    pick = partial(jax.lax.dynamic_index_in_dim, keepdims=False)
    return ({path: [pick(stack, at) for at in places] for path, stack in stacks.items()},)


def _stack(_: int, lists: dict[str, list[Array]]) -> dict[str, Array]:
    return {path: jnp.stack(leaves) for path, leaves in lists.items()}


_stacked = with_reverse_rule(_stack, lambda *args: (_stack(*args), None), _unstacked)


@dataclass(frozen=True, eq=False)
class Loop(Region):
    """`body` is the first iteration of `iterations`, each of which lists its steps alike."""

    iterations: list[Plan]
    entry: Step

    def run(self, frame: Frame, values: Values) -> None:
        try:
            if (leaves := self._leaves(frame)) is not None and values[self.entry] is not None:
                return self._loop(frame, values, leaves)
        except _UnevenError:
            pass
        return run_plan(frame, [unit for own in self.iterations for unit in own], values)

    def _leaves(self, frame: Frame) -> dict[str, list[str]] | None:
        """For each leaf of the first iteration, its path in every one, if all are alike."""
        store = frame.store
        if not isinstance(store, Reader):
            return None
        found = []
        for iteration in self.iterations:
            paths, forms = [], []
            for place, step in enumerate(members(iteration)):
                for path in sorted(store.by_owner.get(step.owner, ())):
                    group, value = store.leaves[path]
                    frozen = store.is_frozen(path.rpartition("/")[0])
                    paths.append(path)
                    forms.append(
                        (
                            place,
                            path[len(step.owner) :],
                            group,
                            value.shape,
                            value.dtype,
                            frozen,
                            store.graph.forms.get(path),
                        )
                    )
            found.append((paths, forms))
        if any(forms != found[0][1] for _, forms in found):
            return None
        return {own[0]: list(own) for own in zip(*(paths for paths, _ in found), strict=True)}

    def _loop(self, frame: Frame, values: Values, leaves: dict[str, list[str]]) -> None:
        store, rows = frame.store, [members(own) for own in self.iterations]
        assert isinstance(store, Reader)
        twins = {own[0]: own for own in zip(*rows, strict=True)}
        lists = {
            first: [frame.buffers.get(path, store.leaves[path][1]) for path in paths]
            for first, paths in leaves.items()
        }
        trained = {
            first: lists.pop(first) for first in leaves if store.leaves[first][0] == "params"
        }
        stacked = _stacked(len(rows), trained) | _stack(len(rows), lists)

        def watch(step: Step, value: Any) -> None:
            for twin in twins.get(step, [step]) if frame.watch else ():
                frame.watch(twin, value)  # type: ignore[misc]

        def body(x: Any, item: tuple[Array, dict[str, Array]]) -> tuple[Any, Any]:
            own = {path: (store.leaves[path][0], value) for path, value in item[1].items()}
            inner = Reader(store.graph, from_leaves(own, store.state.frozen_buffers))
            given = ChainMap({self.entry: x}, values)
            changes = {"store": inner, "iteration": (item[0], twins), "watch": watch}
            done, effects = run_apart(frame, self.body, given, {}, **changes)
            if describe(done[rows[0][-1]]) != describe(x):
                raise _UnevenError
            store.adopt(
                inner, leaves, {step.owner: [t.owner for t in twins[step]] for step in twins}
            )
            return done[rows[0][-1]], effects

        items = jnp.arange(len(rows), dtype=jnp.int32), stacked
        values[rows[-1][-1]], (buffers, losses, _) = jax.lax.scan(body, values[self.entry], items)
        updated = {
            path: a[i] for first, a in buffers.items() for i, path in enumerate(leaves[first])
        }
        absorb(frame, Effects(updated, jax.tree.map(jnp.sum, losses), {}))


def _form(steps: list[Step], entry: Step, depth: int) -> Hashable:
    """Equal for iterations that compute the same function of their entry."""
    places: dict[Step, Any] = {entry: "entry"} | {step: i for i, step in enumerate(steps)}
    scopes: dict[Scope, int] = {}
    return tuple(
        (
            fingerprint(step.layer),
            step.node.wiring,
            tuple(places.get(source, source) for source in step.sources),
            tuple(
                (s.kind, scopes.setdefault(s, len(scopes)))
                for s in lineage(step.node.scope)[depth:]
            ),
        )
        for step in steps
    )


def _loop(
    graph: Graph, iterations: list[Plan], depth: int, readers: dict[Step, Any]
) -> Loop | None:
    rows = [members(own) for own in iterations]
    steps = [step for row in rows for step in row]
    inside, owners = set(steps), {step.owner for step in steps}
    tied = {
        graph.owner_of(path.rpartition("/")[0])
        for view, tie in graph.ties.items()
        for path in (view, tie.target)
    }
    if len({len(row) for row in rows}) > 1 or owners & tied:
        return None
    homes: dict[str, set[int | None]] = defaultdict(set)
    numbers = {step: number for number, row in enumerate(rows) for step in row}
    for step in graph.steps:
        homes[step.owner].add(numbers.get(step))
    pairs = zip(rows[0], rows[1], strict=True)
    entries = [
        a
        for first, second in pairs
        for a, b in zip(first.sources, second.sources, strict=False)
        if b is rows[0][-1]
    ]
    if not entries or any(len(homes[owner]) > 1 for owner in owners):
        return None
    ends = [entries[0], *(row[-1] for row in rows)]
    if len({_form(row, entry, depth) for row, entry in zip(rows, ends, strict=False)}) > 1:
        return None
    if any(not inside.issuperset(readers[step]) for step in steps[:-1]):
        return None
    sources = dict.fromkeys(s for step in steps for s in step.sources if s not in inside)
    return Loop("loop", iterations[0], steps, tuple(sources), steps[-1:], iterations, entries[0])


def rolled(graph: Graph) -> Plan:
    """The graph's plan, with its outermost long repeats as loops where their iterations are alike."""
    body, readers = plan(graph), readers_of(graph)
    repeats: dict[Scope, dict[Scope, Plan]] = defaultdict(lambda: defaultdict(list))
    for unit in body:
        chains = [lineage(step.node.scope) for step in members([unit]) if step.kind != INPUT]
        for scopes in zip(*chains, strict=False):
            if len(set(scopes)) == 1 and scopes[0].kind == "iteration" and scopes[0].parent:
                repeats[scopes[0].parent][scopes[0]].append(unit)
    taken: dict[Any, Loop] = {}
    for scope, iterations in repeats.items():
        units = [unit for own in iterations.values() for unit in own]
        if len(iterations) < FEWEST_ITERATIONS or not taken.keys().isdisjoint(units):
            continue
        if loop := _loop(graph, list(iterations.values()), len(lineage(scope)) + 1, readers):
            taken.update(dict.fromkeys(units, loop))
    # Nothing outside reads a loop before its last step, so the loop can take that step's place.
    return [
        taken.get(unit, unit)
        for unit in body
        if unit not in taken or unit is taken[unit].iterations[-1][-1]
    ]

"""A model in two stages: what its other inputs decide, once, and what each token needs."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from jax import Array

from nnkit.compiler.evaluation import run_plan
from nnkit.compiler.frames import Frame, Notes, Observer, Results
from nnkit.compiler.independence.layers import dependents
from nnkit.compiler.inputs import Inputs
from nnkit.compiler.planning import Plan, Region, members, plan
from nnkit.compiler.stores import Reader
from nnkit.generation.rolling import run_rolled
from nnkit.graph.analysis import Graph, Step
from nnkit.graph.scopes import Construct

Held = dict[str, Any]  # what the second stage reads of the first, by step

_OPENED = (Construct.LOOP, Construct.REMAT)  # their bodies give the same results without them


def _opened(body: Plan, first: set[Step], second: set[Step]) -> Iterator[Step | Region]:
    """The units of a plan, without the loops and remats that have steps of both stages."""
    for unit in body:
        steps = members([unit])
        in_both = not (first.isdisjoint(steps) or second.isdisjoint(steps))
        if in_both and isinstance(unit, Region) and unit.scope.construct in _OPENED:
            yield from _opened(unit.body, first, second)
        else:
            yield unit


class Stages:
    """`timed` are the steps that depend on the tokens. Those that depend on no input run in both."""

    def __init__(self, graph: Graph, tokens: str, others: Collection[str]) -> None:
        self.graph = graph
        self.timed = dependents(graph, {tokens})
        self._tokens = tokens
        self._specs = Inputs(graph).specs
        given = dependents(graph, set(others)) - self.timed
        units = list(_opened(plan(graph), given, self.timed))
        self._first = [unit for unit in units if self.timed.isdisjoint(members([unit]))]
        early = [unit for unit in self._first if not given.isdisjoint(members([unit]))]
        done = set(members(early))
        self._second = [unit for unit in units if done.isdisjoint(members([unit]))]
        read = {source for unit in self._second for source in unit.sources}
        self._held = done & {*read, *graph.outputs}

    def _frame(self, store: Reader, observer: Observer | None) -> Frame:
        return Frame(store, run_plan, store.dtype or np.float32, training=False, observer=observer)

    def once(self, store: Reader, inputs: Mapping[str, Array]) -> Held:
        frame = self._frame(store, None)
        results: Results = dict.fromkeys(self.graph.inputs.values())
        for name, array in inputs.items():
            results[self.graph.inputs[name]] = self._specs[name].cast(array, frame.dtype, False)
        run_rolled(frame, store, self._first if inputs else [], results)
        return {step.name: results[step] for step in self._held}

    def run(
        self, store: Reader, ids: Array, held: Held, observer: Observer | None
    ) -> tuple[object, Notes]:
        """The output and the observer's notes. The length that the input declares does not apply."""
        frame = self._frame(store, observer)
        tokens = self._specs[self._tokens]
        results: Results = dict.fromkeys(self.graph.inputs.values())
        results[tokens.step] = ids.astype(tokens.dtype or frame.dtype)
        results.update({step: held[step.name] for step in self._held})
        run_rolled(frame, store, self._second, results)
        return results[self.graph.outputs[0]], frame.notes

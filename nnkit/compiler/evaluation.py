"""The evaluator: it traces a plan, for `init`, `predict`, training, debugging and decoding alike."""

from collections.abc import Mapping
from typing import Any

import jax

from nnkit.compiler.calls import call_step, given
from nnkit.compiler.frames import Arguments, Frame, Results
from nnkit.compiler.planning import Plan, Region
from nnkit.compiler.regions.cond import run_cond
from nnkit.compiler.regions.loop import run_loop
from nnkit.compiler.regions.remat import run_remat
from nnkit.compiler.regions.scan import run_scan
from nnkit.graph.analysis import Graph
from nnkit.graph.scopes import Construct
from nnkit.graph.traits import Role

_RUNNERS = {
    Construct.REMAT: run_remat,
    Construct.COND: run_cond,
    Construct.SCAN: run_scan,
    Construct.LOOP: run_loop,
}


def run_plan(frame: Frame, body: Plan, results: Results) -> None:
    """Add the value of each step to `results`. Control steps are left to their region."""
    for unit in body:
        if isinstance(unit, Region):
            _RUNNERS[unit.scope.construct](frame, unit, results)
        elif unit.traits.role is Role.LAYER:
            results[unit] = call_step(frame, unit, Arguments.of(unit, results))


def run_graph(frame: Frame, graph: Graph, body: Plan, inputs: Mapping[str, object]) -> Any:
    """The outputs of a graph, from its plan and its inputs by name."""
    results: Results = {
        step: given(frame, step, inputs.get(name)) for name, step in graph.inputs.items()
    }
    run_plan(frame, body, results)
    return jax.tree.unflatten(graph.structure, [results[step] for step in graph.outputs])

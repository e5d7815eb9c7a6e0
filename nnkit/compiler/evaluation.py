"""The evaluator: it traces a plan, for `init`, `predict`, training, debugging and streams alike."""

from collections.abc import Mapping
from typing import Any

import jax

from nnkit.compiler.context import call_step, given
from nnkit.compiler.control_flow import run_cond, run_remat, run_scan, values_of
from nnkit.compiler.frames import Arguments, Frame, Results
from nnkit.compiler.planning import Plan, Region
from nnkit.compiler.rolled_repeat import run_repeat
from nnkit.graph.graph import Graph, Step
from nnkit.graph.scopes import Construct
from nnkit.graph.traits import Role

_RUNNERS = {
    Construct.REMAT: run_remat,
    Construct.COND: run_cond,
    Construct.SCAN: run_scan,
    Construct.LOOP: run_repeat,
}


def run_graph(frame: Frame, graph: Graph, body: Plan, inputs: Mapping[str, object]) -> Any:
    """The outputs of a graph, from its plan and its inputs by name."""
    results: Results = {
        step: given(frame, step, inputs.get(name)) for name, step in graph.inputs.items()
    }
    run_plan(frame, body, results)
    return jax.tree.unflatten(graph.structure, [results[step] for step in graph.outputs])


def run_plan(frame: Frame, body: Plan, results: Results) -> None:
    """Add the value of each step to `results`. Control steps are left to their region."""
    for unit in body:
        if isinstance(unit, Step):
            if unit.traits.role is Role.LAYER:
                results[unit] = call_step(frame, unit, Arguments.of(unit, results))
        elif frame.chunk and unit.scope.construct in (Construct.SCAN, Construct.COND):
            _run_as_layer(frame, unit, results)
        else:
            _RUNNERS[unit.scope.construct](frame, unit, results)


def _run_as_layer(frame: Frame, region: Region, results: Results) -> None:
    """Show a stream's observer a scan or a branch as one layer.

    Its positional arguments are what it steps through, and its named ones what it reads whole.
    """
    (end,) = region.results
    whole = region.sources_read_whole()
    stepped = [source for source in region.sources if source not in whole]

    def call(frame: Frame, arguments: Arguments) -> object:
        values = [*arguments.args, *arguments.named["whole"]]
        inner = dict(zip([*stepped, *whole], values, strict=True))
        _RUNNERS[region.scope.construct](frame, region, inner)
        return inner[end]

    assert frame.observer
    arguments = Arguments(tuple(values_of(stepped, results)), {"whole": values_of(whole, results)})
    results[end] = frame.observer(frame, end, arguments, call)

"""Grouping a graph's steps into the regions that run under one JAX transformation."""

from dataclasses import dataclass

from nnkit.errors import BadValueError
from nnkit.graph.analysis import Graph, Step
from nnkit.graph.primitives import COND, CONTROL_KINDS, SCAN, SCAN_CARRY, SCAN_ITEM
from nnkit.graph.scopes import Scope, lineage
from nnkit.graph.traversal import postorder

# The kinds of scope that make a region, each with the control steps that it must hold.
REGIONS = {"remat": [], "branch": [], "cond": [COND], "scan": sorted([SCAN, SCAN_CARRY, SCAN_ITEM])}


@dataclass(frozen=True, eq=False)
class Region:
    kind: str
    body: list["Step | Region"]
    steps: list[Step]  # those of nested regions too
    sources: tuple[Step, ...]  # the steps outside that it reads
    results: list[Step]  # its steps that are read outside

    def control(self, kind: str) -> Step:
        return next(unit for unit in self.body if isinstance(unit, Step) and unit.kind == kind)


Plan = list[Step | Region]


def members(body: Plan) -> list[Step]:
    return [step for unit in body for step in (unit.steps if isinstance(unit, Region) else [unit])]


def readers_of(graph: Graph) -> dict[Step, list[Step | None]]:
    """The steps that read each step. None stands for the model's output."""
    readers: dict[Step, list[Step | None]] = {step: [] for step in graph.steps}
    for step in graph.steps:
        for source in step.sources:
            readers[source].append(step)
    for step in graph.outputs:
        readers[step].append(None)
    return readers


def _check(kind: str | None, body: Plan, results: list[Step]) -> None:
    control = [unit for unit in body if isinstance(unit, Step) and unit.kind in CONTROL_KINDS]
    for step in results if kind in ("scan", "cond") else ():
        if step not in control or step.kind not in (SCAN, COND):
            raise BadValueError(
                f"Layer {step} lives inside nk.{kind}, so its value cannot be used outside it."
            )
    if sorted(step.kind for step in control) != (REGIONS[kind] if kind else []):
        raise BadValueError("A loop or branch of the model has lost one of its control layers.")


def plan(graph: Graph) -> Plan:
    """The steps and regions of a graph, in an order in which they can run."""
    paths = {
        step: [scope for scope in lineage(step.node.scope) if scope.kind in REGIONS]
        for step in graph.steps
    }
    readers = readers_of(graph)

    def region(scope: Scope, steps: list[Step], depth: int) -> Region:
        inside = set(steps)
        sources = dict.fromkeys(s for step in steps for s in step.sources if s not in inside)
        results = [step for step in steps if not inside.issuperset(readers[step])]
        body = arrange(steps, depth + 1)
        _check(scope.kind, body, results)
        return Region(scope.kind, body, steps, tuple(sources), results)

    def arrange(steps: list[Step], depth: int) -> Plan:
        groups: dict[Scope, list[Step]] = {}
        for step in steps:
            if len(paths[step]) > depth:
                groups.setdefault(paths[step][depth], []).append(step)
        units: dict[Step, Step | Region] = {step: step for step in steps}
        last = {}
        for scope, members in groups.items():
            units.update(dict.fromkeys(members, region(scope, members, depth)))
            last[units[members[-1]]] = members[-1]
        roots = [units[step] for step in steps if last.get(units[step], step) is step]
        order = postorder(roots, lambda unit: [units[s] for s in unit.sources if s in units])
        places = {unit: place for place, unit in enumerate(order)}
        if any(
            places[units[s]] > places[unit] for unit in order for s in unit.sources if s in units
        ):
            raise BadValueError(
                "A value leaves a loop, branch or remat of the model and re-enters it."
            )
        return order

    body = arrange(graph.steps, 0)
    _check(None, body, [])
    return body

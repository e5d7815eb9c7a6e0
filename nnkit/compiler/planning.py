"""Grouping a graph's steps into the regions that run under one JAX transformation."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import jax

from nnkit.errors import BadValueError
from nnkit.graph.graph import Graph, Step
from nnkit.graph.scopes import Construct, Scope, lineage
from nnkit.graph.traits import Role
from nnkit.graph.traversal import postorder

# The scopes that make a region, each with the control steps that it must hold. Only the last
# of these may be read from outside.
_CONTROLS: dict[Construct, list[Role]] = {
    Construct.REMAT: [],
    Construct.BRANCH: [],
    Construct.LOOP: [],
    Construct.COND: [Role.COND_END],
    Construct.SCAN: [Role.SCAN_ITEM, Role.SCAN_CARRY, Role.SCAN_END],
}


@dataclass(frozen=True, eq=False)
class Region:
    scope: Scope
    body: list["Step | Region"]
    steps: list[Step]  # those of nested regions too
    sources: tuple[Step, ...]  # the steps outside that it reads
    results: list[Step]  # its steps that are read outside

    def control(self, role: Role) -> Step:
        steps = (unit for unit in self.body if isinstance(unit, Step))
        return next(step for step in steps if step.traits.role is role)

    def sources_read_whole(self) -> list[Step]:
        """Its sources, but for those of which a scan reads one position at a time."""

        def read_whole(step: Step) -> object:
            args, named = step.arguments
            if step in self.body and step.traits.role in (Role.SCAN_ITEM, Role.SCAN_CARRY):
                return named  # the initial state
            return args if step in self.body and step.traits.role is Role.SCAN_END else step.sources

        read = set(jax.tree.leaves([read_whole(step) for step in self.steps]))
        return [source for source in self.sources if source in read]

    def iterations(self) -> list["Plan"]:
        return iterations_of(self.scope, self.body)


Plan = list[Step | Region]


def members(body: Plan) -> list[Step]:
    return [step for unit in body for step in (unit.steps if isinstance(unit, Region) else [unit])]


def iterations_of(repeat: Scope, body: Plan) -> list[Plan]:
    """The units of a repeat, by the iteration that each lies in."""
    depth = len(lineage(repeat))
    iterations: dict[Scope, Plan] = defaultdict(list)
    for unit in body:
        iterations[lineage(members([unit])[0].node.scope)[depth]].append(unit)
    return list(iterations.values())


def entries_of(iterations: list[list[Step]]) -> list[Step]:
    """What the first iteration reads where the second reads the first's result."""
    entries = []
    for first, second in zip(*iterations[:2], strict=True):
        pairs = zip(first.sources, second.sources, strict=False)
        entries += [source for source, later in pairs if later is iterations[0][-1]]
    return entries


def _check_controls(body: Plan, roles: list[Role]) -> None:
    held = [unit.traits.role for unit in body if isinstance(unit, Step) and unit.is_control]
    if Counter(held) != Counter(roles):
        raise BadValueError("A loop or branch of the model has lost one of its control layers.")


def _check(region: Region) -> None:
    construct = region.scope.construct
    roles = _CONTROLS[construct]
    for step in region.results if roles else ():
        if step not in region.body or step.traits.role is not roles[-1]:
            raise BadValueError(
                f"Layer {step} lives inside nk.{construct.value}, so its value cannot be used "
                "outside it."
            )
    _check_controls(region.body, roles)


def plan(graph: Graph) -> Plan:
    """The steps and regions of a graph, in an order in which they can run."""
    paths = {
        step: [scope for scope in lineage(step.node.scope) if scope.construct in _CONTROLS]
        for step in graph.steps
    }

    def region(scope: Scope, steps: list[Step], depth: int) -> Region:
        inside = set(steps)
        sources = dict.fromkeys(s for step in steps for s in step.sources if s not in inside)
        results = [step for step in steps if not inside.issuperset(graph.readers[step])]
        made = Region(scope, arrange(steps, depth + 1), steps, tuple(sources), results)
        _check(made)
        return made

    def arrange(steps: list[Step], depth: int) -> Plan:
        groups: dict[Scope, list[Step]] = defaultdict(list)
        for step in steps:
            if len(paths[step]) > depth:
                groups[paths[step][depth]].append(step)
        units: dict[Step, Step | Region] = {step: step for step in steps}
        for scope, group in groups.items():
            units.update(dict.fromkeys(group, region(scope, group, depth)))

        def needs(unit: Step | Region) -> Plan:
            return [units[source] for source in unit.sources if source in units]

        # A region takes the place of its last step.
        roots = [unit for step, unit in units.items() if unit is step or _ends(unit, step)]
        order = postorder(roots, needs)
        places = {unit: place for place, unit in enumerate(order)}
        if any(places[needed] > places[unit] for unit in order for needed in needs(unit)):
            raise BadValueError(
                "A value leaves a loop, branch or remat of the model and re-enters it."
            )
        return order

    body = arrange(graph.steps, 0)
    _check_controls(body, [])
    return body


def _ends(unit: Step | Region, step: Step) -> bool:
    return isinstance(unit, Region) and unit.steps[-1] is step

"""Marking the long repeats that can run as loops."""

from collections import Counter, defaultdict
from collections.abc import Hashable

from nnkit.compiler.planning import Plan, entries_of, iterations_of, members, plan
from nnkit.graph.fingerprints import fingerprint
from nnkit.graph.graph import Graph, Step
from nnkit.graph.naming import scope_signature
from nnkit.graph.scopes import Construct, Scope, lineage
from nnkit.graph.surgery import copy_model

# A loop's steps are slower than unrolled ones, so a short repeat is better left as it is.
FEWEST_ITERATIONS = 16


def _computation(steps: list[Step], entry: Step, depth: int) -> Hashable:
    """Equal for iterations that compute the same function of their entry."""
    places = {step: place for place, step in enumerate([entry, *steps])}
    scopes: dict[Scope, int] = {}
    return tuple(
        (
            fingerprint(step.layer),
            step.node.wiring,
            tuple(places.get(source, source) for source in step.sources),
            scope_signature(lineage(step.node.scope)[depth:], scopes),
        )
        for step in steps
    )


def _keep_weights_apart(graph: Graph, iterations: list[list[Step]]) -> bool:
    """Whether each weight of an iteration is used in that iteration alone."""
    paths = [*graph.ties, *(tie.target for tie in graph.ties.values())]
    tied = {graph.owner_of(path.rpartition("/")[0]) for path in paths}
    uses = Counter(step.owner for step in graph.steps)
    for steps in iterations:
        inside = Counter(step.owner for step in steps)
        if any(owner in tied or count < uses[owner] for owner, count in inside.items()):
            return False
    return True


def _can_roll(graph: Graph, repeat: Scope, iterations: list[list[Step]]) -> bool:
    if len(set(map(len, iterations))) > 1:
        return False
    steps = [step for iteration in iterations for step in iteration]
    inside = set(steps)
    if any(not inside.issuperset(graph.readers[step]) for step in steps[:-1]):
        return False
    if not (entries := entries_of(iterations)) or not _keep_weights_apart(graph, iterations):
        return False
    starts = [entries[0], *(iteration[-1] for iteration in iterations[:-1])]
    depth = len(lineage(repeat)) + 1
    pairs = zip(iterations, starts, strict=True)
    return len({_computation(iteration, start, depth) for iteration, start in pairs}) == 1


def _repeats(body: Plan) -> dict[Scope, Plan]:
    """The units that lie wholly in one iteration of each repeat, outer repeats first."""
    repeats: dict[Scope, Plan] = defaultdict(list)
    for unit in body:
        chains = [lineage(step.node.scope) for step in members([unit])]
        for scope, *others in zip(*chains, strict=False):
            common = all(other is scope for other in others)
            if common and scope.construct is Construct.ITERATION and scope.parent:
                repeats[scope.parent].append(unit)
    return repeats


def roll_repeats(graph: Graph, fewest: int | None = None) -> Graph:
    """The graph with its outermost long repeats as loops, where their iterations are alike."""
    sizes = Counter(scope for step in graph.steps for scope in lineage(step.node.scope))
    loops: dict[Scope, Construct] = {}
    for repeat, body in _repeats(plan(graph)).items():
        whole = len(members(body)) == sizes[repeat]
        if whole and loops.keys().isdisjoint(lineage(repeat)):
            iterations = [members(units) for units in iterations_of(repeat, body)]
            is_long = len(iterations) >= (fewest or FEWEST_ITERATIONS)
            if is_long and _can_roll(graph, repeat, iterations):
                loops[repeat] = Construct.LOOP
    return Graph(copy_model(graph, constructs=loops)) if loops else graph

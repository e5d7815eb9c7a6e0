"""What each input of a graph feeds, by the traits of the layers that its values reach."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import jax
import numpy as np

from nnkit.compiler.evaluation import run_graph, run_plan
from nnkit.compiler.frames import Frame
from nnkit.compiler.planning import plan
from nnkit.compiler.stores import Collector
from nnkit.graph.analysis import Graph, Step
from nnkit.graph.traits import Role, Values
from nnkit.graph.traversal import postorder

_MASK_NAMES = ("mask", "where")


@dataclass
class Feeds:
    tables: list[Step] = field(default_factory=list)  # the layers that take its values as ids
    wide: bool = False  # whether a layer needs them in at least float32
    mask: bool = False  # whether a layer declares that it takes them as a mask
    named_mask: bool = False  # whether a layer takes them under the name of one


def feeders(step: Step) -> list[Step]:
    """The steps whose values reach `step` unchanged, and `step` itself."""
    return postorder([step], lambda s: s.sources if s.traits.values >= Values.PICKED else ())


def feeds_of(graph: Graph) -> dict[Step, Feeds]:
    feeds = {step: Feeds() for step in graph.inputs.values()}

    def reached(sources: object) -> list[Feeds]:
        steps = [step for source in jax.tree.leaves(sources) for step in feeders(source)]
        return [feeds[step] for step in steps if step.is_input]

    for step in graph.steps:
        if step.traits.ids is not None:
            for feed in reached(step.sources[0]):
                feed.tables.append(step)
        for feed in reached(step.sources[0]) if step.traits.wide else ():
            feed.wide = True
        for name, sources in step.arguments[1].items():
            for feed in reached(sources) if name in (*_MASK_NAMES, *step.traits.masks) else ():
                feed.named_mask = True
                if name in step.traits.masks:
                    feed.mask = True
    return feeds


def is_picked(step: Step) -> bool:
    """Whether some of an input's values may be left out on their way to `step`."""
    return any(feeder.traits.values is Values.PICKED for feeder in feeders(step))


def picked_values(step: Step, data: Mapping[str, object]) -> jax.Array | None:
    """A step's value, if it is only the inputs' values moved about, and outside any loop."""
    for feeder in feeders(step):
        moves = feeder.traits.role is Role.LAYER and feeder.traits.values >= Values.PICKED
        if not (moves or feeder.is_input):
            return None
    graph = Graph(step.node)
    frame = Frame(Collector(graph, np.float32), run_plan, np.float32, training=False)
    with jax.ensure_compile_time_eval():
        return run_graph(frame, graph, plan(graph), data)

"""Finding out whether an output is probabilities, and taking the logits behind it from the graph."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax

from nnkit.graph.definitions import complete_layer, with_options
from nnkit.graph.graph import Graph, Step
from nnkit.graph.nodes import Node
from nnkit.graph.surgery import copy_nodes
from nnkit.graph.traits import Squash, Values
from nnkit.graph.traversal import postorder

CATEGORICAL = ("softmax", "log_softmax")
BINARY = ("sigmoid", "log_sigmoid")
FEWEST_CLASSES = 2048  # of a product that is worth leaving to the loss


class Ending(NamedTuple):
    """The squashing function behind an output. `direct` if its input is the output's logits."""

    squash: str
    step: Step
    direct: bool


class Wanted(NamedTuple):
    """Outputs whose logits a loss needs, and whether it can take over the product behind them."""

    outputs: object  # a step, or tuples and dicts of steps
    takes_product: bool


def _passed_on(step: Step) -> list[Step]:
    if step.traits.values < Values.BLENDED:
        return []
    return jax.tree.leaves(step.arguments[0][step.traits.first_passed :])


def ending(output: Step) -> Ending | None:
    while output.traits.values is Values.UNTOUCHED and len(output.sources) == 1:
        output = output.sources[0]
    for step in reversed(postorder([output], _passed_on)):
        if squash := step.traits.squash:
            return Ending(squash.name, step, step is output and squash.direct)
    return None


def _unsquashed(node: Node, squash: Squash) -> Node:
    if squash.option is not None:
        return replace(node, layer=with_options(node.layer, **{squash.option: None}))
    if len(node.sources) > 1 and squash.logarithm:  # which alone keeps the hidden classes out
        return replace(node, layer=complete_layer(squash.logarithm, {}, None))
    return node.sources[0]


def defer_product(node: Node) -> Node:
    """A node that gives a `Deferred` in place of this one's value, if that is a large product."""
    projection = node.layer.traits.projection
    if projection is None or projection.units < FEWEST_CLASSES:
        return node
    return replace(node, layer=replace(node.layer, forward=projection.forward))


def with_logits(graph: Graph, wanted: Sequence[Wanted]) -> Graph:
    """The graph that gives `(outputs, [the logits of each of wanted])`."""
    copies = copy_nodes(graph)

    def logits(output: Step) -> Node:
        end = ending(output)
        if end and end.direct and end.step.traits.squash:
            return _unsquashed(copies[end.step], end.step.traits.squash)
        return copies[output]

    behind = []
    for outputs, takes_product in wanted:
        nodes = jax.tree.map(logits, outputs)
        behind.append(defer_product(nodes) if takes_product else nodes)
    outputs = jax.tree.unflatten(graph.structure, [copies[step] for step in graph.outputs])
    return Graph((outputs, behind))

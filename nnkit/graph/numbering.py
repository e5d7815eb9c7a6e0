"""Weights go by name. These are the models in which a counted name may mean another layer."""

from collections.abc import Collection

from nnkit.errors import listing, warn
from nnkit.graph.analysis import Graph
from nnkit.graph.layout import Layout
from nnkit.graph.nodes import nodes_of


def _numbered_by_outputs(graph: Graph) -> set[str]:
    """The layers that would be named otherwise if the outputs came in the reverse order."""
    if len(graph.outputs) < 2:
        return set()
    reverse = Layout(nodes_of(graph.model)[::-1])
    return {step.owner for step in graph.steps if reverse.name(step.node).owner != step.owner}


def _copies(graph: Graph) -> dict[str, str]:
    """For each layer that surgery copied and that the model also holds itself, both names."""
    owners = {step.node.slot: step.owner for step in graph.steps}
    return {name: owners[slot.original] for slot, name in owners.items() if slot.original in owners}


def warn_of_numbering(graph: Graph, layers: Collection[str]) -> None:
    """Warn if the weights of these `layers`, made for some model, may reach others in this one."""
    given = {graph.owner_of(layer) for layer in layers}
    copies = {copy: original for copy, original in _copies(graph).items() if copy in given}
    if copies:
        warn(
            f"The weights of {listing(copies)} go to copies that surgery made, and the layers that "
            f"they were copied from are now called {listing(copies.values())}. Take all parts in "
            'one call, as in nk.extract(model, {"y": model, "features": "relu_0"}).'
        )
    elif doubtful := sorted(name for name in _numbered_by_outputs(graph) if name in given):
        warn(
            f"The unnamed layers {listing(doubtful)} are numbered by the order of the outputs, so "
            "they swap weights when an output is renamed, added or moved. If the weights are from "
            "a model with other outputs, check them. Give these layers or their blocks a name=."
        )

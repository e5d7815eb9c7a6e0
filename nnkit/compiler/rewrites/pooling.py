"""Max pooling before bias and ReLU, which then act on a fraction of the values."""

from dataclasses import replace

from nnkit.compiler.planning import readers_of
from nnkit.graph.analysis import Graph, Step
from nnkit.graph.copying import pinned
from nnkit.graph.definitions import built_in, with_options
from nnkit.graph.nodes import Node
from nnkit.graph.scopes import only_within

_CONVOLUTIONS = ("nnkit.conv", "nnkit.depthwise_conv", "nnkit.separable_conv")


def pool_first(graph: Graph) -> Graph:
    readers = readers_of(graph)

    def feeder(step: Step, *kinds: str) -> Step | None:
        """The step's one source, if it is of one of these kinds and feeds nothing else."""
        source = step.sources[0]
        alone = len(step.sources) == len(readers[source]) == 1
        return (
            source
            if alone and source.kind in kinds and source.node.scope is step.node.scope
            else None
        )

    def edit(step: Step, pool: Node) -> Node:
        if step.kind != "nnkit.max_pool":
            return pool
        later, below = [], pool.sources[0]
        if relu := feeder(step, "nnkit.relu"):
            later, below = [below], below.sources[0]
        options = below.layer.options
        if feeder(relu or step, *_CONVOLUTIONS) and options["activation"] in (None, "relu"):
            if options["activation"]:
                with only_within(below.scope):
                    later.insert(0, built_in("relu")(below))
            if options["use_bias"]:  # it keeps the convolution's slot, and so its leaf
                later.insert(0, replace(below, layer=built_in("bias")))
            below = replace(below, layer=with_options(below.layer, use_bias=False, activation=None))
        for node in [pool, *later]:
            below = replace(node, sources=(below,))
        return below

    found = any(step.kind == "nnkit.max_pool" for step in graph.steps)
    return Graph(pinned(graph, edit)) if found else graph

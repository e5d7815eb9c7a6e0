from nnkit.graph.weights import LeafSpec as Spec  # noqa  # MOVED

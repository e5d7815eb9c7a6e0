from nnkit.graph.graph import Step as Step  # noqa  # MOVED
from nnkit.graph.graph import Graph as Graph  # MOVED

from nnkit.graph.scopes import Tie as Tie  # noqa  # MOVED
from nnkit.graph.scopes import GraphMetadata as Pins  # noqa  # MOVED

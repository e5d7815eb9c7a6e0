from nnkit.graph.surgery import Edit as Edit  # noqa  # MOVED
from nnkit.graph.surgery import copy_nodes as pinned_nodes  # noqa  # MOVED
from nnkit.graph.surgery import copy_model as pinned  # noqa  # MOVED
from nnkit.graph.surgery import as_fragment as as_fragment  # MOVED

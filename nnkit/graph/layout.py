from nnkit.graph.naming import Name as Name  # noqa  # MOVED
from nnkit.graph.naming import label as label  # MOVED
from nnkit.graph.naming import scope_signature as nesting  # noqa  # MOVED
from nnkit.graph.naming import NamedNodes as Layout  # noqa  # MOVED

from nnkit.weights.plain import Deferred as Deferred  # noqa  # MOVED
from nnkit.weights.plain import Plain as Plain  # noqa  # MOVED

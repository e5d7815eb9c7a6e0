from nnkit.storage.graphs import MAX_NESTING as MAX_NESTING  # noqa  # MOVED
from nnkit.storage.container import EXTRA as EXTRA  # noqa  # MOVED
from nnkit.storage.graphs import Json as Json  # noqa  # MOVED
from nnkit.storage.graphs import ForeignInitializer as ForeignInitializer  # noqa  # MOVED
from nnkit.storage.graphs import ValueEncoder as Encoder  # noqa  # MOVED
from nnkit.storage.graphs import ValueDecoder as Decoder  # noqa  # MOVED

from nnkit.storage.container import MAX_HEADER_BYTES as MAX_HEADER_BYTES  # noqa  # MOVED
from nnkit.storage.container import DTYPES as DTYPES  # noqa  # MOVED
from nnkit.storage.container import raw_bytes as raw_bytes  # noqa  # MOVED
from nnkit.storage.container import crc as crc  # noqa  # MOVED
from nnkit.storage.container import aligned as aligned  # noqa  # MOVED
from nnkit.storage.container import TensorEntry as Entry  # noqa  # MOVED
from nnkit.storage.container import TensorFile as TensorFile  # noqa  # MOVED
from nnkit.storage.container import open_safetensors as opened  # noqa  # MOVED

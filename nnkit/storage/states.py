from nnkit.storage.trees import encode_state as state_parts  # noqa  # MOVED
from nnkit.storage.trees import on_device as on_device  # noqa  # MOVED
from nnkit.storage.trees import decode_state as state_from  # noqa  # MOVED

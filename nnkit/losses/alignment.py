from nnkit.losses.custom import LossInputs as Arguments  # noqa  # MOVED
from nnkit.losses.custom import align_shapes as aligned  # noqa  # MOVED
from nnkit.losses.custom import call_unreduced as unreduced  # noqa  # MOVED

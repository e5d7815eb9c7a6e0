from nnkit.functional.positions import RopeScaling as Scaling  # noqa  # noqa  # MOVED
from nnkit.functional.positions import checked_scaling as checked_scaling  # MOVED
from nnkit.functional.positions import rotary_channels as turned_channels  # noqa  # noqa  # MOVED

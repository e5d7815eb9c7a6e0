from nnkit.models.families.parts import EXACT_GELU as EXACT_GELU  # noqa  # MOVED
from nnkit.models.families.parts import SMALL_NORMAL as SMALL_NORMAL  # noqa  # MOVED

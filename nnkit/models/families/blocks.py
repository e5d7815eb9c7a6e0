from nnkit.models.families.parts import EXACT_GELU as EXACT_GELU  # MOVED
from nnkit.models.families.parts import SMALL_NORMAL as SMALL_NORMAL  # MOVED

from nnkit.models.families.family import FAMILIES as FAMILIES  # MOVED

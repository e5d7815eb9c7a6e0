from nnkit.models.families.family import FAMILIES as FAMILIES  # noqa  # MOVED

from nnkit.functional.linear import int8_product as int8_product  # noqa  # MOVED
from nnkit.functional.linear import rounded_product as rounded_product  # noqa  # MOVED

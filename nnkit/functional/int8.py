from nnkit.functional.linear import int8_product as int8_product  # MOVED
from nnkit.functional.linear import rounded_product as rounded_product  # MOVED

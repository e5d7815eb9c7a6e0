from nnkit.functional.linear import is_thin as is_thin  # noqa  # noqa  # MOVED
from nnkit.functional.linear import thin_dense as thin_dense  # MOVED
from nnkit.functional.linear import float_product as float_product  # MOVED

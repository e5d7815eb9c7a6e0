from nnkit.functional.linear import ZeroRow as ZeroRow  # MOVED
from nnkit.functional.linear import checked_padding_id as checked_padding_id  # MOVED
from nnkit.functional.linear import freeze_padding as with_fixed_padding  # noqa  # noqa  # MOVED

from nnkit.functional.random import typed_key as typed_key  # noqa  # noqa  # MOVED
from nnkit.functional.random import skip_rows as skip_rows  # MOVED

from nnkit.functional.random import uniform as uniform  # noqa  # noqa  # MOVED
from nnkit.functional.random import normal as normal  # MOVED
from nnkit.functional.random import uniform_to_index as below  # noqa  # noqa  # MOVED

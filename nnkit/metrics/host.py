from nnkit.metrics.base import OnHost as OnHost  # noqa  # MOVED

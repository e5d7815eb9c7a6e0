from nnkit.metrics.base import Metric as Metric  # noqa  # MOVED
from nnkit.metrics.base import mean as mean  # noqa  # MOVED

from nnkit.metrics.totals import is_accumulator as is_summary  # noqa  # MOVED
from nnkit.metrics.totals import merge_totals as combined  # noqa  # MOVED
from nnkit.metrics.totals import zero_totals as zeros  # noqa  # MOVED

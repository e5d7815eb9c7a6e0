from nnkit.metrics.classification import is_binary as is_yes_or_no  # noqa  # MOVED
from nnkit.metrics.classification import read_labels as read_labels  # noqa  # MOVED

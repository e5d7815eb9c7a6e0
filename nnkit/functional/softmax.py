from nnkit.functional.activations import softmax as softmax  # noqa  # noqa  # MOVED
from nnkit.functional.activations import log_softmax as log_softmax  # MOVED
from nnkit.functional.activations import subtract_max as below  # noqa  # noqa  # MOVED
from nnkit.functional.activations import shift_logits as shifted  # noqa  # noqa  # MOVED
from nnkit.functional.activations import log_normalizer as log_total  # noqa  # noqa  # MOVED

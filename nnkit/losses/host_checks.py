from nnkit.losses.embeddings import ONE_GROUP as ONE_GROUP  # noqa  # MOVED
from nnkit.losses.targets import check_binary as check_binary  # noqa  # MOVED
from nnkit.losses.targets import check_distributions as check_distributions  # noqa  # MOVED
from nnkit.losses.targets import check_labels as check_labels  # noqa  # MOVED
from nnkit.losses.targets import check_single_label as check_one_class_a_row  # noqa  # MOVED
from nnkit.losses.targets import host_mask as counted  # noqa  # MOVED

from nnkit.functional.kernels.attention import soft_cap as capped  # noqa  # noqa  # MOVED

from nnkit.training.sharding import unwrap_key as plain  # noqa  # MOVED

from nnkit.functional.normalization import l2_normalize as l2_normalize  # MOVED

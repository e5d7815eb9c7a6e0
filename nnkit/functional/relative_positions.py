from nnkit.functional.positions import bias_between as bias_between  # MOVED
from nnkit.functional.positions import bucket_table as bucket_table  # MOVED

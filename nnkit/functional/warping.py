from nnkit.functional.augmentation import check_images as check_images  # noqa  # noqa  # MOVED
from nnkit.functional.augmentation import check_affine_ranges as check_ranges  # noqa  # noqa  # MOVED

"""Image feature extraction: what a model of images computes before any head."""

from typing import Any

import numpy as np

from nnkit import checks
from nnkit.pipelines.images import ImagePipeline


class ImageFeatureExtraction(ImagePipeline):
    task = "image-feature-extraction"
    _architectures = ("Model",)
    _output_keys = ("hidden", "pooled")
    _output_axes = ("batch", "...", "width")

    def __call__(
        self,
        images: Any,
        /,
        *,
        pool: bool = False,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> Any:
        """For each image, its last hidden state as a batch of one, or with `pool` `(1, width)`.

        A transformer's state is `(1, tokens, width)`, and a convolutional model's is
        `(1, height, width, channels)`.
        """
        checks.flags(pool=pool)
        key = "pooled" if pool else "hidden"
        return self._predict(
            images, lambda _, outputs: np.array(outputs[key][None]), batch_size, progress
        )

"""VGG: stages of 3 x 3 convolutions, then dense layers."""

from collections.abc import Sequence

import nnkit as nk


def vgg(
    *,
    classes: int = 1000,
    channels: int = 3,
    stages: Sequence[Sequence[int]] = ((64,) * 2, (128,) * 2, (256,) * 3, (512,) * 3, (512,) * 3),
    pooled: int = 7,
    hidden: Sequence[int] = (4096, 4096),
    dropout: float = 0.5,
) -> nk.Node:
    """VGG, by default with 16 layers. `stages` lists the widths of the convolutions between pools."""
    x = nk.input("images", (None, None, None, channels))
    for widths in stages:
        for width in widths:
            x = x >> nk.conv(width, 3, padding="same", activation="relu", kernel_init="he_normal")
        x = x >> nk.max_pool(2)
    x = x >> nk.adaptive_avg_pool(pooled) >> nk.flatten()
    for width in hidden:
        x = x >> nk.dense(width, activation="relu") >> nk.dropout(dropout)
    return x >> nk.dense(classes, name="classifier")

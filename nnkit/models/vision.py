"""Models of vectors and images. Images are `(batch, height, width, channels)`; outputs are logits."""

from collections.abc import Sequence

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.language import EXACT_GELU, feed_forward, pre_norm_block


def mlp(
    features: int,
    hidden: Sequence[int],
    outputs: int,
    *,
    activation: Activation = "relu",
    dropout: float = 0.0,
) -> nk.Node:
    """A multilayer perceptron over the input "x".

    >>> nk.models.mlp(4, [16], 3)
    <Node: x, dense_0, dropout_0, classifier>
    """
    x = nk.input("x", (None, features))
    for width in hidden:
        x = x >> nk.dense(width, activation=activation) >> nk.dropout(dropout)
    return x >> nk.dense(outputs, name="classifier")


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


def resnet(
    *,
    classes: int | None = 1000,
    channels: int = 3,
    stem: int = 64,
    widths: Sequence[int] = (256, 512, 1024, 2048),
    depths: Sequence[int] = (3, 4, 6, 3),
    bottleneck: bool = True,
    first_stride: int = 1,
) -> nk.Node | dict[str, nk.Node]:
    """ResNet, by default with 50 layers. Without `classes` it gives `{"hidden": ..., "pooled": ...}`."""

    def unit(name: str, width: int, size: int, stride: int = 1) -> nk.Fragment:
        conv = nk.conv(
            width, size, strides=stride, padding=size // 2, use_bias=False, kernel_init="he_normal"
        )
        return nk.block(conv >> nk.batch_norm(), name=name)

    def block(given: int, width: int, stride: int, name: str) -> nk.Fragment:
        if bottleneck:
            branch = unit("0", width // 4, 1) >> nk.relu() >> unit("1", width // 4, 3, stride)
            branch = branch >> nk.relu() >> unit("2", width, 1)
        else:
            branch = unit("0", width, 3, stride) >> nk.relu() >> unit("1", width, 3)
        skip = (
            nk.identity() if (given, stride) == (width, 1) else unit("shortcut", width, 1, stride)
        )
        return nk.block(lambda x: nk.add(x >> branch, x >> skip) >> nk.relu(), name=name)

    x, given = nk.input("images", (None, None, None, channels)), stem
    x = x >> unit("stem", stem, 7, 2) >> nk.relu() >> nk.max_pool(3, strides=2, padding=1)
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        for index in range(depth):
            stride = 1 if index else 2 if stage else first_stride
            x, given = x >> block(given, width, stride, f"stage_{stage}/{index}"), width
    pooled = x >> nk.global_avg_pool(name="pooled")
    if classes is None:
        return {"hidden": x, "pooled": pooled}
    return pooled >> nk.dense(classes, name="classifier")


def vit(
    *,
    classes: int | None = 1000,
    size: int = 224,
    channels: int = 3,
    patch: int = 16,
    width: int = 768,
    depth: int = 12,
    heads: int = 12,
    hidden: int = 3072,
    activation: Activation = EXACT_GELU,
    dropout: float = 0.0,
    attention_dropout: float = 0.0,
    epsilon: float = 1e-12,
    pooler: bool = False,
) -> nk.Node | dict[str, nk.Node]:
    """A vision transformer, by default ViT-B/16. The first position's vector is the class token.

    Without `classes` it gives `{"hidden": ..., "pooled": ...}`. `pooler` puts a tanh layer on
    the class token.
    """
    attend = nk.attention(heads, dropout=attention_dropout, name="attention")
    block = pre_norm_block(attend, feed_forward(width, hidden, activation), epsilon, dropout)
    x = (
        nk.input("images", (None, size, size, channels))
        >> nk.conv(width, patch, strides=patch, name="patches")
        >> nk.reshape((-1, width))
        >> nk.pad([(1, 0)])
        >> nk.learned_positions((size // patch) ** 2 + 1, name="positions")
        >> nk.dropout(dropout)
        >> nk.repeat(depth, block, name="blocks")
        >> nk.layer_norm(epsilon=epsilon, name="norm")
    )
    pooled = x[:, 0] >> nk.dense(width, activation="tanh", name="pooler") if pooler else x[:, 0]
    if classes is None:
        return {"hidden": x, "pooled": pooled}
    return pooled >> nk.dense(classes, name="classifier")

"""The multilayer perceptron."""

from collections.abc import Sequence

import nnkit as nk
from nnkit.layers.activations import Activation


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

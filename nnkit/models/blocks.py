"""The parts that several families share."""

import nnkit as nk
from nnkit.layers.activations import Activation

EXACT_GELU = nk.gelu(approximate=False)
SMALL_NORMAL = nk.initializers.normal(0.02)

Outputs = nk.Node | dict[str, nk.Node]


def token_inputs() -> tuple[nk.Node, nk.Node]:
    """The input "ids", of any length, and the optional "mask" of the real tokens."""
    ids = nk.input("ids", (None, None))
    mask = nk.input("mask", (None, None), optional=True)
    return ids, mask


def token_logits(x: nk.Node, vocab_size: int, tied: bool, use_bias: bool = False) -> nk.Node:
    """The head of a language model. If `tied`, its kernel is the table of the layer "tokens"."""
    model = x >> nk.dense(vocab_size, use_bias=use_bias, kernel_init=SMALL_NORMAL, name="head")
    return nk.tie(model, "head/kernel", "tokens/table", transpose=True) if tied else model


def feed_forward(width: int, hidden: int, activation: Activation) -> nk.Fragment:
    up = nk.dense(hidden, activation=activation, kernel_init=SMALL_NORMAL, name="up")
    return up >> nk.dense(width, kernel_init=SMALL_NORMAL, name="down")


def pre_norm_block(
    attend: nk.Fragment, mlp: nk.Fragment, epsilon: float, rate: float
) -> nk.Fragment:
    """The block of GPT-2 and ViT."""
    attention_norm = nk.layer_norm(epsilon=epsilon, name="attention_norm")
    mlp_norm = nk.layer_norm(epsilon=epsilon, name="mlp_norm")
    drop = nk.dropout(rate)
    return nk.residual(attention_norm >> attend >> drop) >> nk.residual(mlp_norm >> mlp >> drop)

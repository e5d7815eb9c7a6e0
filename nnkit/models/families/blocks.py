"""The parts of a body that several families share."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import nnkit as nk
from nnkit.layers.activations import Activation

EXACT_GELU = nk.gelu(approximate=False)
SMALL_NORMAL = nk.initializers.normal(0.02)

Outputs = nk.Node | dict[str, nk.Node]
Variant = TypeVar("Variant", bound=Hashable)


def token_inputs(name: str = "ids", mask_name: str = "mask") -> tuple[nk.Node, nk.Node]:
    """An input of ids, of any length, and the optional mask of the real tokens."""
    ids = nk.input(name, (None, None))
    mask = nk.input(mask_name, (None, None), optional=True)
    return ids, mask


def times(x: nk.Node, factor: float) -> nk.Node:
    return nk.multiply(x, nk.constant(factor))


def _dropping(rate: float, fragment: nk.Fragment) -> nk.Fragment:
    return nk.dropout(rate) >> fragment if rate else fragment


def feed_forward(width: int, hidden: int, activation: Activation, rate: float = 0.0) -> nk.Fragment:
    up = nk.dense(hidden, activation=activation, kernel_init=SMALL_NORMAL, name="up")
    return up >> _dropping(rate, nk.dense(width, kernel_init=SMALL_NORMAL, name="down"))


def gated_feed_forward(
    width: int,
    hidden: int,
    activation: Activation,
    rate: float = 0.0,
    use_bias: bool = False,
    around_down: Callable[[nk.Fragment], nk.Fragment] = lambda down: down,
) -> nk.Fragment:
    """`down(activation(gate(x)) * up(x))`, in the block "mlp"."""

    def dense(units: int, name: str, activation: Activation = None) -> nk.Layer:
        return nk.dense(
            units, activation=activation, use_bias=use_bias, kernel_init=SMALL_NORMAL, name=name
        )

    def gated(x: nk.Node) -> nk.Node:
        product = nk.multiply(x >> dense(hidden, "gate", activation), x >> dense(hidden, "up"))
        return product >> _dropping(rate, around_down(dense(width, "down")))

    return nk.block(gated, name="mlp")


def pre_norm(name: str, branch: nk.Fragment, epsilon: float, rate: float) -> nk.Fragment:
    norm = nk.layer_norm(epsilon=epsilon, name=f"{name}_norm")
    return nk.residual(norm >> branch >> nk.dropout(rate))


def post_norm(name: str, branch: nk.Fragment, epsilon: float, rate: float) -> nk.Fragment:
    norm = nk.layer_norm(epsilon=epsilon, name=f"{name}_norm")
    return nk.residual(branch >> nk.dropout(rate)) >> norm


def pre_norm_block(
    attend: nk.Fragment, mlp: nk.Fragment, epsilon: float, rate: float
) -> nk.Fragment:
    """The block of GPT-2 and ViT."""
    return pre_norm("attention", attend, epsilon, rate) >> pre_norm("mlp", mlp, epsilon, rate)


def post_norm_block(
    attend: nk.Fragment, mlp: nk.Fragment, epsilon: float, rate: float
) -> nk.Fragment:
    """The block of BERT."""
    return post_norm("attention", attend, epsilon, rate) >> post_norm("mlp", mlp, epsilon, rate)


def stack(
    block: Callable[[Variant], nk.Fragment], variants: Sequence[Variant], name: str = "blocks"
) -> nk.Fragment:
    """A block for each of the variants, named as `nk.repeat` names them."""
    if len(set(variants)) == 1:
        return nk.repeat(len(variants), block(variants[0]), name=name)

    def blocks(x: nk.Node) -> nk.Node:
        for index, variant in enumerate(variants):
            x = x >> nk.block(block(variant), name=str(index))
        return x

    return nk.block(blocks, name=name)

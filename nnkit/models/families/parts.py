"""The pieces of a graph that several families share: inputs, transformer blocks and task heads."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import nnkit as nk
from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.layers.activations import Activation

EXACT_GELU = nk.gelu(approximate=False)
SMALL_NORMAL = nk.initializers.normal(0.02)
TEXT_HEADS = ("pooled", "tokens", "vocabulary", "answers")

Outputs = nk.Node | dict[str, nk.Node]
Rope = float | Mapping[str, object]
Variant = TypeVar("Variant", bound=Hashable)

# The layers of a text transformer, which start from BERT's and GPT-2's small weights.
attention = partial(nk.attention, kernel_init=SMALL_NORMAL, name="attention")
_dense = partial(nk.dense, kernel_init=SMALL_NORMAL)


def token_inputs(name: str = "ids", mask_name: str = "mask") -> tuple[nk.Node, nk.Node]:
    """An input of token ids, of any length, and the optional mask of the real tokens."""
    return nk.input(name, (None, None)), nk.input(mask_name, (None, None), optional=True)


def scaled(x: nk.Node, factor: float) -> nk.Node:
    return nk.multiply(x, nk.constant(factor))


def mlp(width: int, hidden: int, activation: Activation, dropout: float = 0.0) -> nk.Fragment:
    """`down(activation(up(x)))`: the feed-forward layers of a transformer block."""
    up, down = _dense(hidden, activation=activation, name="up"), _dense(width, name="down")
    return up >> nk.dropout(dropout) >> down if dropout else up >> down


def gated_mlp(
    width: int,
    hidden: int,
    activation: Activation,
    dropout: float = 0.0,
    use_bias: bool = False,
    wrap_down: Callable[[nk.Fragment], nk.Fragment] = lambda down: down,
) -> nk.Fragment:
    """`down(activation(gate(x)) * up(x))`, in a block named "mlp"."""
    gate = _dense(hidden, activation=activation, use_bias=use_bias, name="gate")
    up = _dense(hidden, use_bias=use_bias, name="up")
    down = wrap_down(_dense(width, use_bias=use_bias, name="down"))
    down = nk.dropout(dropout) >> down if dropout else down
    return nk.block(lambda x: nk.multiply(x >> gate, x >> up) >> down, name="mlp")


def pre_norm(name: str, branch: nk.Fragment, epsilon: float, dropout: float) -> nk.Fragment:
    """`x + dropout(branch(norm(x)))`."""
    norm = nk.layer_norm(epsilon=epsilon, name=f"{name}_norm")
    return nk.residual(norm >> branch >> nk.dropout(dropout))


def post_norm(name: str, branch: nk.Fragment, epsilon: float, dropout: float) -> nk.Fragment:
    """`norm(x + dropout(branch(x)))`."""
    norm = nk.layer_norm(epsilon=epsilon, name=f"{name}_norm")
    return nk.residual(branch >> nk.dropout(dropout)) >> norm


def pre_norm_blocks(
    depth: int, attend: nk.Fragment, mlp: nk.Fragment, epsilon: float, dropout: float = 0.0
) -> nk.Fragment:
    """The transformer blocks of GPT-2, ViT and CLIP."""
    sublayer = partial(pre_norm, epsilon=epsilon, dropout=dropout)
    return nk.repeat(depth, sublayer("attention", attend) >> sublayer("mlp", mlp), name="blocks")


def stack(block: Callable[[Variant], nk.Fragment], variants: Sequence[Variant]) -> nk.Fragment:
    """`block(variant)` for each variant. Blocks that differ get the names that `nk.repeat` gives."""
    if len(set(variants)) == 1:
        return nk.repeat(len(variants), block(variants[0]), name="blocks")

    def blocks(x: nk.Node) -> nk.Node:
        for index, variant in enumerate(variants):
            x = x >> nk.block(block(variant), name=str(index))
        return x

    return nk.block(blocks, name="blocks")


def check_windowed(
    windowed: Sequence[bool] | None, depth: int, default: Callable[[int], bool]
) -> Sequence[bool]:
    """Whether each block has a sliding window: a builder's `windowed`, or else `default(index)`."""
    checks.layer_count("depth", depth, minimum=0)
    if windowed is None:
        return [default(index) for index in range(depth)]
    if len(windowed) != depth or not all(isinstance(flag, bool) for flag in windowed):
        raise BadValueError(
            f"windowed must hold a bool for each of {depth} blocks, got {windowed}."
        )
    return windowed


def check_head(head: str | None, classes: int | None, choices: Sequence[str] = TEXT_HEADS) -> str:
    """A builder's `head`. None stands for "pooled" with classes, and for "vocabulary" without."""
    if head is None:
        return "vocabulary" if classes is None else "pooled"
    checks.choice("head", head, choices)
    if classes is not None and head not in ("pooled", "tokens"):
        raise BadValueError(f'head="{head}" takes no classes.')
    return head


def tie_head(model: Outputs) -> Any:
    """The model with the kernel of its layer "head" tied to the embedding table "tokens"."""
    return nk.tie(model, "head/kernel", "tokens/table", transpose=True)


def lm_head(x: nk.Node, vocab_size: int, tied: bool, use_bias: bool = False) -> nk.Node:
    """The logits of the vocabulary at each position."""
    logits = x >> _dense(vocab_size, use_bias=use_bias, name="head")
    return tie_head(logits) if tied else logits


def classifier(classes: int, dropout: float) -> nk.Fragment:
    return nk.dropout(dropout) >> nk.dense(classes, name="classifier")


def tanh_classifier(width: int, classes: int, dropout: float) -> nk.Fragment:
    """The classifier of RoBERTa and BART, which starts with a tanh layer."""
    summary = nk.dense(width, activation="tanh", name="summary")
    return nk.dropout(dropout) >> summary >> classifier(classes, dropout)


def token_outputs(x: nk.Node, head: str, classes: int | None, dropout: float) -> Outputs:
    """The logits of an answer's start and end; or for any other head, `x` or its classes."""
    if head == "answers":
        logits = x >> nk.dense(2, name="answers")
        return {"start": logits[:, :, 0], "end": logits[:, :, 1]}
    return {"hidden": x} if classes is None else x >> classifier(classes, dropout)


def pooler(x: nk.Node, width: int) -> nk.Node:
    """BERT's vector for a whole sequence: a tanh layer on its first token."""
    return x[:, 0] >> nk.dense(width, activation="tanh", name="pooler")


def pooled_outputs(
    x: nk.Node, pooled: nk.Node, classes: int | None, use_bias: bool = True
) -> Outputs:
    """The logits of the classes from `pooled`, or without classes both kinds of features."""
    if classes is None:
        return {"hidden": x, "pooled": pooled}
    return pooled >> nk.dense(classes, use_bias=use_bias, name="classifier")

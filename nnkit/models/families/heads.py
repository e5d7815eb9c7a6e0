"""The heads that several families share."""

from collections.abc import Sequence
from typing import Any

import nnkit as nk
from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.layers.activations import Activation
from nnkit.models.families import links
from nnkit.models.families.blocks import SMALL_NORMAL, Outputs

TEXT_HEADS = ("pooled", "tokens", "vocabulary", "answers")
CLASSIFIER = {"classifier": links.weights("classifier/")}
ANSWERS = {"qa_outputs": links.weights("answers/")}
LM_HEAD = {"lm_head": links.weights("head/")}


def chosen(head: str | None, classes: int | None, choices: Sequence[str] = TEXT_HEADS) -> str:
    """The head, checked. None is "pooled" with classes, and "vocabulary" without."""
    if head is None:
        return "vocabulary" if classes is None else "pooled"
    checks.choice("head", head, choices)
    if classes is not None and head not in ("pooled", "tokens"):
        raise BadValueError(f'head="{head}" takes no classes.')
    return head


def with_tied_head(model: Outputs) -> Any:
    """The model in which the kernel of the layer "head" is the table of the layer "tokens"."""
    return nk.tie(model, "head/kernel", "tokens/table", transpose=True)


def _head(vocab_size: int, use_bias: bool) -> nk.Layer:
    return nk.dense(vocab_size, use_bias=use_bias, kernel_init=SMALL_NORMAL, name="head")


def token_logits(x: nk.Node, vocab_size: int, tied: bool, use_bias: bool = False) -> nk.Node:
    """The head of a language model."""
    model = x >> _head(vocab_size, use_bias)
    return with_tied_head(model) if tied else model


def vocabulary_head(
    vocab_size: int, width: int, activation: Activation, epsilon: float
) -> nk.Fragment:
    """BERT's head, which tells the token at each place."""
    transform = nk.dense(width, activation=activation, name="transform")
    return transform >> nk.layer_norm(epsilon=epsilon, name="head_norm") >> _head(vocab_size, True)


def classifier(classes: int, rate: float) -> nk.Fragment:
    return nk.dropout(rate) >> nk.dense(classes, name="classifier")


def deep_classifier(width: int, classes: int, rate: float) -> nk.Fragment:
    """The classifier of RoBERTa and BART, which has a tanh layer of its own."""
    summary = nk.dense(width, activation="tanh", name="summary")
    return nk.dropout(rate) >> summary >> classifier(classes, rate)


def deep_classifier_links(module: str) -> links.LinksByModule:
    return {
        f"{module}.dense": links.weights("summary/"),
        f"{module}.out_proj": links.weights("classifier/"),
    }


def per_token(x: nk.Node, head: str, classes: int | None, rate: float) -> Outputs:
    """The head "answers", or "tokens" with or without classes."""
    if head == "answers":
        logits = x >> nk.dense(2, name="answers")
        return {"start": logits[:, :, 0], "end": logits[:, :, 1]}
    return {"hidden": x} if classes is None else x >> classifier(classes, rate)


def with_pooler(x: nk.Node, width: int) -> dict[str, nk.Node]:
    return {"hidden": x, "pooled": x[:, 0] >> nk.dense(width, activation="tanh", name="pooler")}


def image_outputs(x: nk.Node, pooled: nk.Node, classes: int | None) -> Outputs:
    if classes is None:
        return {"hidden": x, "pooled": pooled}
    return pooled >> nk.dense(classes, name="classifier")

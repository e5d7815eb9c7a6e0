"""Finding out whether an output is probabilities, and taking the logits behind it from the graph."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax

from nnkit import functional as F
from nnkit.graph.analysis import Step
from nnkit.graph.definitions import with_options
from nnkit.graph.nodes import Chain, Layer, Node
from nnkit.graph.traversal import postorder
from nnkit.layers.activations import log_softmax

CATEGORICAL, BINARY = ("softmax", "log_softmax"), ("sigmoid", "log_sigmoid")
_SQUASHES = CATEGORICAL + BINARY

# After one of these layers, probabilities are still probabilities.
_PRESERVING = {
    f"nnkit.{kind}"
    for kind in (
        "identity hook stop_gradient flatten reshape transpose index split concatenate tile pad resize "
        "broadcast_to fallback cond scan reverse_time merge_directions mean max dropout "
        "spatial_dropout drop_path avg_pool max_pool global_avg_pool global_max_pool "
        "adaptive_avg_pool adaptive_max_pool blur_pool"
    ).split()
}


class Ending(NamedTuple):
    """The squashing function behind an output. `direct` if its input is the output's logits."""

    squash: str
    step: Step
    direct: bool


def _squash(what: Any) -> tuple[str, bool] | None:
    """Which squashing a name, function or layer is, and whether over the last axis alone."""
    if isinstance(what, Chain):
        found = _squash(what.links[-1])
        return found and (found[0], False)
    if isinstance(what, Layer):
        if not what.kind.startswith("nnkit."):
            return None
        if what.short_kind in _SQUASHES:
            return what.short_kind, what.options.get("axis", -1) in (-1, (-1,), [-1])
        return _squash(what.options.get("activation", what.options.get("function")))
    for name in _SQUASHES:
        if (
            what is getattr(F, name)
            or what is getattr(jax.nn, name)
            or (isinstance(what, str) and what == name)
        ):
            return name, True
    return None


def _passed_on(step: Step) -> list[Step]:
    if step.kind not in _PRESERVING:
        return []
    args = step.arguments[0]
    return jax.tree.leaves(
        {"nnkit.scan": args[3:], "nnkit.cond": args[1:], "nnkit.merge_directions": args[1:]}.get(
            step.kind, args
        )
    )


def ending(output: Step) -> Ending | None:
    while output.kind in ("nnkit.identity", "nnkit.hook") and len(output.sources) == 1:
        output = output.sources[0]
    for step in reversed(postorder([output], _passed_on)):
        if found := _squash(step.layer):
            return Ending(found[0], step, step is output and found[1])
    return None


def logits_node(node: Node) -> Node:
    """The node for the logits, given the copy of an ending's node in a pinned graph."""
    if "activation" in node.layer.options:
        return replace(node, layer=with_options(node.layer, activation=None))
    if len(node.sources) > 1:  # with where=, only the logarithm keeps the hidden classes out
        return replace(node, layer=log_softmax())
    return node.sources[0]

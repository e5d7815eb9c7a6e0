"""The table of rules, and the `Call` of an operator that a rule translates into layers."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax

from nnkit.graph.nodes import Layer, Node
from nnkit.graph.traversal import postorder
from nnkit.interop import fx_nodes
from nnkit.interop.assembly import Layout, Leaf, TorchParameter, current_origin, origin
from nnkit.interop.fx_nodes import TranslationError, is_batched, is_in_place, operator_name
from nnkit.interop.proxies import Ints, Proxy, Shape, Value, as_proxy, dtype_of
from nnkit.interop.torch_api import FxNode
from nnkit.interop.training_mode import TrainingMode

R = TypeVar("R", bound=Callable[..., object])


class BatchAxisError(TranslationError):
    """A layer is given the batch on an axis that it takes for time or for channels."""


@dataclass
class Translation:
    """What all the calls of one program have in common."""

    batch: Node  # an input, which tells the batch size when the model runs
    buffers: set[int]  # the ids of the module's tensors that are no parameters
    training: TrainingMode
    layouts: dict[Hashable, Layout] = field(default_factory=dict)  # of the parameters in layers


@dataclass(frozen=True)
class Call:
    """One node of the traced graph, with the values of its arguments."""

    node: FxNode
    arguments: fx_nodes.Arguments  # by name, in the order of the operator's schema
    values: Mapping[FxNode, Value]  # of all the nodes before it
    translation: Translation

    @property
    def name(self) -> str:
        return operator_name(self.node)

    @property
    def shapes(self) -> list[Shape]:
        """Those of the results. `shape` and `dtype` are those of the first."""
        return [fx_nodes.sizes_of(x.shape) for x in jax.tree.leaves(self.node.meta["val"])]

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def dtype(self) -> str:
        return dtype_of(jax.tree.leaves(self.node.meta["val"])[0])

    def result(self, node: Node, order: Ints | None = None) -> Proxy:
        shape = self.shape
        return Proxy(node, tuple(range(len(shape)) if order is None else order), shape, self.dtype)

    def is_used(self, number: int) -> bool:
        """Whether this one of several results can reach an output, or be written somewhere."""
        picks = [user for user in self.node.users if user.args[1] == number]
        readers = postorder(picks, lambda node: node.users)
        return any(node.op == "output" or is_in_place(node) for node in readers)

    def per_axis(self, names: str, rank: int) -> list[Any]:
        """These arguments with a number for each of `rank` axes. PyTorch lets one stand for all."""
        values = [self.arguments[name] for name in names.split()]
        return [x if isinstance(x, str) else tuple(x * rank)[:rank] for x in values]

    def in_training(self, name: str) -> float:
        """The value of an argument when the module trains."""
        return self.translation.training.arguments.get(self.node, self.arguments)[name]

    @property
    def trains(self) -> bool:
        """Whether the operation is in training mode when the module is."""
        arguments = self.translation.training.arguments.get(self.node, {})
        return bool(arguments.get("train", arguments.get("training", True)))

    def dropout_rate(self, name: str = "dropout_p") -> float:
        return float(self.in_training(name)) if self.trains else 0.0

    def holdable(self, leaf: Leaf | None) -> Leaf | None:
        """The leaf, unless another layer holds its parameter in a layout that no tie can give."""
        if leaf is None:
            return None
        layout = self.translation.layouts.setdefault(leaf.source, leaf.layout)
        return leaf if layout in (leaf.layout, leaf.layout[::-1]) else None

    def apply(self, layer: Layer, leaves: Mapping[str, Leaf], *args: Node, **named: object) -> Node:
        """Apply a layer with these weights. It goes in the submodule that owns them, if one does."""
        here = current_origin().path
        source = next(iter(leaves.values())).source if leaves else None
        owners = [path[:-1] for path in source.paths] if isinstance(source, TorchParameter) else []
        within = [path for path in owners if path[: len(here)] == here]
        path = within[0] if within and here not in within else here
        with origin(path=path, leaves=leaves, is_auxiliary=False):
            return (layer if path == here else replace(layer, name=None))(*args, **named)


def with_batch_on(axis: int, value: Value, ndim: int | None = None) -> Proxy:
    """Check the input of a layer that takes this axis for the batch."""
    x = as_proxy(value)
    if ndim not in (None, x.ndim):
        raise BatchAxisError(f"the input has {x.ndim} axes where a batch has {ndim}")
    if any(map(is_batched, x.shape)) and not is_batched(x.shape[axis]):
        raise BatchAxisError("axis 0 of the example is not what the layer takes for the batch")
    return x


RULES: dict[str, Callable[[Call], object]] = {}


def rule(names: str) -> Callable[[R], R]:
    """Register a function as the rule for these operators, in all their overloads and in place.

    It gets the `Call`. Its other parameters get the operator's first arguments in order, or, if
    they have a default, the argument of their name.
    """

    def register(function: R) -> R:
        parameters = list(inspect.signature(function).parameters.values())[1:]
        keywords = [p.name for p in parameters if p.default is not p.empty]
        count = len(parameters) - len(keywords)

        def translate(call: Call) -> object:
            named = {name: call.arguments[name] for name in keywords if name in call.arguments}
            return function(call, *list(call.arguments.values())[:count], **named)

        RULES.update(dict.fromkeys(names.split(), translate))
        return function

    return register

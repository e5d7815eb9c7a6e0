"""What a rule is given: one call of an operation, and its arguments in the order of its schema."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax

from nnkit.graph.nodes import Layer, Node
from nnkit.graph.traversal import postorder
from nnkit.interop.aliases import is_in_place
from nnkit.interop.dataflow import Settings, operator_name
from nnkit.interop.marks import Leaf, Parameter, UnsupportedError, current_mark, marked
from nnkit.interop.tensors import BATCH, Order, Shape, Tensor, as_tensor, dtype_name, is_batched
from nnkit.interop.torch_api import FxNode, torch

Value = Any  # a `Tensor`, a fixed tensor of PyTorch's, or a number
R = TypeVar("R", bound=Callable[..., object])


class BatchAxisError(UnsupportedError):
    """A layer is given the batch on an axis that it takes for time or for channels."""


def sizes_of(traced: Any) -> Any:
    """A traced number or shape, with `BATCH` for the batch size."""
    if isinstance(traced, tuple | list):
        return tuple(map(sizes_of, traced))
    if not isinstance(traced, torch.SymInt | torch.SymFloat | torch.SymBool):
        return traced
    expression = traced.node.expr
    symbols = expression.free_symbols
    if any(not symbol.name.startswith("s") for symbol in symbols):
        raise UnsupportedError("whose result has a size or a number that depends on data")
    size = expression.subs(dict.fromkeys(symbols, BATCH))
    if not isinstance(traced, torch.SymInt) or (symbols and not is_batched(int(size))):
        raise UnsupportedError("that computes with the batch size, or takes a part of the batch")
    return int(size)


@dataclass
class Shared:
    """What all the calls of one program have in common."""

    batch: Node  # an input, which tells the batch size when the model runs
    buffers: set[int]  # the ids of the module's fixed tensors
    forms: dict[Hashable, tuple[int, ...] | str] = field(default_factory=dict)  # of parameters


@dataclass(frozen=True)
class Call:
    node: FxNode
    values: Mapping[FxNode, Value]
    training: Settings | None  # its arguments in training, if they are known
    shared: Shared

    @property
    def name(self) -> str:
        return operator_name(self.node).strip("_")

    @property
    def shapes(self) -> list[Shape]:
        return [sizes_of(tensor.shape) for tensor in jax.tree.leaves(self.node.meta["val"])]

    @property
    def shape(self) -> Shape:
        """Of the result, or of the first."""
        return self.shapes[0]

    @property
    def dtype(self) -> str:
        return dtype_name(jax.tree.leaves(self.node.meta["val"])[0].dtype)

    def result(self, node: Node, order: Sequence[int] | None = None) -> Tensor:
        shape = self.shape
        return Tensor(node, tuple(range(len(shape)) if order is None else order), shape, self.dtype)

    def needs(self, number: int) -> bool:
        """Whether this one of several results can reach an output, or be written somewhere."""
        picks = [user for user in self.node.users if user.args[1] == number]
        readers = postorder(picks, lambda node: node.users)
        return any(node.op == "output" or is_in_place(node) for node in readers)

    @property
    def is_on(self) -> bool:
        """Whether it is in training mode when the module is."""
        settings = self.training or {}
        return bool(settings.get("train", settings.get("training", True)))

    def rate(self, name: str, in_eval: float) -> float:
        """A rate of dropout, in training."""
        return float((self.training or {name: in_eval})[name]) if self.is_on else 0.0

    def can_hold(self, leaf: Leaf) -> bool:
        """Whether a layer can have this leaf: one that holds its parameter already must be tied."""
        form = self.shared.forms.setdefault(leaf.source, leaf.form)
        return form in (leaf.form, leaf.form[::-1])

    def weighted(
        self, layer: Layer, leaves: Mapping[str, Leaf], *args: object, **named: object
    ) -> Node:
        """Apply a layer with these weights. It goes in the module that has them, if that is within."""
        path = current_mark().path
        source = next(iter(leaves.values())).source if leaves else None
        owners = [owner[:-1] for owner in source.paths] if isinstance(source, Parameter) else []
        if path not in owners:
            path = next((owner for owner in owners if owner[: len(path)] == path), path)
        is_own = path == current_mark().path
        with marked(path=path, leaves=leaves, is_helper=False):
            return (layer if is_own else replace(layer, name=None))(*args, **named)


def leaf_of(value: Value, axes: Sequence[int] | None = None) -> Leaf | None:
    """The value with its axes in this order, if it is a parameter."""
    if not isinstance(value, Tensor) or value.parameter is None:
        return None
    return Leaf.of(value.parameter, tuple(map(value.place, axes or range(value.ndim))))


def channels_last(ndim: int) -> Order:
    return (0, *range(2, ndim), 1)


def with_batch_on(axis: int, value: Value, ndim: int | None = None) -> Tensor:
    """The input of a layer that takes this axis for the batch."""
    x = as_tensor(value)
    if ndim not in (None, x.ndim):
        raise BatchAxisError(f"the input has {x.ndim} axes where a batch has {ndim}")
    if any(map(is_batched, x.shape)) and not is_batched(x.shape[axis]):
        raise BatchAxisError("axis 0 of the example is not what the layer takes for the batch")
    return x


RULES: dict[str, Callable[[Call, Settings], object]] = {}


def rule(names: str) -> Callable[[R], R]:
    """Enter a function for these operations, in all their overloads and in place.

    After the call, it takes the first arguments by position, and any others by keyword.
    """

    def enter(function: R) -> R:
        parameters = list(inspect.signature(function).parameters.values())[1:]
        keywords = [p.name for p in parameters if p.default is not p.empty]
        count = len(parameters) - len(keywords)

        def apply(call: Call, arguments: Settings) -> object:
            named = {name: arguments[name] for name in keywords if name in arguments}
            return function(call, *list(arguments.values())[:count], **named)

        RULES.update(dict.fromkeys(names.split(), apply))
        return function

    return enter

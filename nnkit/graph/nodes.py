"""Nodes, layers and fragments: the values that `>>` joins."""

import inspect
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from nnkit.errors import BadTypeError, NNKitError
from nnkit.graph import pickling
from nnkit.graph.context import Forward
from nnkit.graph.fingerprints import fingerprint
from nnkit.graph.indexing import INDEX
from nnkit.graph.kinds import Definition, is_ours
from nnkit.graph.naming import NamedNodes
from nnkit.graph.scopes import Scope, Slot, check_name, current_scope, shared_slot
from nnkit.graph.traits import Declared, Traits
from nnkit.hints import not_of_model

Model = Any  # a Node, or dicts and tuples of them
FragmentLike = Callable[..., Any]

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def user_line() -> str:
    """The file, or the notebook's cell, and the line from which nnkit was last entered."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    file = frame.f_code.co_filename
    if (ipython := sys.modules.get("IPython")) and (shell := ipython.get_ipython()):
        file = " ".join(shell.compile.format_code_name(file) or [file])
    return f"{file}:{frame.f_lineno}"


class _WithHints:
    """Answers another library's attribute, such as `model.fit`, with nnkit's spelling."""

    if not TYPE_CHECKING:  # or a type checker would accept any name

        def __getattr__(self, name: str) -> NoReturn:
            raise not_of_model(self, name)


@dataclass(frozen=True, eq=False, repr=False)
class Node(_WithHints):
    """A layer applied to other nodes, and so the whole model that ends there.

    `node >> fragment` extends it, and `node[key]` picks from a tuple, dict or array. Two nodes
    are equal when their graphs have the same layers, names and wiring.
    """

    layer: "Layer"
    sources: tuple["Node", ...]
    wiring: PyTreeDef  # the tree structure of `(args, named)`, whose leaves are the sources
    scope: Scope | None
    slot: Slot
    use: int = 0
    origin: str = ""
    _hash: int = field(init=False)

    __array_ufunc__ = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash((self.layer.kind, self.sources)))

    def __rshift__(self, fragment: FragmentLike) -> Any:
        return apply(fragment, self)

    def __getitem__(self, key: object) -> "Node":
        return make_layer(INDEX, {"key": key}, None)(self)

    def __iter__(self) -> Iterator["Node"]:
        raise BadTypeError("A node cannot be unpacked. Pick its parts with node[0], node[1], ...")

    def _no_arithmetic(self, *_: object) -> NoReturn:
        raise BadTypeError(
            "Nodes have no arithmetic operators, since `x + x >> f` would mean `f(x + x)`. "
            "Use nk.add(a, b), nk.multiply(a, b), nk.residual(fragment) or nk.fn(function)."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _no_arithmetic
    __truediv__ = __rtruediv__ = __matmul__ = __rmatmul__ = __pow__ = __rpow__ = _no_arithmetic

    def _identity(self) -> Hashable:
        return NamedNodes([self]).signature()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Node) or self._hash != other._hash:
            return False
        return self is other or self._identity() == other._identity()

    def __hash__(self) -> int:
        return self._hash

    def __copy__(self) -> "Node":
        return self

    def __deepcopy__(self, _: object) -> "Node":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return pickling.reduced(self)

    def __repr__(self) -> str:
        try:
            layout = NamedNodes([self])
        except NNKitError as error:
            return f"<Node of an invalid model: {error}>"
        names = [str(layout.name(node)) for node in layout.nodes]
        if len(names) > 8:
            names[4:-3] = [f"... {len(names) - 7} more"]
        return f"<Node: {', '.join(names)}>"


class Fragment(_WithHints):
    """A reusable piece of model. Each application to nodes makes fresh weights."""

    def __call__(self, *args: object, **named: object) -> Any:
        raise NotImplementedError

    def using(self, **named: object) -> "Fragment":
        """This fragment with further arguments filled in, as in `x >> nk.lstm(8).using(mask=m)`."""
        return Combinator(f"{self}.using", partial(_with_arguments, self, named))

    def __rshift__(self, other: FragmentLike) -> "Fragment":
        return Chain((*_links(self), *_links(other)))

    def __rrshift__(self, other: object) -> Any:
        return Chain((*_links(other), *_links(self))) if callable(other) else self(other)


def _with_arguments(
    fragment: Fragment, named: Mapping[str, object], /, *args: object, **more: object
) -> Model:
    return fragment(*args, **named, **more)


@dataclass(frozen=True, repr=False)
class Chain(Fragment):
    """`a >> b`. Further arguments go to the first link."""

    links: tuple[FragmentLike, ...]

    def __call__(self, *args: object, **named: object) -> Any:
        result = apply(self.links[0], *args, **named)
        for link in self.links[1:]:
            result = apply(link, result)
        return result

    def __repr__(self) -> str:
        return " >> ".join(map(repr, self.links))


@dataclass(frozen=True, eq=False, repr=False)
class Combinator(Fragment):
    """A function from nodes to nodes that takes part in `>>`.

    `expand` is a partial of a module's function, and not a closure, so that it pickles.
    """

    label: str
    expand: FragmentLike

    def __call__(self, *args: object, **named: object) -> Any:
        _bind(self, self.expand, *args, **named)
        return self.expand(*args, **named)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Combinator) and fingerprint(self) == fingerprint(other)

    def __hash__(self) -> int:
        return hash(self.label)

    def __repr__(self) -> str:
        return f"{self.label}(...)"


@dataclass(frozen=True, eq=False, repr=False)
class Layer(Fragment):
    """An immutable description of a layer, without weights: its `kind`, `options` and `name`."""

    definition: Definition
    options: Mapping[str, Any]
    name: str | None
    forward: Forward
    traits: Traits
    origin: str

    @property
    def kind(self) -> str:
        return self.definition.kind

    @property
    def short_kind(self) -> str:
        return self.definition.short_kind

    def __call__(self, *args: object, **named: object) -> Node:
        sources, wiring = jax.tree.flatten((args, named))
        for source in sources:
            if not isinstance(source, Node):
                raise BadTypeError(
                    f"{self} takes nodes, got {type(source).__name__}. Start a model with "
                    "nk.input and run it with nk.build; nk.constant makes a node of a value."
                )
        _bind(self, self.forward, None, *args, **named)
        slot = shared_slot(self.kind, Slot())
        return Node(self, tuple(sources), wiring, current_scope(), slot, origin=user_line())

    def _identity(self) -> tuple[object, ...]:
        function = self.definition.function
        return self.kind, None if is_ours(function) else function, dict(self.options)

    def __reduce__(self) -> tuple[object, ...]:
        options = {option: pickling.portable(value) for option, value in self.options.items()}
        return make_layer, (self.definition, options, self.name, self.origin)

    def __deepcopy__(self, _: object) -> "Layer":
        return self

    def __eq__(self, other: object) -> bool:
        same_name = isinstance(other, Layer) and self.name == other.name
        return same_name and fingerprint(self) == fingerprint(other)

    def __hash__(self) -> int:
        return hash((self.kind, self.name))

    def __repr__(self) -> str:
        parameters = self.definition.signature.parameters
        shown = [
            f"{option}={value!r}"
            for option, value in {**self.options, "name": self.name}.items()
            if fingerprint(value) != fingerprint(parameters[option].default)
        ]
        return f"{self.short_kind}({', '.join(shown)})"


def _snapshot(value: object) -> object:
    """A copy that later changes to the caller's lists and arrays do not reach."""
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_snapshot, value))
    if type(value) is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        value = np.array(value)
        value.flags.writeable = False
    return value


def make_layer(
    definition: Definition, options: Mapping[str, object], name: str | None, origin: str = ""
) -> Layer:
    """A layer from all its options, by name."""
    origin = origin or user_line()
    options = {option: _snapshot(value) for option, value in options.items()}
    bound = definition.signature.bind_partial()
    bound.arguments.update(options, name=name)
    try:
        check_name(name)
        forward = definition.function(*bound.args, **bound.kwargs)
    except NNKitError as error:
        label = definition.short_kind + (f" {name!r}" if name else "")
        raise type(error)(f"{label} ({origin}): {error}") from None
    if not callable(forward):
        raise BadTypeError(f"{definition.kind} must return its forward function, got {forward!r}.")
    declared = forward if isinstance(forward, Declared) else Declared(forward, Traits())
    traits = replace(
        declared.traits,
        rowwise=definition.rowwise or declared.traits.rowwise,
        positionwise=definition.positionwise or declared.traits.positionwise,
    )
    options |= {option: _snapshot(value) for option, value in declared.plain_options.items()}
    return Layer(definition, MappingProxyType(options), name, declared.forward, traits, origin)


def _bind(fragment: Fragment, function: FragmentLike, /, *args: object, **named: object) -> None:
    try:
        inspect.signature(function).bind(*args, **named)
    except TypeError as error:
        raise BadTypeError(f"{fragment} cannot take these inputs: {error}.") from None


def check_fragment(fragment: object) -> None:
    if isinstance(fragment, Node):
        raise BadTypeError(
            "Expected a layer or fragment, got a node. "
            "To apply a whole model to other nodes, use nk.as_fragment(model)."
        )
    if not callable(fragment):
        raise BadTypeError(
            f"Expected a layer, a fragment or a function of nodes, got {fragment!r}."
        )
    if hasattr(fragment, "definition") and not isinstance(fragment, Layer):
        name = getattr(fragment, "__name__", "layer")
        raise BadTypeError(f"{name} makes a layer when it is called: write {name}(...).")


def _links(fragment: FragmentLike) -> tuple[FragmentLike, ...]:
    check_fragment(fragment)
    return fragment.links if isinstance(fragment, Chain) else (fragment,)


def nodes_of(model: Model, what: str = "A model must be") -> list[Node]:
    nodes = jax.tree.leaves(model)
    if not nodes or not all(isinstance(node, Node) for node in nodes):
        hint = " Start it with nk.input(...) >> ..." if isinstance(model, Fragment) else ""
        raise BadTypeError(f"{what} a node, or a dict or tuple of nodes; got {model!r}.{hint}")
    return nodes


def apply(fragment: FragmentLike, /, *args: object, **named: object) -> Any:
    """Apply a fragment, or a plain function of nodes, and check that nodes come out."""
    check_fragment(fragment)
    label = getattr(fragment, "__name__", "A fragment")
    try:
        result = fragment(*args, **named)
    except TypeError as error:
        if isinstance(error, NNKitError) or "Node" not in str(error):
            raise
        raise BadTypeError(
            f"{label} cannot take a node. Wrap a function of arrays in nk.fn."
        ) from error
    nodes_of(result, f"{label} must return")
    return result

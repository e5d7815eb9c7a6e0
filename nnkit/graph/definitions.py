"""The `@layer` decorator, and the kinds of layer that it has seen."""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, ParamSpec, overload

import numpy as np

from nnkit import checks
from nnkit.errors import BadTypeError, BadValueError, NNKitError, suggestion
from nnkit.graph.context import Forward
from nnkit.graph.nodes import Definition, Layer, user_line
from nnkit.graph.scopes import check_name

P = ParamSpec("P")

DEFINITIONS: dict[str, Definition] = {}


def _snapshot(value: Any) -> Any:
    """A copy that later changes to the caller's lists and arrays do not reach."""
    if type(value) in (list, tuple):
        return type(value)(map(_snapshot, value))
    if type(value) is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        value = np.array(value)
        value.flags.writeable = False
    return value


def make_layer(definition: Definition, options: Mapping[str, Any], name: str | None) -> Layer:
    """A layer from all its options, by name."""
    options = {option: _snapshot(value) for option, value in options.items()}
    bound = definition.signature.bind_partial()
    bound.arguments.update(options, name=name)
    try:
        check_name(name)
        forward = definition.function(*bound.args, **bound.kwargs)
    except NNKitError as error:
        label = definition.kind.rpartition(".")[2] + (f" {name!r}" if name else "")
        raise type(error)(f"{label} ({user_line()}): {error}") from None
    if not callable(forward):
        raise BadTypeError(f"{definition.kind} must return its forward function, got {forward!r}.")
    return Layer(definition, MappingProxyType(options), name, forward, user_line())


def complete_layer(definition: Definition, options: Mapping[str, Any], name: str | None) -> Layer:
    """A layer from some of its options, with defaults for the rest."""
    bound = definition.signature.bind_partial()
    bound.arguments.update(options)
    bound.apply_defaults()
    bound.arguments.pop("name", None)
    return make_layer(definition, bound.arguments, name)


def with_options(layer: Layer, **changes: Any) -> Layer:
    return make_layer(layer.definition, {**layer.options, **changes}, layer.name)


def _define(function: Callable[..., Forward], kind: str | None, rowwise: bool) -> Definition:
    if not callable(function):
        raise BadTypeError(
            f"@layer decorates a function, got {function!r}. A kind is given as kind=."
        )
    signature, ours = inspect.signature(function), str(function.__module__).startswith("nnkit.")
    if "name" not in signature.parameters:
        raise BadTypeError(
            f"{function.__name__} must have the parameter `name: str | None = None`."
        )
    check_name(kind)
    checks.flags(rowwise=rowwise)
    kind = kind or (f"nnkit.{function.__name__.strip('_')}" if ours else function.__name__)
    if kind.startswith("nnkit.") and not ours:
        raise BadValueError(
            f"The kind {kind!r} is reserved: choose one that does not start with nnkit."
        )
    DEFINITIONS[kind] = Definition(kind, function, signature, rowwise)
    return DEFINITIONS[kind]


@overload
def layer(function: Callable[P, Forward], /) -> Callable[P, Layer]: ...
@overload
def layer(
    *, kind: str | None = None, rowwise: bool = False
) -> Callable[[Callable[P, Forward]], Callable[P, Layer]]: ...
def layer(
    function: Callable[..., Forward] | None = None,
    /,
    *,
    kind: str | None = None,
    rowwise: bool = False,
) -> Any:
    """Turn a function from options to a `forward(ctx, *inputs)` into a maker of layers.

    The function must have a `name` parameter, which the decorator handles. `kind` is what a
    saved file calls the layer, by default the function's name. `rowwise=True` promises that no
    row of a batch affects another, which lets nnkit pad batches and split them for speed.

    >>> @nk.layer
    ... def gain(start: float = 1.0, *, name: str | None = None) -> nk.Forward:
    ...     def forward(ctx: nk.Context, x: jax.Array) -> jax.Array:
    ...         factor = ctx.param("factor", x.shape[-1:], nk.initializers.full(start))
    ...         return x * jnp.broadcast_to(factor, x.shape)
    ...     return forward
    >>> init, predict = nk.build(nk.input("x", (None, 2)) >> gain(3.0))
    >>> predict(init(0), [[1, 2]]).tolist()
    [[3.0, 6.0]]
    """
    if function is None:
        return functools.partial(layer, kind=kind, rowwise=rowwise)
    definition = _define(function, kind, rowwise)
    parameters = definition.signature.parameters

    @functools.wraps(function)
    def maker(*args: Any, **named: Any) -> Layer:
        try:
            bound = definition.signature.bind(*args, **named)
        except TypeError as error:
            unknown = [option for option in named if option not in parameters]
            problem = (
                f"has no option {unknown[0]!r}. {suggestion(unknown[0], parameters)}"
                if unknown
                else f"got bad arguments: {error}."
            )
            raise BadTypeError(
                f"{function.__name__.strip('_')} ({user_line()}) {problem}"
            ) from None
        bound.apply_defaults()
        name = bound.arguments.pop("name")
        return make_layer(definition, bound.arguments, name)

    maker.definition = definition  # type: ignore[attr-defined]
    return maker

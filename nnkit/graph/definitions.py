"""The `@layer` decorator, and the registry of all kinds of layer."""

import functools
from collections.abc import Callable, Mapping
from typing import ParamSpec, overload

from nnkit import checks
from nnkit.errors import BadTypeError, BadValueError, suggestion
from nnkit.graph.context import Forward
from nnkit.graph.kinds import BUILT_IN, Definition, is_ours
from nnkit.graph.nodes import Layer, make_layer, user_line
from nnkit.graph.scopes import check_name

P = ParamSpec("P")

DEFINITIONS: dict[str, Definition] = {}  # by kind, which is how a file names a layer


def complete_layer(
    definition: Definition, options: Mapping[str, object], name: str | None
) -> Layer:
    """A layer from some of its options, with defaults for the rest."""
    bound = definition.signature.bind_partial()
    bound.arguments.update(options)
    bound.apply_defaults()
    bound.arguments.pop("name", None)
    return make_layer(definition, bound.arguments, name)


def with_options(layer: Layer, **changes: object) -> Layer:
    return make_layer(layer.definition, {**layer.options, **changes}, layer.name, layer.origin)


def _define(
    function: Callable[..., Forward], kind: str | None, rowwise: bool, positionwise: bool
) -> Definition:
    if not callable(function):
        raise BadTypeError(
            f"@layer decorates a function, got {function!r}. A kind is given as kind=."
        )
    check_name(kind)
    checks.flags(rowwise=rowwise, positionwise=positionwise)
    if is_ours(function):
        kind = BUILT_IN + function.__name__.strip("_")
    elif kind and kind.startswith(BUILT_IN):
        raise BadValueError(
            f"The kind {kind!r} is reserved: choose one that does not start with nnkit."
        )
    definition = Definition(kind or function.__name__, function, rowwise, positionwise)
    if "name" not in definition.signature.parameters:
        raise BadTypeError(
            f"{function.__name__} must have the parameter `name: str | None = None`."
        )
    return definition


def register(definition: Definition) -> Callable[..., Layer]:
    """Add a definition to `DEFINITIONS`, and return the function that makes its layers."""
    DEFINITIONS[definition.kind] = definition
    parameters = definition.signature.parameters

    @functools.wraps(definition.function)
    def maker(*args: object, **named: object) -> Layer:
        try:
            bound = definition.signature.bind(*args, **named)
        except TypeError as error:
            problem = f"got bad arguments: {error}."
            if unknown := [option for option in named if option not in parameters]:
                problem = f"has no option {unknown[0]!r}. {suggestion(unknown[0], parameters)}"
            label = definition.function.__name__.strip("_")
            raise BadTypeError(f"{label} ({user_line()}) {problem}") from None
        bound.apply_defaults()
        name = bound.arguments.pop("name")
        return make_layer(definition, bound.arguments, name)

    maker.definition = definition  # type: ignore[attr-defined]
    return maker


@overload
def layer(function: Callable[P, Forward], /) -> Callable[P, Layer]: ...
@overload
def layer(
    *, kind: str | None = None, rowwise: bool = False, positionwise: bool = False
) -> Callable[[Callable[P, Forward]], Callable[P, Layer]]: ...
def layer(
    function: Callable[..., Forward] | None = None,
    /,
    *,
    kind: str | None = None,
    rowwise: bool = False,
    positionwise: bool = False,
) -> Callable[..., object]:
    """Turn a function from options to a `forward(ctx, *inputs)` into a maker of layers.

    The function must have a `name` parameter, which the decorator handles. `kind` is what a
    saved file calls the layer, by default the function's name.

    nnkit pads and splits batches where no row affects another, and streams a layer without a cache
    where each position of `(batch, time, ...)` is treated alike and alone. It proves both from the
    traced function. Where it cannot, `rowwise=True` and `positionwise=True` promise them.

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
        return functools.partial(layer, kind=kind, rowwise=rowwise, positionwise=positionwise)
    return register(_define(function, kind, rowwise, positionwise))

"""The running state of one trace, and the `Context` through which a layer sees it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from nnkit import checks, initializers
from nnkit.compiler.keys import folded, tag
from nnkit.compiler.specs import Spec
from nnkit.compiler.stores import Store
from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import describe, is_floating, ratio, trailing, wide
from nnkit.functional.kernels.random_masks import skip_rows
from nnkit.graph.analysis import Graph, Step
from nnkit.graph.definitions import make_layer
from nnkit.graph.nodes import Layer, apply
from nnkit.graph.primitives import input
from nnkit.graph.scopes import only_within
from nnkit.initializers import InitializerLike

Call = Callable[["Frame", tuple[Any, ...], dict[str, Any]], Any]
# Stands in for each layer's call: `observer(frame, step, args, named, call)` gives its value.
Observer = Callable[["Frame", Step, tuple[Any, ...], dict[str, Any], Call], Any]


@dataclass(frozen=True)
class Frame:
    """`buffers`, `losses` and `notes` gather what the layers write; the rest is what they read."""

    store: Store
    run: Callable[["Frame", Graph, Mapping[str, Any]], Any]
    dtype: Any
    training: bool
    key: Array | None = None
    example_mask: Array | None = None
    first_row: ArrayLike | None = None  # where this slice starts in its batch
    prefix: str = ""  # what `ctx.call` puts before the names of its layers
    watch: Callable[[Step, Any], None] | None = None  # sees each step's value
    # In a repeat that runs as a loop: its counter, and what each step stands for in each turn.
    iteration: tuple[Array, Mapping[Step, Sequence[Step]]] | None = None
    observer: Observer | None = None
    times: tuple[Array, ...] = ()  # the counters of the scans around this point
    # An observer's arrays. A scan stacks them, and a branch that is not taken leaves zeros.
    notes: dict[str, Any] = field(default_factory=dict)
    buffers: dict[str, Array] = field(default_factory=dict)
    losses: dict[str, Array] = field(default_factory=dict)

    def add_losses(self, losses: Mapping[str, Array]) -> None:
        for name, value in losses.items():
            self.losses[name] = self.losses.get(name, 0) + value


def _word(what: str, name: object) -> str:
    if not isinstance(name, str) or not name or "/" in name:
        raise BadValueError(f"The name of a {what} must be a string without a slash, got {name!r}.")
    return name


class LayerContext:
    """The `Context` of one step."""

    def __init__(self, frame: Frame, step: Step) -> None:
        self._frame, self._step = frame, step
        self._layer = frame.prefix + step.owner
        self._draws: Counter[str] = Counter()
        self._buffers: dict[str, Array] = {}

    @property
    def training(self) -> bool:
        return self._frame.training

    @property
    def frozen(self) -> bool:
        return self._frame.store.is_frozen(self._layer)

    @property
    def example_mask(self) -> Array | None:
        return self._frame.example_mask

    def _get(self, name: str, shape: Sequence[int], init: InitializerLike, *rest: Any) -> Array:
        if self._frame.prefix and self._layer in self._frame.store.graph.owners:
            raise BadValueError(
                f"ctx.call and a layer of the model both use the name {self._layer!r}."
            )
        spec = Spec(checks.integers("shape", shape, 0), initializers.resolve(init), *rest)
        return self._frame.store.get(f"{self._layer}/{_word('leaf', name)}", spec)

    def param(self, name: str, shape: Sequence[int], init: InitializerLike) -> Array:
        value = self._get(name, shape, init, False)
        return value.astype(self._frame.dtype) if is_floating(value.dtype) else value

    def buffer(
        self, name: str, shape: Sequence[int], init: InitializerLike, dtype: DTypeLike | None = None
    ) -> Array:
        self._buffers[name] = self._get(name, shape, init, True, dtype)
        return self._frame.buffers.get(f"{self._layer}/{name}", self._buffers[name])

    def update(self, name: str, value: ArrayLike) -> None:
        if name not in self._buffers:
            raise BadValueError(f"Ask for the buffer {name!r} with ctx.buffer before updating it.")
        old, value = self._buffers[name], jnp.asarray(value)
        if value.shape != old.shape or (is_floating(value.dtype) and not is_floating(old.dtype)):
            raise BadValueError(f"The buffer {name!r} is {describe(old)}, got {describe(value)}.")
        if self.training and not self.frozen:
            self._frame.buffers[f"{self._layer}/{name}"] = jax.lax.stop_gradient(
                value.astype(old.dtype)
            )

    def _draw(self, purpose: str) -> Array | None:
        if self._frame.key is None:
            return None
        self._draws[purpose] += 1
        turn, twins = self._frame.iteration or (0, {})
        tags = [
            (tag(step.owner), tag(step.owner, step.use, purpose, self._draws[purpose]))
            for step in twins.get(self._step, [self._step])
        ]
        return folded(self._frame.key, *(jnp.asarray(tags)[turn] if tags[1:] else tags[0]))

    def key(self) -> Array:
        key = self._draw("")
        self._frame.store.random.add(self._step)
        if key is None:
            raise BadTypeError(
                "It needs a random key: call predict(state, x, key=jax.random.key(0))."
            )
        return key if self._frame.first_row is None else skip_rows(key, self._frame.first_row)

    def add_loss(self, name: str, value: ArrayLike) -> None:
        value, mask = wide(value), self.example_mask
        if value.ndim and mask is not None and len(mask) > 1:
            if value.shape[:1] != mask.shape:
                raise BadValueError(
                    f"The loss {name!r} must be a scalar or have the batch first, got {value.shape}."
                )
            keep = jnp.broadcast_to(trailing(mask, value.ndim), value.shape)
            value = ratio(jnp.where(keep, value, 0).sum(), keep.sum(dtype=value.dtype))
        self._frame.add_losses({_word("loss", name): value.mean()})

    def call(self, fragment: Callable[..., Any], *args: Any, name: str, **named: Any) -> Any:
        values, wiring = jax.tree.flatten((args, named))
        inputs = {f"<argument {i}>": value for i, value in enumerate(values)}
        nodes, named_nodes = jax.tree.unflatten(wiring, [input(label) for label in inputs])
        prefix = f"{self._layer}/{_word('call', name)}/"
        if isinstance(fragment, Layer):
            fragment = make_layer(fragment.definition, fragment.options, name)
            prefix = f"{self._layer}/"
        with only_within(None):
            graph = Graph(apply(fragment, *nodes, **named_nodes))
        if graph.ties or not graph.inputs.keys() <= inputs.keys():
            raise BadValueError(
                "The fragment of ctx.call can have no ties, and no inputs of its own."
            )
        frame = replace(self._frame, prefix=prefix, key=self._draw(name), observer=None)
        return frame.run(frame, graph, inputs)

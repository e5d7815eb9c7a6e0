"""The `Context` through which a layer sees its frame."""

from collections import ChainMap, Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from nnkit import checks, initializers
from nnkit.compiler.frames import Frame, Results
from nnkit.compiler.keys import folded, tag
from nnkit.compiler.planning import plan
from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import describe, is_floating, ratio, trailing, wide
from nnkit.functional.kernels.random_masks import skip_rows
from nnkit.graph.analysis import Graph, Step
from nnkit.graph.nodes import Layer, apply
from nnkit.graph.primitives import input
from nnkit.graph.scopes import only_within, stays_in_inference
from nnkit.initializers import InitializerLike
from nnkit.weights.leaves import Spec
from nnkit.weights.weight import Weight


def _word(what: str, name: object) -> str:
    if not isinstance(name, str) or not name or "/" in name:
        raise BadValueError(f"The name of a {what} must be a string without a slash, got {name!r}.")
    return name


def _spec(shape: Sequence[int], init: InitializerLike) -> Spec:
    return Spec(checks.integers("shape", shape, 0), initializers.resolve(init))


class LayerContext:
    """The `Context` of one step. Built-in layers also use its `dtype` and `weight`."""

    def __init__(self, frame: Frame, step: Step) -> None:
        self._frame = frame
        self._step = step
        self._layer = frame.prefix + step.owner
        self._draws: Counter[str] = Counter()
        self._buffers: dict[str, Array] = {}

    @property
    def training(self) -> bool:
        return self._frame.training and not stays_in_inference(self._step.node.scope)

    @property
    def frozen(self) -> bool:
        return self._frame.store.is_frozen(self._layer)

    @property
    def dtype(self) -> DTypeLike:
        return self._frame.dtype

    @property
    def example_mask(self) -> Array | None:
        self._frame.usage.example_mask = True
        return self._frame.example_mask

    def _path(self, name: str) -> str:
        if self._frame.prefix and self._layer in self._frame.store.graph.owners:
            raise BadValueError(
                f"ctx.call and a layer of the model both use the name {self._layer!r}."
            )
        return f"{self._layer}/{_word('leaf', name)}"

    def weight(self, name: str, shape: Sequence[int], init: InitializerLike) -> Weight:
        """A parameter in the form in which it is stored."""
        frame = self._frame
        updates: dict[str, Array] = {}
        buffers = ChainMap(updates, frame.buffers)
        weight = frame.store.weight(self._path(name), _spec(shape, init), buffers)
        if updates and self.training:
            frame.buffers.update(updates)
            frame.usage.example_mask = True  # they read no example, so padding does not count
        return weight.astype(self.dtype)

    def param(self, name: str, shape: Sequence[int], init: InitializerLike) -> Array:
        return self.weight(name, shape, init).dense()

    def buffer(
        self, name: str, shape: Sequence[int], init: InitializerLike, dtype: DTypeLike | None = None
    ) -> Array:
        path = self._path(name)
        spec = replace(_spec(shape, init), is_buffer=True, dtype=dtype)
        self._buffers[name] = self._frame.store.weight(path, spec, self._frame.buffers).dense()
        return self._buffers[name]

    def update(self, name: str, value: ArrayLike) -> None:
        if name not in self._buffers:
            raise BadValueError(f"Ask for the buffer {name!r} with ctx.buffer before updating it.")
        old = self._buffers[name]
        value = jnp.asarray(value)
        if value.shape != old.shape or (is_floating(value.dtype) and not is_floating(old.dtype)):
            raise BadValueError(f"The buffer {name!r} is {describe(old)}, got {describe(value)}.")
        if self.training and not self.frozen:
            self._frame.buffers[self._path(name)] = jax.lax.stop_gradient(value.astype(old.dtype))

    def _draw(self, purpose: str) -> Array | None:
        key, turn = self._frame.key, self._frame.turn
        if key is None:
            return None
        self._draws[purpose] += 1

        def tags(step: Step) -> tuple[ArrayLike, ArrayLike]:
            return tag(step.owner), tag(step.owner, step.use, purpose, self._draws[purpose])

        if turn is None or self._step not in turn.twins:
            return folded(key, *tags(self._step))
        every_turn = jnp.asarray([tags(twin) for twin in turn.twins[self._step]])
        return folded(key, *every_turn[turn.number])

    def key(self) -> Array:
        key = self._draw("")
        self._frame.usage.key = True
        if key is None:
            raise BadTypeError(
                "It needs a random key: call predict(state, x, key=jax.random.key(0))."
            )
        return key if self._frame.first_row is None else skip_rows(key, self._frame.first_row)

    def add_loss(self, name: str, value: ArrayLike) -> None:
        frame = self._frame
        name = _word("loss", name)
        value = wide(value)
        if frame.usage.losses is not None and not frame.is_nested:
            frame.usage.losses.append(value)
            return
        mask = frame.example_mask
        if value.ndim and mask is not None and len(mask) > 1:
            if value.shape[:1] != mask.shape:
                raise BadValueError(
                    f"The loss {name!r} must be a scalar or have the batch first, got {value.shape}."
                )
            keep = jnp.broadcast_to(trailing(mask, value.ndim), value.shape)
            value = ratio(jnp.where(keep, value, 0).sum(), keep.sum(dtype=value.dtype))
        frame.add_losses({name: value.mean()})

    def call(
        self, fragment: Callable[..., object], *args: object, name: str, **named: object
    ) -> object:
        values, wiring = jax.tree.flatten((args, named))
        inputs = {f"<argument {i}>": value for i, value in enumerate(values)}
        nodes, named_nodes = jax.tree.unflatten(wiring, [input(label) for label in inputs])
        prefix = f"{self._layer}/{_word('call', name)}/"
        if isinstance(fragment, Layer):
            fragment = replace(fragment, name=name)
            prefix = f"{self._layer}/"
        with only_within(None):
            graph = Graph(apply(fragment, *nodes, **named_nodes))
        if graph.ties or not graph.inputs.keys() <= inputs.keys():
            raise BadValueError(
                "The fragment of ctx.call can have no ties, and no inputs of its own."
            )
        frame = replace(
            self._frame, prefix=prefix, key=self._draw(name), observer=None, training=self.training
        )
        results: Results = {step: inputs[label] for label, step in graph.inputs.items()}
        frame.run(frame, plan(graph), results)
        return jax.tree.unflatten(graph.structure, [results[step] for step in graph.outputs])

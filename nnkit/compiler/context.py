"""Calling one layer: the `ctx` that its forward function gets, and the errors that name it."""

from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from nnkit import checks, initializers
from nnkit.compiler.chunks import CacheKind, Write, packed, reduce_blocks
from nnkit.compiler.frames import Arguments, Call, Frame, Results
from nnkit.compiler.keys import derive_key, stable_hash
from nnkit.compiler.planning import plan
from nnkit.errors import BadIndexError, BadTypeError, BadValueError, NNKitError
from nnkit.functional.arrays import (
    append_axes,
    describe,
    is_floating,
    safe_divide,
    wide,
    wide_dtype,
)
from nnkit.functional.random import skip_rows
from nnkit.graph.graph import Graph, Step
from nnkit.graph.nodes import Layer, apply
from nnkit.graph.primitives import input
from nnkit.graph.scopes import in_scope, stays_in_inference
from nnkit.graph.weights import LeafSpec, Weight
from nnkit.initializers import InitializerLike
from nnkit.weights.low_rank import LowRank

T = TypeVar("T")


def _word(what: str, name: object) -> str:
    if not isinstance(name, str) or not name or "/" in name:
        raise BadValueError(f"The name of a {what} must be a string without a slash, got {name!r}.")
    return name


def _spec(shape: Sequence[int], init: InitializerLike) -> LeafSpec:
    return LeafSpec(checks.integers("shape", shape, 0), initializers.resolve(init))


def _fits(new: Array, old: Array, shape: Sequence[int]) -> bool:
    return new.shape == tuple(shape) and (is_floating(old.dtype) or not is_floating(new.dtype))


def _check_write(name: str, cache: Any, write: Write) -> None:
    slots, axis = write.slots, write.axis
    if slots is not None and (slots.ndim != 2 or not jnp.issubdtype(slots.dtype, jnp.integer)):
        raise BadValueError(f"at= must be (batch, n) integers, got {describe(slots)}.")

    def fits(old: Array, new: Array) -> bool:
        shape = list(old.shape)
        if slots is not None:
            shape[axis] = slots.shape[1]
        return _fits(new, old, shape)

    structures = {jax.tree.structure(tree) for tree in (cache, write.value)}
    if not (len(structures) == 1 and jax.tree.all(jax.tree.map(fits, cache, write.value))):
        part = "" if slots is None else f" for {slots.shape[1]} slots of axis {axis}"
        raise BadValueError(
            f"The cache {name!r} is {describe(cache)}, got {describe(write.value)}{part}."
        )


def _promoted(first: Array, second: Array) -> DTypeLike:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(first, second)


class LayerContext:
    """The `Context` of one call of a layer. `graph/context.py` documents its methods."""

    def __init__(self, frame: Frame, step: Step, arguments: object = ()) -> None:
        self._frame = frame
        self._step = step
        self._arguments = arguments
        self._layer = frame.prefix + step.owner
        self._draws: Counter[str] = Counter()
        self._calls: Counter[str] = Counter()
        self._buffers: dict[str, Array] = {}
        self._caches: dict[str, Any] = {}  # as this call has left them so far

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

    @property
    def streaming(self) -> bool:
        return self._frame.chunk is not None

    @property
    def positions(self) -> Array:
        if self._frame.chunk is not None:
            return self._frame.chunk.positions
        shape = next((jnp.shape(x) for x in jax.tree.leaves(self._arguments)), ())
        if len(shape) < 2:
            raise BadValueError("ctx.positions needs a first input of shape (batch, time, ...).")
        return jax.lax.broadcasted_iota(jnp.int32, shape[:2], 1)

    @property
    def time_mask(self) -> Array | None:
        if self._frame.chunk is None:
            return None
        self._frame.usage.time_mask = True
        return self._frame.chunk.mask

    @property
    def max_length(self) -> int | None:
        if self._frame.chunk is None:
            return None
        self._frame.usage.max_length = True
        return self._frame.chunk.max_length

    def _path(self, name: str) -> str:
        if self._frame.prefix and self._layer in self._frame.store.graph.owners:
            raise BadValueError(
                f"ctx.call and a layer of the model both use the name {self._layer!r}."
            )
        return f"{self._layer}/{_word('leaf', name)}"

    def _trainable(self, name: str, spec: LeafSpec) -> Weight:
        frame = self._frame
        updates: dict[str, Array] = {}  # those of a spectral norm
        weight = frame.store.weight(self._path(name), spec, ChainMap(updates, frame.buffers))
        if updates and self.training:
            frame.buffers.update(updates)
            frame.usage.example_mask = True  # they read no example, so padding does not count
        return weight

    def weight(
        self, name: str, shape: Sequence[int], init: InitializerLike, *, stacked: bool = False
    ) -> Weight:
        spec = _spec(shape, init)
        if (axes := len(spec.shape) - stacked) < 2:
            raise BadValueError(
                f"The weight {name!r} must be a matrix or a kernel, got shape {spec.shape}. "
                "For a vector, use ctx.param."
            )
        weight = self._trainable(name, replace(spec, weight_axes=axes)).astype(self.dtype)
        if isinstance(weight, LowRank) and weight.dropout and self.training:
            return replace(weight, key=self.key())
        return weight

    def param(
        self, name: str, shape: Sequence[int], init: InitializerLike, dtype: DTypeLike | None = None
    ) -> Array:
        spec = _spec(shape, init)
        if dtype is None:
            return self._trainable(name, spec).astype(self.dtype).dense()
        if not is_floating(dtype := jax.dtypes.canonicalize_dtype(dtype)):
            raise BadTypeError(
                f"The parameter {name!r} must be floating. For {dtype}, use ctx.buffer."
            )
        return self._trainable(name, replace(spec, dtype=wide_dtype(dtype))).astype(dtype).dense()

    def buffer(
        self, name: str, shape: Sequence[int], init: InitializerLike, dtype: DTypeLike | None = None
    ) -> Array:
        path = self._path(name)
        spec = replace(_spec(shape, init), is_buffer=True, dtype=dtype)
        self._buffers[name] = self._frame.store.weight(path, spec, self._frame.buffers).dense()
        return self._buffers[name]

    def _cache_path(self, name: str) -> str:
        return f"{self._frame.caller}{self._step.name}/{name}"

    def cache(self, name: str, initial: Any) -> Any:
        frame, path = self._frame, self._cache_path(_word("cache", name))
        if name in self._caches:
            raise BadValueError(f"ctx.cache was asked for {name!r} twice.")
        value = initial = jax.tree.map(jnp.asarray, initial)
        if (chunk := frame.chunk) is not None:
            if any(a.shape[:1] != chunk.positions.shape[:1] for a in jax.tree.leaves(initial)):
                raise BadValueError(
                    f"The cache {name!r} must have the batch of {len(chunk.positions)} first, "
                    f"got {describe(initial)}."
                )
            frame.usage.caches[path] = initial
            value = chunk.read(path, initial)
            kind = chunk.plan.caches.get(path)
            if kind is CacheKind.FROM_INPUT or (kind and path not in chunk.stored):
                frame.writes[path] = Write(value)
        self._caches[name] = value
        return value

    def update(self, name: str, value: Any, *, at: ArrayLike | None = None, axis: int = 1) -> Any:
        if name in self._caches and name in self._buffers:
            raise BadValueError(f"A cache and a buffer both have the name {name!r}.")
        if name in self._caches:
            slots = None if at is None else jnp.asarray(at)
            write = Write(jax.tree.map(jnp.asarray, value), slots, checks.integer("axis", axis))
            return self._update_cache(name, write)
        if name not in self._buffers:
            raise BadValueError(
                f"Ask for {name!r} with ctx.buffer or ctx.cache before updating it."
            )
        if at is not None:
            raise BadValueError(f"at= is for caches, and {name!r} is a buffer.")
        old, value = self._buffers[name], jnp.asarray(value)
        if not _fits(value, old, old.shape):
            raise BadValueError(f"The buffer {name!r} is {describe(old)}, got {describe(value)}.")
        if not self.training or self.frozen:
            return old
        new = self._frame.buffers[self._path(name)] = jax.lax.stop_gradient(value.astype(old.dtype))
        return new

    def _update_cache(self, name: str, write: Write) -> Any:
        frame, old, path = self._frame, self._caches[name], self._cache_path(name)
        _check_write(name, old, write)
        chunk = frame.chunk
        if chunk is None or path not in chunk.stored:  # it may start narrower than it goes on
            old = jax.tree.map(lambda a, b: a.astype(_promoted(a, b)), old, write.value)
        write = replace(write, value=jax.tree.map(lambda a, b: b.astype(a.dtype), old, write.value))
        in_loop = chunk is not None and chunk.iteration is not None  # `old` is cut from a stack
        new = self._caches[name] = write.onto_copy(old) if in_loop else write.onto(old)
        if chunk is None:
            return new
        frame.usage.updated.add(path)
        if chunk.is_dry_run:
            initial = frame.usage.caches[path]
            write = Write(jax.tree.map(lambda a, b: a.astype(b.dtype), initial, new))
        elif not in_loop or path in frame.writes:
            stored = frame.writes[path].value if path in frame.writes else chunk.stored.get(path)
            # A cache that is stored packed, or row by row, is written where it lies.
            in_place = chunk.packs and stored is not None and not in_loop
            write = Write(packed(write).onto(packed(stored)) if in_place else new)
        frame.writes[path] = write  # a loop writes the slots of all its iterations at its end
        return new

    def reduce_cache(
        self, name: str, function: Callable[[T, Any, Array], T], initial: T, *, axis: int = 1
    ) -> T:
        if name not in self._caches:
            raise BadValueError(f"Ask for {name!r} with ctx.cache before reducing it.")
        chunk, path, cache = self._frame.chunk, self._cache_path(name), self._caches[name]
        if chunk is not None:
            chunk.by_position.add(path)
        write = self._frame.writes.get(path)
        return reduce_blocks(function, initial, cache, axis, chunk, path, write)

    def _draw(self, purpose: str) -> Array | None:
        key, iteration = self._frame.key, self._frame.iteration
        if key is None:
            return None
        self._draws[purpose] += 1

        def tags(step: Step) -> tuple[ArrayLike, ArrayLike]:
            return stable_hash(step.owner), stable_hash(
                step.owner, step.use, purpose, self._draws[purpose]
            )

        if iteration is None or self._step not in iteration.steps:
            return derive_key(key, *tags(self._step))
        for_each = jnp.asarray([tags(step) for step in iteration.steps[self._step]])
        return derive_key(key, *for_each[iteration.number])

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
            keep = jnp.broadcast_to(append_axes(mask, value.ndim), value.shape)
            value = safe_divide(jnp.where(keep, value, 0).sum(), keep.sum(dtype=value.dtype))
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
        with in_scope(None):
            graph = Graph(apply(fragment, *nodes, **named_nodes))
        if graph.ties or not graph.inputs.keys() <= inputs.keys():
            raise BadValueError(
                "The fragment of ctx.call can have no ties, and no inputs of its own."
            )
        self._calls[name] += 1
        frame = replace(
            self._frame,
            prefix=prefix,
            caller=self._cache_path(f"{name}@{self._calls[name]}/"),
            key=self._draw(name),
            observer=self._frame.observer if self.streaming else None,
            training=self.training,
        )
        results: Results = {step: inputs[label] for label, step in graph.inputs.items()}
        frame.run(frame, plan(graph), results)
        return jax.tree.unflatten(graph.structure, [results[step] for step in graph.outputs])


_OUR_ERRORS = {IndexError: BadIndexError, TypeError: BadTypeError, ValueError: BadValueError}


@contextmanager
def blamed(step: Step, inputs: list[object]) -> Iterator[None]:
    """Say which layer an error came from, what it was given, and which line added it."""
    try:
        yield
    except Exception as error:
        if getattr(error, "located", False):
            raise
        where = f"Layer {step}, given {describe(inputs)[1:-1] or 'no input'}"
        fitting = [ours for theirs, ours in _OUR_ERRORS.items() if isinstance(error, theirs)]
        if not fitting:
            error.add_note(where)
            raise
        located = fitting[0](f"{where}: {error}")
        vars(located)["located"] = True
        raise located from (None if isinstance(error, NNKitError) else error)


def forward(step: Step, frame: Frame, arguments: Arguments) -> Any:
    """Call a layer's forward function. Its operations get its name, which profilers show."""
    args, named = arguments
    name = step.name.encode(errors="backslashreplace").decode()
    with blamed(step, [*args, *named.values()]), jax.named_scope(name):
        result = step.layer.forward(LayerContext(frame, step, arguments), *args, **named)
        if result is None and not step.traits.takes_absent:
            raise BadTypeError("Its forward function returned None.")
    return result


def _observed(frame: Frame, step: Step, arguments: Arguments, call: Call) -> object:
    if frame.observer is None:
        return call(frame, arguments)
    return frame.observer(frame, step, arguments, call)


def call_step(frame: Frame, step: Step, arguments: Arguments) -> object:
    """A layer's value, or None where an absent input switches it off."""
    if not step.traits.takes_absent and any(arg is None for arg in arguments.args):
        frame.store.skipped.add(frame.prefix + step.owner)
        return None
    return _observed(frame, step, arguments, partial(forward, step))


def given(frame: Frame, step: Step, value: object) -> object:
    """The value of an input, a loop or a branch, which no forward function made."""
    if value is None:
        return None
    return _observed(frame, step, Arguments((value,), {}), lambda _, passed: passed.args[0])

"""A model's inputs: matching data to them, checking it, and giving it its dtype."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit import checks
from nnkit.compiler.host import as_array, narrowed
from nnkit.errors import BadIndexError, BadTypeError, BadValueError, listing, suggestion
from nnkit.functional.arrays import is_floating
from nnkit.graph.analysis import Graph, Step
from nnkit.graph.primitives import INPUT
from nnkit.graph.traversal import postorder

# Layers that move values about without changing them; the second kind may leave some out.
_KEEPING = {
    f"nnkit.{kind}"
    for kind in (
        (
            "reshape flatten transpose tile pad concatenate broadcast_to identity fallback "
            "hook scan_item reverse_time"
        ).split()
    )
}
_PICKING = {"nnkit.index", "nnkit.split"}


def _feeders(step: Step) -> list[Step]:
    """The steps whose values reach `step` unchanged, and `step` itself."""
    return postorder([step], lambda s: s.sources if s.kind in _KEEPING | _PICKING else ())


@dataclass(frozen=True)
class Input:
    step: Step
    shape: tuple[int | None, ...] | None
    dtype: np.dtype[Any] | None  # None where it follows the compute dtype
    optional: bool
    embeddings: tuple[Step, ...]

    @property
    def label(self) -> str:
        return f"Input {self.step.name!r}"

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if self.shape is None:
            return
        pairs = zip(self.shape, shape, strict=False)
        if len(shape) == len(self.shape) and all(size in (None, got) for size, got in pairs):
            return
        hint = "Check the data, or declare a free size as None."
        if len(shape) == len(self.shape) - 1:
            alone = all(
                size in (None, got) for size, got in zip(self.shape[1:], shape, strict=True)
            )
            hint = "An axis is missing."
            if alone:
                hint = "For one example, add the batch axis: x[None]."
            elif self.shape[-1] == 1:
                hint = "For one channel, add the last axis: x[..., None]."
        elif len(shape) == len(self.shape) + 1:
            hint = "A declared shape includes the batch axis, usually as None."
        elif len(shape) > 2 and self.shape[1:] == (*shape[2:], shape[1]):
            hint = "Channels come last: use np.moveaxis(x, 1, -1)."
        raise BadValueError(
            f"{self.label} ({self.step.layer.origin}) expected shape {self.shape}, got {shape}. {hint}"
        )

    def host_dtype(self, array: np.ndarray) -> Any:
        """The dtype in which host data is sent. Small integers, such as pixels, go as they are."""
        own = np.float64 if array.dtype.itemsize > 4 else array.dtype
        return jax.dtypes.canonicalize_dtype(own if self.dtype is None else self.dtype)

    def cast(self, x: Array, compute: Any, forced: bool) -> Array:
        """`x` in its dtype. `compute` overrides a declared floating dtype only where `forced`."""
        self.check_shape(x.shape)
        if self.dtype is None or (forced and is_floating(self.dtype)):
            return x.astype(compute)
        dtype = jax.dtypes.canonicalize_dtype(self.dtype)
        if is_floating(x.dtype) and not is_floating(dtype):
            raise BadTypeError(
                f"{self.label} must be {dtype}, got {x.dtype}. Convert it with astype."
            )
        if jnp.issubdtype(dtype, jnp.integer) and x.dtype.itemsize > dtype.itemsize:
            # Saturate, so that an id out of range stays so.
            x = jnp.clip(x, max(np.iinfo(dtype).min, np.iinfo(x.dtype).min), np.iinfo(dtype).max)
        return x.astype(dtype)


class Inputs:
    """All the inputs of a graph. `compute(step, data)` evaluates a step that has no weights."""

    def __init__(self, graph: Graph, compute: Callable[[Step, dict[str, Any]], Any]) -> None:
        self._compute = compute
        embeddings: dict[Step, list[Step]] = {step: [] for step in graph.inputs.values()}
        masks: set[Step] = set()
        for step in graph.steps:
            if step.kind == "nnkit.embedding":
                for feeder in _feeders(step.sources[0]):
                    embeddings.get(feeder, []).append(step)
            if step.kind.startswith("nnkit.") and step.kind != "nnkit.fn" and len(step.sources) > 1:
                named = step.arguments[1]
                for mask in jax.tree.leaves([named.get("mask"), named.get("where")]):
                    masks.update(_feeders(mask))
        self.specs: dict[str, Input] = {}
        for name, step in graph.inputs.items():
            options = step.layer.options
            dtype = options["dtype"] or (
                "int32" if embeddings[step] else "bool" if step in masks else None
            )
            self.specs[name] = Input(
                step,
                options["shape"],
                None if dtype is None else np.dtype(dtype),
                options["optional"],
                tuple(embeddings[step]),
            )
        self.required = [name for name, spec in self.specs.items() if not spec.optional]

    def named(self, x: Any) -> dict[str, Any]:
        """The data by input name, without the optional inputs that are absent."""
        if not isinstance(x, Mapping):
            names = self.required or list(self.specs)
            if x is not None and len(names) != 1:
                raise BadTypeError(
                    f"This model takes a dict with the inputs {listing(self.specs)}."
                )
            x = {} if x is None else {names[0]: x}
        for name in x:
            if name not in self.specs:
                raise BadValueError(f"Unknown input {name!r}. {suggestion(name, self.specs)}")
        if missing := [name for name in self.required if x.get(name) is None]:
            raise BadValueError(f"Missing input {listing(missing)}; got {listing(x)}.")
        return {name: value for name, value in x.items() if value is not None}

    def arrays(self, x: Any) -> dict[str, Any]:
        """The data by input name, as arrays in their own dtypes."""
        return {
            name: as_array(self.specs[name].label, value) for name, value in self.named(x).items()
        }

    def narrowed(self, data: Mapping[str, Any]) -> dict[str, Any]:
        """Host arrays in dtypes that reach the device unchanged."""
        result = dict(data)
        for name, value in data.items():
            if isinstance(value, np.ndarray):
                spec = self.specs[name]
                result[name] = narrowed(spec.label, value, spec.host_dtype(value))
        return result

    def stand_ins(
        self, data: Mapping[str, Any], rows: int | None = None
    ) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes and dtypes in which the data, or `rows` rows of it, would reach the device."""
        return {
            name: jax.ShapeDtypeStruct(
                array.shape if rows is None else (rows, *array.shape[1:]),
                self.specs[name].host_dtype(array)
                if isinstance(array, np.ndarray)
                else array.dtype,
            )
            for name, array in data.items()
        }

    def declared(self) -> dict[str, jax.ShapeDtypeStruct]:
        """An example of the required inputs, with one row where the batch size is free."""
        shapes = {}
        for name in self.required:
            spec = self.specs[name]
            if spec.shape is None or None in spec.shape[1:]:
                raise BadValueError(f"{spec.label} has free sizes: pass an example, as x=.")
            dtype = jax.dtypes.canonicalize_dtype(spec.dtype or np.float32)
            shapes[name] = jax.ShapeDtypeStruct([1 if n is None else n for n in spec.shape], dtype)
        return shapes

    def check_ids(self, data: Mapping[str, Any]) -> None:
        """Raise on a host id that an embedding has no row for."""
        for name, value in data.items():
            for embedding in self.specs[name].embeddings if isinstance(value, np.ndarray) else ():
                rows, source = embedding.layer.options["vocab_size"], embedding.sources[0]
                try:
                    try:
                        checks.ids_in_range("id", value, rows)
                    except BadIndexError:
                        feeders = _feeders(source)
                        plain = all(s.kind in _KEEPING | _PICKING | {INPUT} for s in feeders)
                        if not any(s.kind in _PICKING for s in feeders):
                            raise
                        if plain and not any(s.kind == "nnkit.scan_item" for s in feeders):
                            checks.ids_in_range(
                                "id", self._compute(source, self.narrowed(data)), rows
                            )
                except BadIndexError as error:
                    raise BadIndexError(f"Input {name!r}, for layer {embedding}: {error}") from None

    def prepare(self, x: Any) -> Any:
        """What `predict` does before it enters compiled code. Nothing here waits for a device."""
        if isinstance(x, Array):
            return x
        data = self.arrays(x)
        self.check_ids(data)
        return self.narrowed(data)

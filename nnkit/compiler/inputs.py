"""A model's inputs: matching data to them, checking it, and giving it its dtype."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from nnkit import checks
from nnkit.compiler.feeds import Feeds, feeds_of, is_picked, picked_values
from nnkit.compiler.host import (
    AnyArray,
    as_array,
    check_row_order,
    narrowed,
    with_columns,
)
from nnkit.compiler.padding import Padding
from nnkit.errors import BadIndexError, BadTypeError, BadValueError, listing, suggestion
from nnkit.functional.arrays import is_floating, wide_dtype
from nnkit.graph.analysis import Graph, Step

Shapes = dict[str, jax.ShapeDtypeStruct]


class Shaped(Protocol):
    """An array, or what stands for one."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[np.generic]: ...


@dataclass(frozen=True)
class Input:
    step: Step
    shape: tuple[int | None, ...] | None
    dtype: np.dtype[np.generic] | None  # None where it follows the compute dtype
    optional: bool
    columns: tuple[str | int, ...] | None
    feeds: Feeds

    @staticmethod
    def of(step: Step, feeds: Feeds) -> "Input":
        options = step.layer.options
        name = options["dtype"] or ("int32" if feeds.tables else "bool" if feeds.mask else None)
        dtype = None if name is None else np.dtype(name)
        return Input(step, options["shape"], dtype, options["optional"], options["columns"], feeds)

    @property
    def label(self) -> str:
        return f"Input {self.step.name!r}"

    @property
    def may_be_bool(self) -> bool:
        """Whether it is a mask of a user's layer, which gets bools as bools and floats as floats."""
        return self.dtype is None and self.feeds.named_mask

    def has_free_batch(self, array: Shaped) -> bool:
        return bool(array.shape) and (self.shape or (None,))[0] is None

    def stand_in(self, shape: list[int], bool_masks: bool = False) -> jax.ShapeDtypeStruct:
        dtype = self.dtype or (np.bool_ if bool_masks and self.may_be_bool else np.float32)
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))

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

    def host_dtype(self, array: np.ndarray) -> DTypeLike:
        """The dtype in which host data is sent. Small integers, such as pixels, go as they are."""
        given = np.float64 if array.dtype.itemsize > 4 else array.dtype
        return jax.dtypes.canonicalize_dtype(given if self.dtype is None else self.dtype)

    def cast(self, x: Array, compute: DTypeLike, forced: bool) -> Array:
        """`x` in its dtype. `compute` overrides a declared floating dtype only where `forced`."""
        self.check_shape(x.shape)
        if self.may_be_bool and x.dtype == bool:
            return x
        if self.dtype is None or (forced and is_floating(self.dtype)):
            return x.astype(wide_dtype(compute) if self.feeds.wide else compute)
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
    """All the inputs of a graph."""

    def __init__(self, graph: Graph) -> None:
        feeds = feeds_of(graph)
        self.specs = {name: Input.of(step, feeds[step]) for name, step in graph.inputs.items()}
        self.required = [name for name, spec in self.specs.items() if not spec.optional]
        self.padding = Padding(graph)

    def named(self, x: object) -> dict[str, AnyArray]:
        """The data by input name, without the optional inputs that are absent."""
        if not isinstance(x, Mapping):
            names = self.required or list(self.specs)
            if hasattr(x, "columns") and all(self.specs[name].columns for name in names):
                return dict.fromkeys(names, cast(AnyArray, x))  # each picks from the one frame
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
        return {name: cast(AnyArray, value) for name, value in x.items() if value is not None}

    def arrays(self, x: object) -> dict[str, AnyArray]:
        """The data by input name, as arrays in their own dtypes."""
        data = self.named(x)
        check_row_order(data)
        arrays = {}
        for name, value in data.items():
            spec = self.specs[name]
            arrays[name] = as_array(spec.label, with_columns(spec.label, value, spec.columns))
        return arrays

    def narrowed(self, data: Mapping[str, AnyArray]) -> dict[str, AnyArray]:
        """Host arrays in dtypes that reach the device unchanged."""
        result = dict(data)
        for name, value in data.items():
            if isinstance(value, np.ndarray):
                spec = self.specs[name]
                result[name] = narrowed(spec.label, value, spec.host_dtype(value))
        return result

    def stand_ins(self, data: Mapping[str, Shaped], rows: int | None = None) -> Shapes:
        """The shapes and dtypes in which the data, or `rows` rows of it, would reach the device."""
        shapes = {}
        for name, array in data.items():
            shape = array.shape if rows is None else (rows, *array.shape[1:])
            on_host = isinstance(array, np.ndarray)
            dtype = self.specs[name].host_dtype(np.asarray(array)) if on_host else array.dtype
            shapes[name] = jax.ShapeDtypeStruct(shape, dtype)
        return shapes

    def _check_table(self, name: str, table: Step, data: Mapping[str, AnyArray]) -> None:
        count, source = table.traits.ids or 0, table.sources[0]
        try:
            checks.ids_in_range("id", data[name], count)
        except BadIndexError:
            if not is_picked(source):
                raise
            if (ids := picked_values(source, self.narrowed(data))) is not None:
                checks.ids_in_range("id", ids, count)

    def check_ids(self, data: Mapping[str, AnyArray]) -> None:
        """Raise on a host id that a table has no row for, and on padding in a wrong place."""
        self.padding.check(data)
        for name, value in data.items():
            spec = self.specs[name]
            for table in spec.feeds.tables if isinstance(value, np.ndarray) else ():
                try:
                    self._check_table(name, table, data)
                except BadIndexError as error:
                    raise BadIndexError(f"Input {name!r}, for layer {table}: {error}") from None

    def prepare(self, x: object) -> Array | dict[str, AnyArray]:
        """What `predict` does before it enters compiled code."""
        if isinstance(x, Array):
            return x
        data = self.arrays(x)
        self.check_ids(data)
        return self.narrowed(data)

"""A model's inputs: matching data to them by name, checking it, and giving it its dtype.

What an input needs follows from the layers that it reaches. One that an embedding reads holds
integer ids within that table, and one that is a `mask=` holds bools.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from nnkit import checks
from nnkit.compiler.caching import jit
from nnkit.compiler.evaluation import run_graph, run_plan
from nnkit.compiler.frames import Arguments, Frame
from nnkit.compiler.host import (
    AnyArray,
    as_array,
    cast_exactly,
    check_row_order,
    is_readable,
    select_columns,
)
from nnkit.compiler.planning import plan
from nnkit.compiler.state import ModelState
from nnkit.compiler.stores import Reader
from nnkit.errors import BadIndexError, BadTypeError, BadValueError, NNKitError, listing, suggestion
from nnkit.functional.arrays import append_axes, is_floating, wide_dtype
from nnkit.graph.graph import Graph, Step
from nnkit.graph.traits import Role, Values
from nnkit.graph.traversal import postorder

Shapes = dict[str, jax.ShapeDtypeStruct]


class Shaped(Protocol):
    """An array or a `jax.ShapeDtypeStruct`."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[np.generic]: ...


@dataclass
class InputUses:
    """What layers do with an input's values, where those reach them unchanged."""

    tables: list[Step] = field(default_factory=list)  # the layers that take them as ids
    wide: bool = False  # a layer needs them in at least float32
    mask: bool = False  # a layer declares that it takes them as a mask
    named_mask: bool = False  # that, or a layer takes them as `mask=` or `where=`


def _origins(step: Step) -> list[Step]:
    """A step, and the steps whose values may come out of it unchanged."""
    return postorder([step], lambda s: s.sources if s.traits.values >= Values.PICKED else ())


def _input_uses(graph: Graph) -> dict[Step, InputUses]:
    uses = {step: InputUses() for step in graph.inputs.values()}

    def behind(argument: object) -> list[InputUses]:
        steps = [step for source in jax.tree.leaves(argument) for step in _origins(source)]
        return [uses[step] for step in steps if step.is_input]

    for step in graph.steps:
        traits = step.traits
        for use in behind(step.sources[0]) if traits.ids is not None else ():
            use.tables.append(step)
        for use in behind(step.sources[0]) if traits.wide else ():
            use.wide = True
        for name, argument in step.arguments[1].items():
            for use in behind(argument) if name in ("mask", "where", *traits.masks) else ():
                use.named_mask = True
                use.mask |= name in traits.masks
    return uses


def _evaluate(graph: Graph, data: Mapping[str, AnyArray]) -> Array | None:
    """The output of a part of a model that has no weights."""
    frame = Frame(Reader(graph, ModelState()), run_plan, np.float32, training=False)
    return run_graph(frame, graph, plan(graph), data)


@dataclass(frozen=True)
class Input:
    """One `nk.input` of a model."""

    step: Step
    uses: InputUses
    shape: tuple[int | None, ...] | None
    dtype: np.dtype[np.generic] | None  # None where it follows the compute dtype
    optional: bool
    columns: tuple[str | int, ...] | None

    @staticmethod
    def of(step: Step, uses: InputUses) -> "Input":
        options = step.layer.options
        name = options["dtype"] or ("int32" if uses.tables else "bool" if uses.mask else None)
        dtype = None if name is None else np.dtype(name)
        return Input(step, uses, options["shape"], dtype, options["optional"], options["columns"])

    @property
    def label(self) -> str:
        return f"Input {self.step.name!r}"

    @property
    def may_be_bool(self) -> bool:
        """Whether it is a mask of a user's layer, which gets bools as bools and floats as floats."""
        return self.dtype is None and self.uses.named_mask

    def has_free_batch(self, array: Shaped) -> bool:
        return bool(array.shape) and (self.shape or (None,))[0] is None

    def stand_in(self, shape: list[int], bool_masks: bool = False) -> jax.ShapeDtypeStruct:
        dtype = self.dtype or (np.bool_ if bool_masks and self.may_be_bool else np.float32)
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if self.shape is None or _fits(shape, self.shape):
            return
        hint = "Check the data, or declare a free size as None."
        if len(shape) == len(self.shape) - 1:
            hint = "An axis is missing."
            if _fits(shape, self.shape[1:]):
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
        """`x` as the layers get it. `compute` overrides a declared floating dtype only if `forced`."""
        self.check_shape(x.shape)
        if self.may_be_bool and x.dtype == bool:
            return x
        if self.dtype is None or (forced and is_floating(self.dtype)):
            return x.astype(wide_dtype(compute) if self.uses.wide else compute)
        dtype = jax.dtypes.canonicalize_dtype(self.dtype)
        if is_floating(x.dtype) and not is_floating(dtype):
            raise BadTypeError(
                f"{self.label} must be {dtype}, got {x.dtype}. Convert it with astype."
            )
        if jnp.issubdtype(dtype, jnp.integer) and x.dtype.itemsize > dtype.itemsize:
            # Saturate, so that an id out of range stays so.
            x = jnp.clip(x, max(np.iinfo(dtype).min, np.iinfo(x.dtype).min), np.iinfo(dtype).max)
        return x.astype(dtype)


def _fits(shape: tuple[int, ...], declared: tuple[int | None, ...]) -> bool:
    pairs = zip(declared, shape, strict=False)
    return len(shape) == len(declared) and all(size in (None, got) for size, got in pairs)


class Inputs:
    """All the inputs of a graph. `prepare` takes data through the other methods, in their order."""

    def __init__(self, graph: Graph) -> None:
        self.specs = {step.name: Input.of(step, uses) for step, uses in _input_uses(graph).items()}
        self.required = [name for name, spec in self.specs.items() if not spec.optional]
        self.padding = LeftPaddingCheck(graph)
        has_ids = any(spec.uses.tables for spec in self.specs.values())
        self.checks_values = has_ids or bool(self.padding.masked)  # whether `check_ids` has work

    def prepare(self, x: object) -> Array | dict[str, AnyArray]:
        """Convert and check data on the host, as `predict` does before it enters compiled code."""
        if isinstance(x, Array):
            return x
        data = self.arrays(x)
        self.check_ids(data)
        return self.narrowed(data)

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
        for name, value in data.items():
            spec = self.specs[name]
            data[name] = as_array(spec.label, select_columns(spec.label, value, spec.columns))
        return data

    def check_ids(self, data: Mapping[str, AnyArray]) -> None:
        """Raise on a host id that an embedding has no row for, and on left padding."""
        self.padding.check(data)
        self.check_id_ranges(data)

    def check_id_ranges(self, data: Mapping[str, AnyArray]) -> None:
        for name, value in data.items():
            for table in self.specs[name].uses.tables if isinstance(value, np.ndarray) else ():
                try:
                    self._check_table(table, value, data)
                except BadIndexError as error:
                    raise BadIndexError(f"Input {name!r}, for layer {table}: {error}") from None

    def _check_table(self, table: Step, ids: AnyArray, data: Mapping[str, AnyArray]) -> None:
        count, source = table.traits.ids or 0, table.sources[0]
        try:
            checks.ids_in_range("id", ids, count)
        except BadIndexError:
            # The table may get only some of the values, as with `x[:, 0]`. Then check those, if
            # they can be had without running other layers or entering a loop.
            steps = [step for step in _origins(source) if not step.is_input]
            if not any(step.traits.values is Values.PICKED for step in steps):
                raise
            if all(s.traits.role is Role.LAYER and s.traits.values >= Values.PICKED for s in steps):
                with jax.ensure_compile_time_eval():
                    picked = _evaluate(Graph(source.node), self.narrowed(data))
                if picked is not None:  # as it is without an optional input
                    checks.ids_in_range("id", picked, count)

    def narrowed(self, data: Mapping[str, AnyArray]) -> dict[str, AnyArray]:
        """The data with its host arrays in dtypes that reach the device unchanged."""
        result = dict(data)
        for name, value in data.items():
            if isinstance(value, np.ndarray):
                spec = self.specs[name]
                result[name] = cast_exactly(spec.label, value, spec.host_dtype(value))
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


def _left_padded_rows(mask: Any) -> Any:
    """Which rows of a `(batch, time)` mask start with padding. None do in a mask with gaps."""
    keep = mask.astype(bool)
    starts = keep[:, :1].any(1)
    resumes = (keep[:, 1:] & ~keep[:, :-1]).sum(1)
    has_gaps = (resumes > 1) | ((resumes > 0) & starts)
    return (resumes > 0) & ~has_gaps.any()


class LeftPaddingCheck:
    """Refuses padding at the start of a row, where a position embedding would count it.

    The padding mask is the first mask that a layer takes after such an embedding. A later one, as
    of a pooling, may leave out real tokens.
    """

    def __init__(self, graph: Graph) -> None:
        self.masked: set[str] = set()  # the layers that take a padding mask
        self._embeddings: dict[Step, Step] = {}  # for each padding mask, the embedding before it
        unmasked: dict[Step, Step] = {}  # the same for each step since which no mask has come
        for step in graph.steps:
            earlier = (unmasked[source] for source in step.sources if source in unmasked)
            embedding = next(earlier, step if step.traits.counts_positions else None)
            if embedding is None:
                continue
            mask = step.arguments[1].get("mask") if step.traits.masks else None
            if isinstance(mask, Step):
                self.masked.add(step.name)
                self._embeddings[mask] = embedding
                unmasked = {other: by for other, by in unmasked.items() if by is not embedding}
            else:
                unmasked[step] = embedding
        self._graphs = {mask: Graph(mask.node) for mask in self._embeddings if not mask.is_input}
        self._programs = {
            mask: jit(partial(_evaluate, part)) for mask, part in self._graphs.items()
        }

    def _mask_values(self, mask: Step, data: Mapping[str, AnyArray]) -> Any:
        """The mask, if it is an input or is made of inputs alone, as `ids != 0` is. Else None."""
        if (program := self._programs.get(mask)) is None:
            return data.get(mask.name)
        given = {name: data.get(name) for name in self._graphs[mask].inputs}
        try:
            return program(given) if all(map(is_readable, given.values())) else None
        except NNKitError:  # it needs weights or a key, or the model's own run will raise
            self._programs.pop(mask, None)
            return None

    def check(self, data: Mapping[str, AnyArray]) -> None:
        """Raise on left padding, where the mask can be known before the model runs."""
        for mask, embedding in self._embeddings.items():
            values = self._mask_values(mask, data)
            if not is_readable(values) or values.ndim != 2:
                continue
            if (rows := np.flatnonzero(_left_padded_rows(np.asarray(values)))).size:
                raise BadValueError(
                    f"The mask {mask.name!r} shows padding at the start of row {rows[0]}, which "
                    f"layer {embedding} would count as positions. Pad at the end, as a tokenizer "
                    'does with padding_side="right". If those steps are meant to count, give '
                    "attention the mask as mask[:, None, None]."
                )

    def with_nan_rows(self, step: Step, arguments: Arguments, y: object) -> object:
        """A layer's value `y` with NaN in left-padded rows, since compiled code cannot raise."""
        mask = arguments.named.get("mask") if step.name in self.masked else None
        if not (isinstance(mask, Array) and mask.ndim == 2):
            return y

        def poison(leaf: Array) -> Array:
            if not (is_floating(leaf.dtype) and leaf.shape[:1] == mask.shape[:1]):
                return leaf
            return jnp.where(append_axes(_left_padded_rows(mask), leaf.ndim), jnp.nan, leaf)

        return jax.tree.map(poison, y)

"""The objective of `loss=`: the model's outputs against targets, on batches `(x, y, weights)`."""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import DictKey, SequenceKey, keystr
from jax.typing import ArrayLike, DTypeLike

from nnkit.compiler.caching import jit
from nnkit.compiler.host import cast_exactly, check_row_order, select_columns
from nnkit.compiler.independence.rows import RowAnalysis, Rows, analyze_rows
from nnkit.compiler.inputs import Shaped
from nnkit.compiler.passes.logits import Wanted, with_logits
from nnkit.compiler.passes.remat import with_remat
from nnkit.compiler.programs import Program, named
from nnkit.compiler.sharding import to_host
from nnkit.compiler.state import ModelState
from nnkit.errors import BadTypeError, BadValueError, NNKitError, listing
from nnkit.functional.arrays import append_axes, describe, wide
from nnkit.graph.graph import Graph
from nnkit.losses.custom import LossInputs
from nnkit.training.data.batches import Batch, Examples
from nnkit.training.data.collators import Collated, is_dataset
from nnkit.training.data.formats import BatchFormat, KeyPath, check_lengths, is_list_of_numbers
from nnkit.training.data.padding import Padder
from nnkit.training.data.padding_checks import PaddingChecks
from nnkit.training.data.ragged import Ragged, as_rows
from nnkit.training.microbatch import rows_in_cache
from nnkit.training.objective import base, heads
from nnkit.training.objective.base import Objective, ObjectiveOptions, ObjectiveResult, StepInfo
from nnkit.training.objective.heads import OutputHead, part_of
from nnkit.training.objective.independence import are_independent, resized
from nnkit.training.sums import LAYER_LOSSES, THRESHOLD_SHIFTS, Counts, Sums

_CHECKED_BYTES = 1 << 24  # how much of a large array is checked at a time


class SupervisedObjective(Objective):
    """It has a head for each output that a loss or a metric reads."""

    def __init__(self, graph: Graph, options: ObjectiveOptions) -> None:
        to_run = with_remat(graph, options.remat)
        outputs = jax.tree.unflatten(to_run.structure, to_run.outputs)
        precision = named(options.precision)
        self.keys = heads.output_keys(outputs)
        losses = heads.losses_by_output(options.loss, self.keys)
        super().__init__(options, [key for key in losses if key is not None])
        specs, self.step_logs = heads.split_step_logs(options.metrics, self.keys)
        metrics = heads.metrics_by_output(specs, self.keys, losses)

        self.heads: list[OutputHead] = []
        logits = []
        # A float16 gradient needs the loss scale, which a fused head does not know yet.
        fuse = options.optimize and precision != "float16"
        for key in [key for key in [None, *self.keys] if key in losses or metrics.get(key)]:
            output = part_of(outputs, key)
            head = OutputHead(key, output, losses.get(key), metrics.get(key, {}), options.platform)
            self.heads.append(head)
            logits.append(Wanted(output, fuse and head.may_fuse))
        both = with_logits(to_run, logits)  # gives the model's outputs, and each head's logits
        self.program = Program(both, precision, options.optimize, graph, options.platform)

        with_loss = [head for head in self.heads if head.loss]
        self.losses = {h.log_name("loss"): self.loss_weights.get(h.key, 1.0) for h in with_loss}
        self._measures = {name: one for head in self.heads for name, one in head.measures.items()}
        self.host_metrics = {
            name: (index, metric)
            for index, head in enumerate(self.heads)
            for name, metric in head.host_metrics.items()
        }
        names = [name for head in self.heads for name in [*head.measures, *head.host_metrics]]
        taken = {name for name in names if names.count(name) > 1}
        if taken := taken | (self.host_metrics.keys() & {"loss"}):
            raise BadValueError(f"Two logs would be named {listing(taken)}.")
        if options.transform is not None:
            # Unlike an `objective=`, this one needs the whole batch's targets, for its `counts`.
            self.preprocess = self._transformed_batch
            self.compiled_transform = jit(partial(self._transformed_batch, first_row=0))
        self.padding_checks = PaddingChecks(graph, self._of_heads)
        self._row_analyses: dict[Hashable, RowAnalysis] = {}
        self._output_shapes: dict[Hashable, list[Any]] = {}

    def __call__(self, state: ModelState, batch: Batch, info: StepInfo) -> ObjectiveResult:
        x, targets, weights = batch.data
        result = self.program.apply(
            state,
            x,
            info.training,
            key=info.key,
            example_mask=None if batch.mask is None else jnp.asarray(batch.mask),
            first_row=info.first_row,
            observer=info.observer(0) if info.observer else None,
        )
        if not (result.losses or self.losses) and (info.training or not self.heads):
            raise BadValueError(
                "There is no loss: give loss= or objective=, or add one in a layer with ctx.add_loss."
            )
        outputs, logits = self._of_heads(result.outputs[0]), result.outputs[1]
        sums = self._head_sums(outputs, logits, batch)
        for head, output, y, weight in zip(self.heads, outputs, targets, weights, strict=True):
            if shifts := head.threshold_shifts(output, y, _masked(weight, batch)):
                sums[THRESHOLD_SHIFTS] = sums.get(THRESHOLD_SHIFTS, {}) | shifts
        sums = self._with_layer_losses(sums, result.losses, _real_rows(batch), info)
        for_host = {index: outputs[index] for index, _ in self.host_metrics.values()}
        return ObjectiveResult(sums, result.state.buffers, [result.notes], for_host)

    def _of_heads(self, outputs: object) -> list[Any]:
        return [part_of(outputs, head.key) for head in self.heads]

    def _head_sums(self, outputs: Sequence[Any], logits: Sequence[Any], batch: Batch) -> Sums:
        """The sums of each loss and metric, from each head's output and the logits behind it."""
        sums: Sums = {}
        for index, head in enumerate(self.heads):
            weights = _masked(batch.data.weights[index], batch)
            each = head.sums(outputs[index], logits[index], batch.data.targets[index], weights)
            sums |= zip(head.measures, each, strict=True)
        return sums

    def _head_logs(self, sums: Sums) -> dict[str, Array]:
        shifts = sums.get(THRESHOLD_SHIFTS, {})
        return {
            name: measure.result(heads.at_best_threshold(sums[name], shifts.get(name)))
            for name, measure in self._measures.items()
            if name != "loss"  # that of a single output is part of the total
        }

    def counts(self, state: ModelState, batch: Batch) -> Counts:
        """The counts follow from the targets, so XLA drops the rest of this."""
        shapes = self.output_shapes(state, batch.data.x)
        blank = jax.tree.map(lambda y: jnp.zeros(y.shape, y.dtype), shapes)
        sums = self._head_sums(blank, blank, batch)
        return {LAYER_LOSSES: _real_rows(batch)} | {name: sums[name][1] for name in self.losses}

    def output_shapes(self, state: ModelState, x: Mapping[str, Shaped]) -> list[Any]:
        """The shape and dtype of each head's output."""

        def outputs(state: ModelState, x: Mapping[str, Array]) -> list[Any]:
            result = self.program.apply(state, x, False, key=jax.random.key(0))
            return self._of_heads(result.outputs[0])

        shapes = {
            name: jax.ShapeDtypeStruct(a.shape, jax.dtypes.canonicalize_dtype(a.dtype))
            for name, a in x.items()
        }
        key = (*shapes.items(), *(leaf.shape for leaf in jax.tree.leaves(state)))
        if key not in self._output_shapes:
            self._output_shapes[key] = jax.eval_shape(outputs, state, shapes)
        return self._output_shapes[key]

    def always_finite(self, sums: Sums) -> Sequence[object]:
        built_in = [sums[name] for name, measure in self._measures.items() if measure.is_built_in]
        return [*super().always_finite(sums), *built_in]

    def check_labels(self, state: ModelState, batch: Batch) -> None:
        if any(measure.compares_rows for measure in self._measures.values()):
            return  # which would refuse a batch of one group
        shapes = self.output_shapes(state, batch.data.x)
        jax.eval_shape(lambda outputs: self._head_sums(outputs, outputs, batch), shapes)

    def formats(self) -> tuple[BatchFormat, BatchFormat]:
        format = SupervisedFormat(self)
        return format if self.preprocess is None else TransformInputFormat(format), format

    def _transformed_batch(self, batch: Batch, key: Array, first_row: ArrayLike) -> Batch:
        item = self._transformed(batch, key, first_row)
        try:
            new: Batch = jax.tree.map(jnp.asarray, SupervisedFormat(self).to_batch(item))
        except NNKitError as error:
            raise type(error)(f"The transform returned {describe(item)}. {error}") from None
        is_single_row = batch.mask is not None and new.rows == 1
        return new.with_mask(jnp.ones(1, bool)) if is_single_row else new

    # Whether a batch may be split or padded

    def analyze_rows(
        self, state: ModelState, x: Mapping[str, Shaped], training: bool
    ) -> RowAnalysis:
        """How independent the rows are in the model."""
        shapes = [(name, a.shape[1:], a.dtype) for name, a in x.items()]
        key = (training, jax.tree.structure(state), *shapes)
        if key not in self._row_analyses:
            self._row_analyses[key] = analyze_rows(self.program, state, x, training)
        return self._row_analyses[key]

    def measures_allow(
        self, model: RowAnalysis, batch: Batch, training: bool, padding: bool
    ) -> bool:
        """Whether the losses and metrics let a batch be padded or, if not `padding`, split."""
        outputs = self._of_heads(model.outputs[0])
        for head, output, *rest in zip(self.heads, outputs, *batch.data[1:], strict=True):
            measures = [a for a in head.measures.values() if not (padding and a.is_built_in)]
            if padding and not all(measure.may_be_padded for measure in measures):
                return False
            if not are_independent(measures, LossInputs(output, *resized(rest, 0)), 0, training):
                return False
        return True

    def microbatch_size(self, state: ModelState, batch: Batch) -> int:
        model = self.analyze_rows(state, batch.data.x, training=True)
        size = (
            rows_in_cache(model, state, batch.rows)
            if model.rows == Rows.INDEPENDENT
            else batch.rows
        )
        is_split = size < batch.rows and self.measures_allow(model, batch, True, padding=False)
        return size if is_split else batch.rows

    # For checkpoints

    def identity(self, sums: Sums) -> tuple[list[str], list[base.LossWeight]]:
        names = [head.log_name(a.name) for head in self.heads for a in head.measures.values()]
        return names, [self.losses.get(head.log_name("loss"), 1.0) for head in self.heads]

    def user_code(self, state: ModelState, batch: Batch, key: Array, step: Array) -> base.Calls:
        calls: base.Calls = {}
        if self.preprocess is not None:
            calls["transform"] = self.compiled_transform, batch, key
            batch = self.compiled_transform.eval_shape(batch, key)
        if not all(head.loss.is_built_in for head in self.heads if head.loss):
            outputs = self.output_shapes(state, batch.data.x)
            calls["loss"] = self._head_sums, outputs, outputs, batch
        return calls


def _masked(weights: Array | None, batch: Batch) -> Array | None:
    """A head's weights, with 0 for the batch's padding."""
    if batch.mask is None:
        return None if weights is None else wide(weights)
    if weights is None:
        return wide(batch.mask)
    return jnp.where(append_axes(jnp.asarray(batch.mask), weights.ndim), wide(weights), 0)


def _real_rows(batch: Batch) -> Array:
    return jnp.float32(batch.rows) if batch.mask is None else jnp.sum(batch.mask, dtype=jnp.float32)


def _is_tuple_of_batches(data: object) -> bool:
    return isinstance(data, tuple) and all(
        isinstance(item, tuple)
        and len(item) in (2, 3)
        and (isinstance(item[0], Mapping) or getattr(item[0], "ndim", 0) > 0)
        for item in data
    )


class SupervisedFormat(BatchFormat):
    """Matches `(x, y)` or `(x, y, weights)` to the model's inputs and heads, and checks it."""

    expected = (
        '(x, y), (x, y, weights), a dict or data set with "labels", or an iterable of such batches, '
        "unless there is an objective="
    )

    def __init__(self, objective: SupervisedObjective) -> None:
        super().__init__(objective.program.inputs)
        self.objective = objective
        self._inputs = objective.program.inputs
        self._heads = objective.heads
        self.padder = Padder(self._inputs, objective.padding_checks)
        self._collated = Collated(self._inputs, self.padder)

    def is_arrays(self, data: object) -> bool:
        if isinstance(data, Mapping) or is_dataset(data):
            return True
        if not isinstance(data, tuple) or _is_tuple_of_batches(data):
            return False
        if len(data) not in (2, 3):
            raise BadTypeError(
                f"Data must be (x, y) or (x, y, weights), got a tuple of {len(data)}."
            )
        return True

    def to_batch(self, item: object) -> Batch:
        item = self._collated.columns(item) if is_dataset(item) else item
        item = self._collated(item) if isinstance(item, Mapping) else item
        if not isinstance(item, tuple | list) or len(item) not in (2, 3):
            raise BadTypeError(
                f"Each batch must be (x, y) or (x, y, weights), got {type(item).__name__}. "
                "Whole arrays go in a tuple, as (x, y), not in a list."
            )
        x, y, weights = item if len(item) == 3 else (*item, None)
        check_row_order(x, y, weights)
        targets = self._arrays_by_head("y", y)
        for head, part in zip(self._heads, targets, strict=True):
            if part is None or isinstance(part, dict | tuple):
                takes_any = any(measure.compares_rows for measure in head.measures.values())
                if head.measures and head.is_built_in and not takes_any:
                    raise BadValueError(
                        f"y must be one array of targets, got {type(part).__name__}."
                    )
        inputs: dict[str, Any] = {**self._inputs.named(x)}
        for name, value in inputs.items():
            spec = self._specs[name]
            if spec.columns is None:
                value = self._match_columns(f"input {name!r}", value)
            inputs[name] = as_rows(spec.label, select_columns(spec.label, value, spec.columns))
        batch = Batch(Examples(inputs, targets, self._arrays_by_head("weights", weights)))
        check_lengths(batch.named_arrays())
        for name, array in inputs.items():
            spec = self._specs[name]
            shape = array.shape
            if spec.shape and spec.shape[0] and len(spec.shape) == array.ndim:
                shape = (spec.shape[0], *shape[1:])  # a declared number of rows is a batch's
            if isinstance(array, Ragged) and spec.shape and spec.shape[1:] and spec.shape[1]:
                shape = (shape[0], max(shape[1], spec.shape[1]), *shape[2:])  # it is padded to that
            spec.check_shape(shape)
        return batch

    def _by_head(self, label: str, given: object) -> list[object]:
        """The targets, if `label` is "y", or the weights, with an entry for each head."""
        outputs = self.objective.keys
        keys = [head.key for head in self._heads]
        named_keys = [key for key in keys if key is not None]
        indexed = isinstance(given, tuple) and outputs[:1] == [0] and len(given) == len(outputs)
        if named_keys and (isinstance(given, Mapping) or indexed):
            parts = heads.by_output(label, given, outputs)
            missing = [key for key in named_keys if key not in parts]
            if label == "y" and missing:
                raise BadValueError(f"y has no targets for the output {listing(missing)}.")
            whole = given if label == "y" else None  # one output's weights are not those of all
            return [whole if key is None else parts.get(key) for key in keys]
        if label == "y" and len(named_keys) > 1:
            raise BadValueError(
                f"y must be a dict with the targets of the outputs {listing(named_keys)}."
            )
        return [given] * len(keys)

    def _arrays_by_head(self, label: str, given: object) -> tuple[object, ...]:
        def arrays(place: str, path: str, value: Any) -> object:
            """A head's weights are one array. Its targets may be a dict or a tuple of them."""
            if label == "y" and isinstance(value, Mapping):
                return {key: arrays(place, f"{path}[{key!r}]", a) for key, a in value.items()}
            is_tuple = label == "y" and isinstance(value, tuple)
            if is_tuple and value and all(getattr(a, "ndim", 0) for a in value):
                return tuple(arrays(place, f"{path}[{at}]", a) for at, a in enumerate(value))
            if value is None:
                return None
            return as_rows(label + path, self._match_columns(place + path, value))

        return tuple(
            arrays(label if head.key is None else f"{label}[{head.key!r}]", "", part)
            for head, part in zip(self._heads, self._by_head(label, given), strict=True)
        )

    def cast(self, batch: Batch) -> Batch:
        def narrow(label: str, dtype: DTypeLike | None, leaf: Any) -> Any:
            is_wide = isinstance(leaf, np.ndarray) and leaf.dtype.itemsize > 4
            return cast_exactly(label, leaf, dtype) if is_wide else leaf

        x, targets, weights = batch.data
        pairs = zip(self._heads, targets, strict=True)
        targets = tuple(jax.tree.map(partial(narrow, "y", a.target_dtype), y) for a, y in pairs)
        weights = jax.tree.map(partial(narrow, "weights", np.float64), weights)
        return Batch(Examples(self._inputs.narrowed(x), targets, weights), batch.mask)

    def check(self, state: ModelState, batch: Batch, rows: int) -> None:
        """Raise on a host id, label or weight out of range."""
        shapes = self._inputs.stand_ins(batch.data.x, rows)

        def row_shape(index: int) -> tuple[int, ...]:
            return getattr(self.objective.output_shapes(state, shapes)[index], "shape", ())[1:]

        def check(examples: Examples) -> None:
            self._inputs.check_ids(examples.x)
            for index, (head, *rest) in enumerate(zip(self._heads, *examples[1:], strict=True)):
                head.validate(partial(row_shape, index), *rest)

        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(batch))
        length = max(1, _CHECKED_BYTES * batch.rows // max(size, 1))
        if length >= batch.rows:
            return check(batch.data)
        for start in range(0, batch.rows, length):
            try:
                check(jax.tree.map(lambda leaf, at=start: leaf[at : at + length], batch.data))
            except NNKitError as error:
                raise type(error)(f"Counting from row {start}: {error}") from None

    def why_empty(self, batch: Batch) -> set[str]:
        return set().union(*map(OutputHead.why_empty, self._heads, *batch.data[1:]))

    def input_shapes(self, example: Batch) -> object:
        return self._inputs.stand_ins(example.data.x)

    def class_ids(self, batch: Batch) -> np.ndarray | None:
        """The first targets that are one class a row: integers, bools, or floats that are 0 or 1."""
        for targets in jax.tree.leaves(batch.data.targets):
            is_one_a_row = math.prod(targets.shape) == len(targets)
            if is_one_a_row and (targets.dtype.kind in "biu" or np.isin(targets, (0, 1)).all()):
                return np.ravel(targets)
        return None

    def should_pad(self, state: ModelState, example: Batch, training: bool, uneven: bool) -> bool:
        if not (uneven or all(head.is_built_in for head in self._heads)):
            return False
        batch = self.cast(example)
        model = self.objective.analyze_rows(state, batch.data.x, training)
        # Where only the loss reads the mask it is free, and one program serves any length.
        is_free = model.rows == Rows.INDEPENDENT or (model.rows == Rows.MASKED and uneven)
        return is_free and self.objective.measures_allow(model, batch, training, padding=True)


class TransformInputFormat(BatchFormat):
    """Any pytree, of which `transform=` will make batches in the format `result`."""

    def __init__(self, result: SupervisedFormat) -> None:
        super().__init__(result.objective.program.inputs, result.columns)
        self._result = result
        self._transform = result.objective.compiled_transform

    def is_arrays(self, data: object) -> bool:
        return super().is_arrays(data) and not _is_tuple_of_batches(data)

    def to_batch(self, item: Any) -> Batch:
        is_pair = isinstance(item, list) and not is_list_of_numbers(item)
        return super().to_batch(tuple(item) if is_pair else item)

    def _order_columns(self, path: KeyPath, frame: Any) -> object:
        """Frames in the places of x and y are ordered as in the validation data."""
        name = None
        if path == (SequenceKey(0),) and len(self._specs) == 1:
            (name,) = self._specs
        elif len(path) == 2 and path[0] == SequenceKey(0) and isinstance(path[1], DictKey):
            name = path[1].key
        if (spec := self._specs.get(str(name))) is not None:
            if spec.columns:
                return select_columns(spec.label, frame, spec.columns)
            return self._match_columns(f"input {name!r}", frame)
        if path[:1] == (SequenceKey(1),):
            return self._match_columns(f"y{keystr(path[1:])}", frame)
        return super()._order_columns(path, frame)

    def input_shapes(self, example: Batch) -> object:
        return self._transform.eval_shape(self.cast(example), jax.random.key(0)).data.x

    def check_example(self, state: ModelState, example: Batch) -> None:
        batch = jax.tree.map(to_host, self._transform(self.cast(example), jax.random.key(0)))
        self._result.check(state, batch, batch.rows)

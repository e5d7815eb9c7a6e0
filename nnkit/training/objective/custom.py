"""The objective of `objective=`: a user's function of `(net, batch, key)`, and that `net`."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state

from nnkit import checks, initializers
from nnkit.compiler.frames import Arguments, Call, Frame, Notes, Observer
from nnkit.compiler.keys import as_key, derive_key, stable_hash
from nnkit.compiler.passes.remat import with_remat
from nnkit.compiler.programs import Program
from nnkit.compiler.shapes import Specs
from nnkit.compiler.state import ModelState, all_leaves, check_state
from nnkit.errors import BadTypeError, BadValueError, listing, suggestion
from nnkit.functional.arrays import describe, is_floating, wide
from nnkit.graph.graph import Graph, Step
from nnkit.graph.surgery import extract
from nnkit.graph.weights import LeafSpec
from nnkit.training.arguments import checked_function, is_real, scalar_logs
from nnkit.training.data.batches import Batch
from nnkit.training.data.formats import BatchFormat
from nnkit.training.objective import base, heads
from nnkit.training.objective.base import Objective, ObjectiveOptions, ObjectiveResult, StepInfo
from nnkit.training.objective.heads import STEP_LOGS, OutputKey
from nnkit.training.sums import EXTRA_LOGS, LAYER_LOSSES, Counts, Sums, total_and_count

ObjectiveFunction = Callable[["Net", Any, Array], object]
_WITHIN = "Within jax.grad, jax.vmap, a loop or another transformation in the objective"


class CustomObjective(Objective):
    def __init__(self, graph: Graph, options: ObjectiveOptions) -> None:
        if options.loss is not None:
            raise BadValueError(
                "Give loss= or objective=, not both: an objective is the whole loss."
            )
        function: Any = options.objective
        if isinstance(function, jax.stages.Wrapped):  # `net` is no array, and the step is compiled
            function = function.__wrapped__  # type: ignore[attr-defined]
        self._function = checked_function("objective", function, "net", "batch", "key")
        metrics, self.step_logs = heads.split_step_logs(options.metrics, ())
        if metrics:
            raise BadValueError(
                f"Beside an objective, the only metrics are {listing(STEP_LOGS)}, since nnkit "
                "sees no predictions or targets. Return others from it, as (loss, {name: value})."
            )
        super().__init__(options)
        self.losses = {"loss": 1.0}
        self.program = self._program_of(graph)
        self._programs: dict[OutputKey, Program] = {None: self.program}

    def _program_of(self, graph: Graph) -> Program:
        options = self.options
        to_run = with_remat(graph, options.remat)
        return Program(to_run, options.precision, options.optimize, graph, options.platform)

    def program_for(self, output: OutputKey) -> Program:
        """That of one output, which takes the whole state but only the inputs that it needs."""
        model = self.program.written.model
        keys = heads.output_keys(model)
        if output is not None and output not in keys:
            advice = suggestion(output, keys) if keys else "This model has only one."
            raise BadValueError(f"net was asked for the output {output!r}. {advice}")
        if output not in self._programs:
            part = extract(model, heads.part_of(model, output))
            self._programs[output] = self._program_of(Graph(part))
        return self._programs[output]

    def __call__(self, state: ModelState, batch: Batch, info: StepInfo) -> ObjectiveResult:
        first_row = 0 if info.first_row is None else info.first_row
        data = batch.data
        if info.training and self.options.transform is not None:
            data = self._transformed(batch, info.key, first_row)
        net_info = info._replace(key=jax.random.fold_in(info.key, first_row))
        key = derive_key(info.key, stable_hash("objective"), first_row)
        net = Net(self, state, net_info, key, is_single_row=batch.mask is not None)
        try:
            loss, logs = _loss_and_logs(self._function(net, data, key))
        except TypeError as error:
            if "forward-mode autodiff" in str(error):
                error.add_note("In the objective, take that derivative inside nk.forward_mode().")
            raise
        if info.training and not net._calls:
            raise BadValueError("The objective never calls net, so no weight would get a gradient.")
        rows = jnp.float32(batch.rows)
        extra = {name: total_and_count(value, rows) for name, value in logs.items()}
        sums: Sums = {"loss": total_and_count(loss, rows), EXTRA_LOGS: extra}
        sums = self._with_layer_losses(sums, self._layer_losses(net), rows, info)
        return ObjectiveResult(sums, net._state.buffers, net._notes)

    def _layer_losses(self, net: "Net") -> dict[str, Array]:
        """Each loss of the layers, as its mean over the calls that added it."""
        lost = sorted(net._lost_losses - net._losses.keys())
        if dropped := [name for name in lost if self.layer_weights.get(name) != 0]:
            raise BadValueError(
                f"Layers add the loss {listing(dropped)}, which cannot leave jax.grad, jax.vmap or "
                "a loop in the objective. Call net outside of those too, or drop that loss with "
                f"loss_weights={{{dropped[0]!r}: 0}}."
            )
        added = {name: jnp.stack(values).mean() for name, values in net._losses.items()}
        return added | dict.fromkeys(lost, jnp.float32(0))

    def counts(self, state: ModelState, batch: Batch) -> Counts:
        return dict.fromkeys(["loss", LAYER_LOSSES], jnp.float32(batch.rows))

    def formats(self) -> tuple[BatchFormat, BatchFormat]:
        format = BatchFormat(self.program.inputs)
        return format, format

    def leaf_specs(self, x: object, start: ModelState | None) -> Specs:
        """Where the declared inputs do not settle the leaves, `start` must have them all."""
        try:
            return super().leaf_specs(x, start)
        except BadValueError as error:
            shapes = [spec.shape for spec in self.program.inputs.specs.values()]
            if x is not None or not any(shape is None or None in shape[1:] for shape in shapes):
                raise
            if start is None:
                raise BadValueError(
                    f"{error} An objective does not show what the model's input is, so declare "
                    "its shape in nk.input, or pass state=nk.build(model)[0](key, x)."
                ) from None
        graph = self.program.graph
        return {
            path: LeafSpec(np.shape(leaf), initializers.zeros(), is_buffer=group == "buffers")
            for path, (group, leaf) in all_leaves(check_state(start)).items()
            if graph.owner_of(path.rpartition("/")[0]) not in graph.retired
        }

    def identity(self, sums: Sums) -> tuple[list[str], list[base.LossWeight]]:
        return sorted(sums[LAYER_LOSSES]), []

    def user_code(self, state: ModelState, batch: Batch, key: Array, step: Array) -> base.Calls:
        def sums(state: ModelState, batch: Batch, key: Array, step: Array) -> Sums:
            return self(state, batch, StepInfo(True, key, step)).sums

        rewritten = self.options.optimize and self.options.platform == "cpu"
        conditions = (
            f"rewritten {rewritten}{f', remat {self.options.remat}' if self.options.remat else ''}"
        )
        return {f"objective or transform | {conditions}": (sums, state, batch, key, step)}


def _loss_and_logs(returned: Any) -> tuple[Array, dict[str, Array]]:
    is_pair = isinstance(returned, tuple) and len(returned) == 2
    loss, logs = returned if is_pair else (returned, {})
    if not (is_real(loss) and is_floating(jnp.result_type(loss)) and np.size(loss)):
        raise BadTypeError(
            "The objective must return a floating loss, or (loss, logs) with a dict of scalars; "
            f"got {describe(returned)}."
        )
    logs = scalar_logs("objective", logs)
    if "loss" in logs:
        raise BadValueError("The objective's logs hold 'loss', which is the name of the total.")
    return wide(loss).mean(), logs


class Net:
    """The model, in the mode and the precision of the run.

    It gathers the statistics and the losses of its calls for the objective that made it.
    """

    def __init__(
        self,
        objective: CustomObjective,
        state: ModelState,
        info: StepInfo,
        key: Array,  # the one that the user's function gets
        is_single_row: bool,
    ) -> None:
        self._objective = objective
        self._state = state
        self._info = info
        self._key = key
        self._nested_key = _through_floats(key)
        self._is_single_row = is_single_row
        self._outermost_trace = get_opaque_trace_state()
        self._calls = 0
        self._notes: list[Notes] = []
        self._losses: dict[str, list[Array]] = defaultdict(list)
        self._lost_losses: set[str] = set()  # those that were added within a transformation

    @property
    def step(self) -> Array:
        """How many steps the run has taken. In `evaluate` it is 0."""
        return self._info.step

    def __call__(
        self,
        x: object = None,
        *,
        output: OutputKey = None,
        training: bool | None = None,
        key: Array | int | None = None,
    ) -> Any:
        """The model's output, or only the one named. Each call has a new key, unless given one."""
        training = self._info.training if training is None else training
        checks.flags(training=training)
        key = None if key is None else as_key(key)
        program = self._objective.program_for(output)
        inputs = self._inputs(program, x)
        is_nested = get_opaque_trace_state() != self._outermost_trace
        if is_nested:
            observer: Observer | None = _refusing_effects(has_key=key is not None)
            key = self._nested_key() if key is None or key is self._key else key
        else:
            observer = self._info.observer(len(self._notes)) if self._info.observer else None
            key = (
                derive_key(self._info.key, stable_hash("net"), self._calls) if key is None else key
            )
        self._calls += 1
        is_single = self._is_single_row and all(a.shape[:1] == (1,) for a in inputs.values())
        mask = jnp.ones(1, bool) if is_single else None  # without which batch norm refuses one row
        result = program.apply(
            self._state, inputs, training, key=key, example_mask=mask, observer=observer
        )
        if is_nested:
            self._lost_losses.update(result.losses)
            return result.outputs
        self._state = result.state
        self._notes.append(result.notes)
        for name, value in result.losses.items():
            self._losses[name].append(value)
        return result.outputs

    def _inputs(self, program: Program, x: object) -> Mapping[str, Array]:
        if isinstance(x, tuple):
            raise BadTypeError(
                "net takes an array, or a dict by input name, and got a tuple. Unpack the batch "
                "first, as in x, y = batch."
            )
        if isinstance(x, Mapping):
            unneeded = self._objective.program.inputs.specs.keys() - program.inputs.specs.keys()
            x = {name: value for name, value in x.items() if name not in unneeded}
        return jax.tree.map(jnp.asarray, program.inputs.arrays(x))


def _refusing_effects(has_key: bool) -> Observer:
    """An observer for a call within a transformation, which only the output can leave."""

    def observe(frame: Frame, step: Step, arguments: Arguments, call: Call) -> object:
        before = dict(frame.buffers)
        value = call(frame, arguments)
        if frame.usage.key and not has_key:
            raise BadValueError(
                f"Layer {step} draws random numbers. {_WITHIN}, every turn would draw the same: "
                "pass net(x, key=...), or training=False."
            )
        if any(new is not before.get(path) for path, new in frame.buffers.items()):
            raise BadValueError(
                f"Layer {step} updates its statistics. {_WITHIN}, that update would be lost: "
                "pass net(x, training=False) there."
            )
        return value

    return observe


def _through_floats(key: Array) -> Callable[[], Array]:
    """A function that gives the key again. `odeint` and its like can close over floats only."""
    halves = jax.lax.bitcast_convert_type(jax.random.key_data(key), jnp.uint16).astype(jnp.float32)
    return lambda: jax.random.wrap_key_data(
        jax.lax.bitcast_convert_type(halves.astype(jnp.uint16), jnp.uint32),
        impl=jax.random.key_impl(key),
    )

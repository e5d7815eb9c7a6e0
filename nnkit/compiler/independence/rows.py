"""Whether a model's batches can be padded, and whether they can be split."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import jax

from nnkit.compiler.frames import Arguments, Call, Frame
from nnkit.compiler.independence.layers import (
    PROBE_SIZE,
    LayerProver,
    added_losses,
    arrays_of,
    dependents,
    has_probe_axis,
    isolated,
)
from nnkit.compiler.inputs import Shaped
from nnkit.compiler.programs import Program
from nnkit.compiler.state import ModelState
from nnkit.errors import NNKitError
from nnkit.graph.graph import Step
from nnkit.weights.plain import Deferred


class Rows(IntEnum):
    """What is proved of the rows of a batch."""

    MIXED = 0  # nothing
    MASKED = 1  # they may interact, as in a batch norm, but padding rows do not count
    INDEPENDENT = 2  # they are independent, so a batch can be split as well as padded


class RowAnalysis(NamedTuple):
    rows: Rows
    # At `PROBE_SIZE` rows: the arrays of each step that depends on an input, and the outputs.
    shapes: Mapping[Step, list[jax.ShapeDtypeStruct]] = {}
    outputs: Any = None  # with None for a `Deferred` product


class _MixedError(Exception):
    """Ends the trace at the first layer that may mix rows."""


class _RowObserver:
    """Checks each layer in a trace on `PROBE_SIZE` rows. The `batched` steps depend on the rows."""

    def __init__(self, batched: set[Step], with_losses: bool) -> None:
        self.rows = Rows.INDEPENDENT
        self.shapes: dict[Step, list[jax.ShapeDtypeStruct]] = {}
        self._batched = batched
        self._with_losses = with_losses
        self._prover = LayerProver(axis=0)

    def __call__(self, frame: Frame, step: Step, arguments: Arguments, call: Call) -> object:
        inner = isolated(frame)
        value = call(inner, arguments)
        usage, declared = inner.usage, step.traits.rowwise
        updates = any(new is not frame.buffers.get(path) for path, new in inner.buffers.items())
        losses = added_losses(inner) if self._with_losses else []
        masks_losses = bool(losses) and step.traits.masks_losses
        # A scalar may be a sum over the rows, or a penalty on the weights: only a proof can tell.
        has_scalar_loss = not masks_losses and any(loss.ndim == 0 for loss in losses)
        can_pad = all(loss.ndim == 0 or has_probe_axis(loss, 0) for loss in losses)
        if step not in self._batched:
            # Dropout or batch norm on a constant would act anew on each part of a batch.
            can_pad &= not (usage.key or updates or usage.example_mask)
        elif value is not None:
            arrays = arrays_of(value)
            shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in arrays]
            alike = frame.iteration.steps.get(step, [step]) if frame.iteration else [step]
            self.shapes.update(dict.fromkeys(alike, shapes))
            can_pad &= declared is not False and all(has_probe_axis(a, 0) for a in arrays)
            if updates or usage.example_mask:
                can_pad &= bool(declared) and usage.example_mask
            if can_pad and (has_scalar_loss or not declared):
                can_pad = self._prover.proves(
                    frame, step, arguments, call, value=not declared, losses=bool(losses)
                )
        if not can_pad:
            raise _MixedError
        if updates or masks_losses or (usage.key and not step.traits.draws_by_row):
            self.rows = Rows.MASKED
        return value


def analyze_rows(
    program: Program,
    state: ModelState,
    x: Mapping[str, Shaped],
    training: bool,
    with_losses: bool = True,
) -> RowAnalysis:
    """What is proved of batches like `x`: of the outputs and, if asked, the losses that layers add."""
    observer = _RowObserver(dependents(program.graph, set(x), by_row=True), with_losses)

    def trace(state: ModelState, x: Mapping[str, jax.Array]) -> object:
        result = program.apply(state, x, training, key=jax.random.key(0), observer=observer)
        return jax.tree.map(
            lambda y: None if isinstance(y, Deferred) else y,
            result.outputs,
            is_leaf=lambda y: isinstance(y, Deferred),
        )

    batch = {
        name: jax.ShapeDtypeStruct((PROBE_SIZE, *a.shape[1:]), a.dtype) for name, a in x.items()
    }
    try:
        outputs = jax.eval_shape(trace, state, batch)
    except (_MixedError, NNKitError):  # the second where the model takes one batch size only
        return RowAnalysis(Rows.MIXED)
    return RowAnalysis(observer.rows, observer.shapes, outputs)

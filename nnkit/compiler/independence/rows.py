"""How far the rows of a batch are independent: whether it can be padded, and whether split."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import jax

from nnkit.compiler.frames import Arguments, Call, Frame
from nnkit.compiler.independence.layers import (
    SIZE,
    Prover,
    added_losses,
    arrays_of,
    dependents,
    has_axis,
    sealed,
)
from nnkit.compiler.inputs import Shaped
from nnkit.compiler.programs import Program
from nnkit.compiler.state import ModelState
from nnkit.errors import NNKitError
from nnkit.graph.analysis import Step
from nnkit.weights.weight import Deferred


class Rows(IntEnum):
    MIXED = 0  # nothing is proved
    MASKED = 1  # rows may meet, but padding does not count: a batch can be padded
    APART = 2  # a batch can be split as well


class Survey(NamedTuple):
    rows: Rows
    # The arrays of each step that depends on an input, at some batch size.
    shapes: Mapping[Step, list[jax.ShapeDtypeStruct]] = {}
    outputs: Any = None  # their shapes at `SIZE` rows, with None for a product that is put off


class _MixedError(Exception):
    """Ends the trace at the first layer that may mix rows."""


class _Surveyor:
    """An observer of a trace on `SIZE` rows."""

    def __init__(self, batched: set[Step], with_losses: bool) -> None:
        self.rows = Rows.APART
        self.shapes: dict[Step, list[jax.ShapeDtypeStruct]] = {}
        self._batched = batched
        self._with_losses = with_losses
        self._prover = Prover(axis=0)

    def __call__(self, frame: Frame, step: Step, arguments: Arguments, call: Call) -> object:
        inner = sealed(frame)
        value = call(inner, arguments)
        usage, declared = inner.usage, step.traits.rowwise
        updates = any(new is not frame.buffers.get(path) for path, new in inner.buffers.items())
        losses = added_losses(inner) if self._with_losses else []
        pooled = bool(losses) and step.traits.masks_losses
        # A scalar may be a sum over the rows, or a penalty on the weights: only a proof can tell.
        scalars = not pooled and any(loss.ndim == 0 for loss in losses)
        sound = all(loss.ndim == 0 or has_axis(loss, 0) for loss in losses)
        if step not in self._batched:
            # Dropout or batch norm on a constant would act anew on each slice of a batch.
            sound &= not (usage.key or updates or usage.example_mask)
        elif value is not None:
            arrays = arrays_of(value)
            shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in arrays]
            twins = frame.turn.twins.get(step, [step]) if frame.turn else [step]
            self.shapes.update(dict.fromkeys(twins, shapes))
            sound &= declared is not False and all(has_axis(a, 0) for a in arrays)
            if updates or usage.example_mask:
                sound &= bool(declared) and usage.example_mask
            if sound and (scalars or not declared):
                sound = self._prover.proves(
                    frame, step, arguments, call, value=not declared, losses=bool(losses)
                )
        if not sound:
            raise _MixedError
        if updates or pooled or (usage.key and not step.traits.draws_by_row):
            self.rows = Rows.MASKED
        return value


def survey(
    program: Program,
    state: ModelState,
    x: Mapping[str, Shaped],
    training: bool,
    with_losses: bool = True,
) -> Survey:
    """What is proved of batches like `x`: of the outputs and, if asked, the losses that layers add."""
    surveyor = _Surveyor(dependents(program.graph, set(x), by_row=True), with_losses)

    def trace(state: ModelState, x: Mapping[str, jax.Array]) -> object:
        result = program.apply(state, x, training, key=jax.random.key(0), observer=surveyor)
        return jax.tree.map(
            lambda y: None if isinstance(y, Deferred) else y,
            result.outputs,
            is_leaf=lambda y: isinstance(y, Deferred),
        )

    batch = {name: jax.ShapeDtypeStruct((SIZE, *a.shape[1:]), a.dtype) for name, a in x.items()}
    try:
        outputs = jax.eval_shape(trace, state, batch)
    except (_MixedError, NNKitError):  # the second where the model takes one batch size only
        return Survey(Rows.MIXED)
    return Survey(surveyor.rows, surveyor.shapes, outputs)

"""Proving that one layer treats the indices of an axis independently, during a trace of its model."""

from collections.abc import Callable, Hashable
from dataclasses import replace

import jax
from jax import Array

from nnkit.compiler.frames import Arguments, Call, Frame, Usage
from nnkit.compiler.independence.proof import is_independent
from nnkit.functional.arrays import describe, is_floating
from nnkit.functional.derivatives import forward_mode
from nnkit.graph.fingerprints import fingerprint
from nnkit.graph.graph import Graph, Step
from nnkit.graph.scopes import stays_in_inference
from nnkit.weights.plain import Deferred

# The size of the axis in that trace: a prime, which other axes seldom hold.
PROBE_SIZE = 1009


def dependents(graph: Graph, inputs: set[str], by_row: bool = False) -> set[Step]:
    """The steps that depend on any of these inputs or, if `by_row`, on their rows."""
    steps = {step for name, step in graph.inputs.items() if name in inputs}
    for step in graph.steps:
        if not steps.isdisjoint(step.sources) and not (by_row and step.traits.batch_free):
            steps.add(step)
    return steps


def has_probe_axis(array: object, axis: int) -> bool:
    """Whether an array has the axis of `PROBE_SIZE` at this position, and nowhere else."""
    shape = getattr(array, "shape", ())
    places = [place for place, size in enumerate(shape) if size and size % PROBE_SIZE == 0]
    return places == [axis] and shape[axis] == PROBE_SIZE


def arrays_of(value: object) -> list[Array]:
    """The arrays of a layer's value that are made from its inputs."""
    return jax.tree.leaves(value.x if isinstance(value, Deferred) else value)


def isolated(frame: Frame) -> Frame:
    """A copy of a frame, from which to read what one layer asks for and writes."""
    return replace(
        frame, buffers=dict(frame.buffers), losses={}, is_nested=False, usage=Usage(losses=[])
    )


def added_losses(frame: Frame) -> list[Array]:
    """The losses in an `isolated` frame: as they were given, or their means if they left a loop."""
    return [*(frame.usage.losses or ()), *frame.losses.values()]


def with_tangents(function: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
    """A function of arrays that gives the results of `function`, and then their derivatives."""

    def both(*arrays: Array) -> list[Array]:
        floats = {place: a for place, a in enumerate(arrays) if is_floating(a.dtype)}

        def of_floats(floats: dict[int, Array]) -> list[Array]:
            return function(*(floats.get(place, a) for place, a in enumerate(arrays)))

        if not floats:
            return function(*arrays)
        primals, tangents = jax.jvp(of_floats, [floats], [floats])
        return [*primals, *(a for a in tangents if is_floating(a.dtype))]

    return both


class LayerProver:
    """Proves layers independent along one axis. Equal layers with equal shapes share a proof."""

    def __init__(self, axis: int) -> None:
        self._axis = axis
        self._proved: dict[Hashable, bool] = {}

    def proves(
        self,
        frame: Frame,
        step: Step,
        arguments: Arguments,
        call: Call,
        *,
        value: bool,
        losses: bool,
    ) -> bool:
        """Whether a layer's `value`, its `losses` or both are independent, in training with derivatives."""
        mode = stays_in_inference(step.node.scope)
        key = (fingerprint(step.layer), mode, describe(arguments), value, losses)
        if key in self._proved:
            return self._proved[key]
        leaves, structure = jax.tree.flatten(arguments)
        places = [place for place, leaf in enumerate(leaves) if has_probe_axis(leaf, self._axis)]

        def results(*arrays: Array) -> list[Array]:
            inner = replace(isolated(frame), example_mask=None)
            changed = dict(zip(places, arrays, strict=True))
            given = [changed.get(place, leaf) for place, leaf in enumerate(leaves)]
            output = call(inner, jax.tree.unflatten(structure, given))
            return [*(arrays_of(output) if value else ()), *(added_losses(inner) if losses else ())]

        traced = with_tangents(results) if frame.training else results
        shapes = [jax.ShapeDtypeStruct(leaves[at].shape, leaves[at].dtype) for at in places]
        with forward_mode():  # nnkit's reverse rules are true derivatives, so they can be left out
            self._proved[key] = is_independent(traced, shapes, self._axis, frame.training)
        return self._proved[key]

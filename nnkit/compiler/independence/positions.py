"""Whether a model can run one position at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from nnkit.compiler.calls import blamed
from nnkit.compiler.context import LayerContext
from nnkit.compiler.frames import Arguments, Call, Frame
from nnkit.compiler.independence.layers import SIZE, Prover, arrays_of, has_axis
from nnkit.errors import NNKitError
from nnkit.graph.analysis import Step
from nnkit.graph.decoding import Cursor


class Obstacle(NamedTuple):
    step: Step
    reason: str


class ObstacleError(Exception):
    """Ends the trace at the first layer that needs the whole sequence."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


class PositionSurveyor:
    """An observer of a trace on `SIZE` positions. `timed` are the steps that depend on them."""

    def __init__(self, timed: set[Step]) -> None:
        self._timed = timed
        self._prover = Prover(axis=1)

    def __call__(self, frame: Frame, step: Step, arguments: Arguments, call: Call) -> object:
        if step not in self._timed:
            return call(frame, arguments)
        if (decoding := step.traits.decoding) and not (decoding.source or decoding.gives_pairs):
            x, *others = jax.tree.leaves(arguments)
            if others:
                raise ObstacleError(Obstacle(step, "has a second input, such as a context"))
            # One token shows the shape. All of them might be more than the layer's `max_length`.
            cursor = Cursor(jnp.zeros(len(x), jnp.int32), capacity=1)
            with blamed(step, [x]):
                cache = decoding.start(LayerContext(frame, step), x[:, :1], cursor)
                y, _ = decoding.step(LayerContext(frame, step), x[:, :1], cache, cursor)
            return jnp.broadcast_to(y, (len(y), SIZE, *y.shape[2:]))

        mixing = ObstacleError(Obstacle(step, "may mix positions, or depend on them"))
        declared = step.traits.positionwise
        if declared is False or step.is_control:
            raise mixing
        try:
            value = call(frame, arguments)
        except NNKitError:  # it takes some lengths only, or is at fault: a real run will tell
            raise mixing from None
        if not all(has_axis(array, 1) for array in arrays_of(value)):
            raise mixing
        if declared or self._prover.proves(frame, step, arguments, call, value=True, losses=False):
            return value
        raise mixing

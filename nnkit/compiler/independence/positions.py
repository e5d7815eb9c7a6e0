"""Whether a model can run one position at a time."""

import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nnkit.compiler.calls import blamed
from nnkit.compiler.context import LayerContext
from nnkit.compiler.frames import Arguments, Call, Frame
from nnkit.compiler.independence.layers import SIZE, Prover, arrays_of, has_axis
from nnkit.errors import NNKitError
from nnkit.graph.analysis import Step
from nnkit.graph.decoding import Cursor, Decoding
from nnkit.graph.traits import Values

_MIXES = "may mix positions, or depend on them"


class Obstacle(NamedTuple):
    step: Step
    reason: str


class ObstacleError(Exception):
    """Ends the trace at the first layer that needs the whole sequence."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


def by_name(step: Step, arguments: Arguments) -> tuple[Any, dict[str, Any]]:
    """A layer's first argument, and by name those of the others that are not absent."""
    bound = inspect.signature(step.layer.forward).bind(None, *arguments.args, **arguments.named)
    _, (_, first), *further = bound.arguments.items()
    return first, {name: value for name, value in further if value is not None}


def _one_step(frame: Frame, step: Step, decoding: Decoding, arguments: Arguments) -> object:
    """One token shows the shape. All of them might be more than the layer's `max_length`."""
    x, further = by_name(step, arguments)
    cursor = Cursor(jnp.zeros(len(x), jnp.int32), capacity=1)
    further |= {name: further[name][:, :1] for name in decoding.by_token if name in further}
    with blamed(step, [x, *further.values()]):
        cache = decoding.start(LayerContext(frame, step), x[:, :1], cursor, **further)
        y, _ = decoding.step(LayerContext(frame, step), x[:, :1], cache, cursor, **further)
    if decoding.gives_pairs:
        return y
    return jax.tree.map(lambda a: jnp.broadcast_to(a, (len(a), SIZE, *a.shape[2:])), y)


class PositionSurveyor:
    """An observer of a trace on `SIZE` positions. `timed` are the steps that depend on them."""

    def __init__(self, timed: set[Step]) -> None:
        self._timed = timed
        self._prover = Prover(axis=1)

    def _gives_pairs(self, step: Step) -> bool:
        decoding = step.traits.decoding
        return step in self._timed and decoding is not None and decoding.gives_pairs

    def _gives_more(self, step: Step) -> bool:
        decoding = step.traits.decoding
        return step in self._timed and decoding is not None and decoding.gives_more

    def _check_arguments(self, step: Step, decoding: Decoding, arguments: Arguments) -> None:
        first, sources = by_name(step, Arguments(*step.arguments))
        x, given = by_name(step, arguments)
        is_sequence = first in self._timed and has_axis(x, 1)
        if not is_sequence or (decoding.source and decoding.source not in given):
            raise ObstacleError(Obstacle(step, _MIXES))
        for name, value in given.items():
            steps = jax.tree.leaves(sources[name])
            is_fixed = name in decoding.fixed and self._timed.isdisjoint(steps)
            is_pairs = name in decoding.pairs and all(map(self._gives_pairs, steps))
            is_timed = self._timed.issuperset(steps) and has_axis(value, 1) and value.ndim == 2
            if not (is_fixed or is_pairs or (is_timed and name in decoding.by_token)):
                reason = f"has a second input, {name}=, that its cache cannot follow"
                raise ObstacleError(Obstacle(step, reason))

    def __call__(self, frame: Frame, step: Step, arguments: Arguments, call: Call) -> object:
        if step not in self._timed:
            return call(frame, arguments)
        mixing = ObstacleError(Obstacle(step, _MIXES))
        if decoding := step.traits.decoding:
            self._check_arguments(step, decoding, arguments)
            return _one_step(frame, step, decoding, arguments)
        if any(self._gives_pairs(source) for source in step.sources):
            raise mixing
        reads_a_tuple = any(map(self._gives_more, step.sources))
        if reads_a_tuple and step.traits.values < Values.PICKED:
            raise mixing
        declared = step.traits.positionwise
        if declared is False or step.is_control:
            raise mixing
        try:
            value = call(frame, arguments)
        except NNKitError:  # it takes some lengths only, or is at fault: a real run will tell
            raise mixing from None
        if not all(
            has_axis(array, 1) for array in ([value] if reads_a_tuple else arrays_of(value))
        ):
            raise mixing
        if declared or self._prover.proves(frame, step, arguments, call, value=True, losses=False):
            return value
        raise mixing

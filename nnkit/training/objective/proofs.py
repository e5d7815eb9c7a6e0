"""Whether a loss or a metric treats examples apart, so that it may get them in parts or padded."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.independence.layers import SIZE, has_axis, with_tangents
from nnkit.compiler.independence.proof import adds_up, treats_apart
from nnkit.errors import BadValueError
from nnkit.functional.derivatives import forward_mode
from nnkit.losses.alignment import Arguments, aligned
from nnkit.training.objective.measures import Measure


def resized(tree: object, axis: int, size: int = SIZE) -> Any:
    """The shapes of a tree's arrays, with that size on an axis."""

    def one(leaf: Array) -> jax.ShapeDtypeStruct:
        shape = (*leaf.shape[:axis], size, *leaf.shape[axis + 1 :])
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(leaf.dtype))

    return jax.tree.map(one, tree)


class _Function:
    """A measure of the user's, as a function of those of its arguments that have the axis."""

    def __init__(self, measure: Measure, arguments: Arguments, axis: int) -> None:
        def lined_up(arguments: Arguments) -> Arguments:
            return aligned(measure.name, measure.call, arguments, not measure.is_tally)[0]

        self._measure = measure
        self._leaves, self._structure = jax.tree.flatten(jax.eval_shape(lined_up, arguments))
        self._places = [at for at, leaf in enumerate(self._leaves) if has_axis(leaf, axis)]
        self.shapes = [self._leaves[at] for at in self._places]

    def __call__(self, *arrays: Array) -> list[Array]:
        given = dict(zip(self._places, arrays, strict=True))
        leaves = [
            given[at] if at in given else jnp.zeros(leaf.shape, leaf.dtype)
            for at, leaf in enumerate(self._leaves)
        ]
        results = self._measure.call(jax.tree.unflatten(self._structure, leaves))
        return [jnp.asarray(result) for result in jax.tree.leaves(results)]

    def keeps(self, axis: int, size: int) -> bool:
        """Whether its values have the axis at this size. At size one, `squeeze` would take it."""
        try:
            results = jax.eval_shape(self, *resized(self.shapes, axis, size))
        except Exception:  # an error that matters comes again from the real call
            return False
        return self._measure.is_tally or [a.shape[axis : axis + 1] for a in results] == [(size,)]


def _is_proved(measure: Measure, arguments: Arguments, axis: int, training: bool) -> bool:
    try:
        function = _Function(measure, arguments, axis)
    except BadValueError:  # an error that matters comes again from the real call
        return False
    if not (function.keeps(axis, SIZE) and function.keeps(axis, 1)):
        return False
    if measure.is_tally:
        return adds_up(function, function.shapes, axis)
    differentiated = training and not measure.is_metric
    traced = with_tangents(function) if differentiated else function
    return treats_apart(traced, function.shapes, axis, differentiated)


def are_apart(measures: Sequence[Measure], arguments: Arguments, axis: int, training: bool) -> bool:
    """Whether all these sums may be taken over parts of an axis, whose size here is `SIZE`."""
    if any(measure.compares_rows for measure in measures):
        return False
    if arguments.weights is None:  # a metric of sums would make its own, by `len`
        arguments = arguments._replace(weights=jax.ShapeDtypeStruct((SIZE,), np.float32))
    users = [measure for measure in measures if not measure.is_ours]
    with forward_mode():  # nnkit's reverse rules are true derivatives
        return all(_is_proved(measure, arguments, axis, training) for measure in users)

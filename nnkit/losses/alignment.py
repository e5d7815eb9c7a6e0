"""Lining up predictions and targets for a function that nnkit did not write.

Predictions `(n, 1)` minus targets `(n,)` are `(n, n)`. But a function may be written for just those
shapes, or compare all pairs on purpose. So it is traced, and its arguments gain or lose a last axis
of size one only where it would fail, or broadcast the rows of one against the rows of another.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from nnkit.errors import warn
from nnkit.functional.arrays import describe
from nnkit.losses.row_flow import RowFlow

Shape = tuple[int, ...]
_TRIAL_ROWS = 132  # few axes have this size, and rows can be taken in twos, threes or fours
_MOST_COMBINATIONS = 32


class Arguments(NamedTuple):
    """Each is an array, a tree of arrays, or None."""

    predictions: object
    targets: object
    weights: object


Scoring = Callable[[Arguments], Any]


class Trial(NamedTuple):
    """A trace of the function, on a batch of `flow.rows` rows."""

    flow: RowFlow
    shapes: list[Shape]  # of the leaves of its result


class _Leaves:
    """The arrays among a function's arguments, which it can be tried on in other shapes."""

    def __init__(self, function: Scoring, arguments: Arguments) -> None:
        self._function = function
        self._arrays, self._structure = jax.tree.flatten(arguments)
        self.shapes: list[Shape] = [array.shape for array in self._arrays]
        self._sources: list[str] = []
        for source, tree in arguments._asdict().items():
            self._sources += [source] * len(jax.tree.leaves(tree))
        batched = [shape for shape in self.of("targets") + self.shapes if shape]
        self.rows = batched[0][0] if batched else 0
        self.other_sizes = {size for shape in self.shapes for size in shape[1:]}

    def of(self, source: str) -> list[Shape]:
        pairs = zip(self._sources, self.shapes, strict=True)
        return [shape for name, shape in pairs if name == source]

    def reshaped(self, shapes: list[Shape]) -> Arguments:
        pairs = zip(self._arrays, shapes, strict=True)
        return jax.tree.unflatten(self._structure, [array.reshape(shape) for array, shape in pairs])

    def trial_sizes(self) -> list[int]:
        """A batch size that no axis has, and then the real one, for a function that needs it."""
        taken = {self.rows, *self.other_sizes}
        unused = next(size for size in itertools.count(_TRIAL_ROWS, 12) if size not in taken)
        distinct = self.rows > 1 and self.rows not in self.other_sizes
        return [unused, self.rows] if distinct else [unused]

    def trial(self, shapes: list[Shape], rows: int) -> Trial | None:
        """The function on these shapes with another batch size, or None if it fails there."""

        def call(*arrays: jax.Array) -> object:
            return self._function(jax.tree.unflatten(self._structure, arrays))

        stand_ins = []
        for array, shape in zip(self._arrays, shapes, strict=True):
            resized = (rows, *shape[1:]) if shape[:1] == (self.rows,) else shape
            dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
            stand_ins.append(jax.ShapeDtypeStruct(resized, dtype))
        try:
            program = jax.make_jaxpr(call)(*stand_ins)
        except Exception:  # an error that matters comes again from the real call
            return None
        result_shapes = [getattr(value, "shape", ()) for value in program.out_avals]
        return Trial(RowFlow.of(program, self._sources, rows), result_shapes)

    def _changes(self, freely: bool) -> tuple[dict[int, Shape], dict[int, Shape]]:
        """The leaves that may gain a last axis of size one and those that may lose it, by index.

        A new axis must match the other side, lest it spread over many columns. With `freely`,
        flat targets may gain one anyway, for a function that takes one column of its predictions.
        """
        longer, shorter = {}, {}
        for index, (source, shape) in enumerate(zip(self._sources, self.shapes, strict=True)):
            if source == "weights" or shape[:1] != (self.rows,):
                continue
            opposite = self.of("predictions" if source == "targets" else "targets")
            meets_a_table = len(shape) == 1 and any(len(other) > 1 for other in opposite)
            if len(shape) > 1 and shape[-1] == 1:
                shorter[index] = shape[:-1]
            elif (*shape, 1) in opposite or (freely and source == "targets" and meets_a_table):
                longer[index] = (*shape, 1)
        return longer, shorter

    def alternatives(self, freely: bool) -> Iterator[list[Shape]]:
        """Other shapes for the leaves. Longer ones come first: a function may reduce the last axis."""
        longer, shorter = self._changes(freely)
        changes = longer | shorter
        counts = range(1, len(changes) + 1)
        combinations = itertools.chain(*(itertools.combinations(changes, n) for n in counts))
        all_matching = tuple(self._changes(freely=False)[0])
        choices = [all_matching, *itertools.islice(combinations, _MOST_COMBINATIONS)]
        for chosen in filter(None, dict.fromkeys(choices)):
            yield [changes[i] if i in chosen else shape for i, shape in enumerate(self.shapes)]

    def broadcasts_across_ranks(self) -> bool:
        """Whether the function works only by lining up the last axes of arrays of unequal rank."""
        ranks = {len(shape) for shape in self.shapes}
        if len(ranks) == 1 or self.trial(self.shapes, self.rows) is None:
            return False
        with jax.numpy_rank_promotion("raise"):
            return self.trial(self.shapes, self.rows) is None


def _pairs_rows(trial: Trial, as_given: Trial | None, batch_first: bool) -> bool:
    if as_given and trial.flow.poolings > as_given.flow.poolings:
        return False  # what was meant for the last axis now reduces the batch
    leading = [shape[:1] for shape in trial.shapes]
    return not trial.flow.displaced and (not batch_first or leading == [(trial.flow.rows,)])


def aligned(
    name: str, function: Scoring, arguments: Arguments, batch_first: bool
) -> tuple[Arguments, Trial | None]:
    """The arguments in shapes that let `function` pair their rows, and its trace on such shapes.

    `batch_first` says that the function returns one array, with an entry for each row.
    """
    arrays = jax.tree.leaves(arguments)
    if not all(isinstance(array, jax.Array | np.ndarray) for array in arrays):
        return arguments, None
    leaves = _Leaves(function, arguments)
    as_given = None
    for rows in leaves.trial_sizes():
        as_given = leaves.trial(leaves.shapes, rows)
        if as_given and not as_given.flow.crossed:
            return arguments, as_given
        for shapes in leaves.alternatives(freely=as_given is not None):
            trial = leaves.trial(shapes, rows)
            if trial and _pairs_rows(trial, as_given, batch_first):
                return leaves.reshaped(shapes), trial
        if as_given:
            break
    by_coincidence = leaves.rows > 1 and leaves.rows in leaves.other_sizes
    if (as_given or by_coincidence) and leaves.broadcasts_across_ranks():
        warn(
            f"{name} broadcasts the batch axis against another axis, and so mixes examples. It got "
            f"predictions {describe(arguments.predictions)} and targets {describe(arguments.targets)}. "
            "Give what it combines one rank, as with targets[:, None]."
        )
    return arguments, as_given

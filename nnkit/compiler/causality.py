"""Finding out whether a model can stream, and how: one abstract trace on a trial chunk.

The chunk's length is a prime that no other axis has, so each array shows where its time axis is.
A layer that gets such an array must promise to be causal, by asking for a cache, or be
position-wise, by its declaration or by a proof from its jaxpr. No sample value counts.
"""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr, Var

from nnkit.compiler.chunks import CacheKind, Caches, Chunk, StreamedLayer, StreamPlan
from nnkit.compiler.frames import Arguments, Call, Frame, Usage
from nnkit.compiler.independence.proof import is_independent
from nnkit.errors import BadValueError
from nnkit.functional.arrays import describe
from nnkit.graph.fingerprints import fingerprint
from nnkit.graph.graph import Step
from nnkit.graph.traits import Values

_PRIMES = (1009, 1013, 1019, 1021, 1031, 1033)
TRIAL_MAX_LENGTH = 1040

_MIXES = "may mix positions, or depend on them"
_PROMISE = (
    " A causal layer of yours streams once it keeps what it needs in ctx.cache; one that treats "
    "each position alike and alone can say so with @nk.layer(positionwise=True)."
)


class CannotStreamError(BadValueError):
    """`cause` names the layer that needs the whole sequence."""

    located = True

    def __init__(self, cause: str) -> None:
        super().__init__(f"This model cannot stream, since {cause}")
        self.cause = cause


@jax.tree_util.register_static
@dataclass(frozen=True)
class WholeSequence:
    """Stands for an output that no chunk can give, such as the final state of an LSTM."""


def trial_length(*trees: object) -> int:
    """A chunk length that divides no size of these arrays."""
    sizes = {size for leaf in jax.tree.leaves(trees) for size in leaf.shape if size}
    return next((p for p in _PRIMES if all(size % p for size in sizes)), _PRIMES[0])


def without_whole_outputs(value: object, axes: Sequence[int | None]) -> object:
    """A layer's value, with `WholeSequence` for each array that has no time axis."""
    leaves, structure = jax.tree.flatten(value)
    pairs = zip(leaves, axes, strict=True)
    return jax.tree.unflatten(
        structure, [WholeSequence() if axis is None else a for a, axis in pairs]
    )


def _has_whole_outputs(tree: object) -> bool:
    leaves = jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, WholeSequence))
    return any(isinstance(leaf, WholeSequence) for leaf in leaves)


def _reached(jaxpr: Jaxpr, inputs: Sequence[Var], caches: Caches) -> set[str]:
    """Which caches, the first results of a program, the values of these inputs may reach."""
    reached = set(inputs)

    def is_reached(atom: object) -> bool:
        return isinstance(atom, Var) and atom in reached

    for equation in jaxpr.eqns:
        if any(map(is_reached, equation.invars)):
            reached.update(equation.outvars)
    paths = [path for path in sorted(caches) for _ in jax.tree.leaves(caches[path])]
    return set(itertools.compress(paths, map(is_reached, jaxpr.outvars)))


class StreamTracer:
    """The observer of the trial chunk. It fills in `plan`, or raises `CannotStreamError`."""

    def __init__(self, length: int) -> None:
        self.plan = StreamPlan()
        self._length = length
        self._values: dict[str, Any] = {}  # the shapes of each streamed layer's value
        self._proved: dict[Hashable, bool] = {}

    def chunk(self, batch: int) -> Chunk:
        positions = jnp.zeros((batch, self._length), jnp.int32)
        return Chunk(self.plan, positions, positions == 0, TRIAL_MAX_LENGTH, {})

    def _time_axes(self, tree: object) -> list[int | None]:
        """That of each array: None where it has none, and 0 where no chunk could be cut from it."""

        def axis(shape: tuple[int, ...]) -> int | None:
            sizes = [size if isinstance(size, int) else 0 for size in shape]
            places = [at for at, size in enumerate(sizes) if size and size % self._length == 0]
            is_plain = len(places) == 1 and shape[places[0]] == self._length
            return places[0] if is_plain else 0 if places else None

        return [axis(jnp.shape(leaf)) for leaf in jax.tree.leaves(tree)]

    def check_output(self, step: Step, value: object) -> None:
        if _has_whole_outputs(value) or set(self._time_axes(value)) != {1}:
            raise CannotStreamError(
                f"layer {step} is an output, and does not give (batch, time, ...) for each chunk. "
                "Pick the part that does, as in node[0]."
            )

    def __call__(self, frame: Frame, step: Step, arguments: Arguments, call: Call) -> object:
        axes = self._time_axes(arguments)
        is_called = bool(frame.caller)  # by another layer, which has to answer for it
        if 1 not in axes and (is_called or not any(axes)):
            return call(frame.without_chunk(), arguments)
        path, mixes = frame.caller + step.name, f"layer {step} {_MIXES}.{_PROMISE}"
        reads_whole = _has_whole_outputs(arguments) and step.traits.values < Values.PICKED
        if reads_whole or (step.is_control and any(self._time_axes(arguments.named))):
            raise CannotStreamError(f"layer {step} reads more than the positions so far.")

        known = set(self.plan.caches)
        value, usage = self._trace(frame, step, arguments, call)
        output_axes = self._time_axes(value)
        if usage.caches or usage.max_length:
            if 0 in output_axes or not any(output_axes):
                raise CannotStreamError(f"layer {step} gives no value for each position.")
        elif not (
            set(axes) <= {1, None}
            and set(output_axes) == {1}
            and self._is_positionwise(frame, step, arguments, call)
        ):
            if is_called:
                return call(frame.without_chunk(), arguments)
            raise CannotStreamError(mixes)

        caches = {name: kind for name, kind in self.plan.caches.items() if name not in known}
        handles_padding = usage.time_mask or not usage.updated
        self.plan.layers[path] = StreamedLayer(axes, output_axes, caches, handles_padding)
        # The limit of a layer whose cache is constant is one on its other input.
        if (limit := step.traits.max_length) and (usage.updated or not usage.caches):
            self.plan.max_length = min(limit, self.plan.max_length or limit)
        self._values[path] = without_whole_outputs(value, output_axes)
        return jax.tree.map(jnp.zeros_like, self._values[path])

    def _trace(
        self, frame: Frame, step: Step, arguments: Arguments, call: Call
    ) -> tuple[object, Usage]:
        """The shapes of a layer's value and what it asks of `ctx`. Its caches go into the plan."""
        leaves, structure = jax.tree.flatten(arguments)
        usage = Usage()

        def run(*leaves: Array) -> tuple[object, object]:
            value = call(
                replace(frame.nested({}), usage=usage), jax.tree.unflatten(structure, leaves)
            )
            return usage.caches, value

        program, (initials, value) = jax.make_jaxpr(run, return_shape=True)(*leaves)
        inputs = program.jaxpr.invars
        streamed = list(itertools.compress(inputs, self._time_axes(leaves)))
        from_chunk = _reached(program.jaxpr, streamed, initials)
        # Whatever `ctx.call` passes may change from chunk to chunk.
        from_caller = _reached(program.jaxpr, inputs if frame.caller else [], initials)
        for path, initial in initials.items():
            if any(axis is not None for axis in self._time_axes(initial)):
                raise CannotStreamError(
                    f"layer {step} would need a cache that grows with the chunk, as it does with "
                    "a second input that is made from the stream."
                )
            if path in from_chunk or (path in from_caller and path in usage.updated):
                self.plan.caches[path] = CacheKind.FROM_INPUT
            elif path in usage.updated:
                self.plan.caches[path] = CacheKind.CARRIED
            elif path not in from_caller:  # or else it is computed anew for each chunk
                self.plan.caches[path] = CacheKind.CONSTANT
        return value, usage

    def _is_positionwise(self, frame: Frame, step: Step, arguments: Arguments, call: Call) -> bool:
        if step.is_control or step.traits.positionwise is not None:
            return bool(step.traits.positionwise)
        key = fingerprint(step.layer), describe(arguments)
        if key not in self._proved:
            self._proved[key] = self._prove(frame, arguments, call)
        return self._proved[key]

    def _prove(self, frame: Frame, arguments: Arguments, call: Call) -> bool:
        """Whether each output depends on the inputs, positions and mask of its own position alone."""
        chunk = frame.chunk
        assert chunk is not None and chunk.mask is not None
        leaves, structure = jax.tree.flatten(arguments)
        places = [at for at, axis in enumerate(self._time_axes(leaves)) if axis]

        def run(positions: Array, mask: Array, *sequences: Array) -> object:
            given = dict(enumerate(leaves)) | dict(zip(places, sequences, strict=True))
            inner = replace(
                frame.nested({}),
                chunk=replace(chunk, positions=positions, mask=mask),
                observer=self._stand_in,
                usage=Usage(),
            )
            return call(inner, jax.tree.unflatten(structure, given.values()))

        arrays = [chunk.positions, chunk.mask, *(leaves[at] for at in places)]
        return is_independent(run, [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in arrays], axis=1)

    def _stand_in(self, frame: Frame, step: Step, arguments: Arguments, call: Call) -> object:
        """In a proof, a layer of `ctx.call` that streams counts as one that is position-wise."""
        path = frame.caller + step.name
        if path not in self.plan.layers or set(self.plan.layers[path].output_axes) - {1, None}:
            return call(frame.without_chunk(), arguments)
        arrays = jax.tree.leaves(arguments)
        sums = [
            a.astype(jnp.float32).sum(tuple(range(2, a.ndim)))
            if axis == 1
            else a.astype(jnp.float32).sum()
            for a, axis in zip(arrays, self.plan.layers[path].input_axes, strict=True)
        ]
        total = jnp.asarray(sum(sums))

        def spread(like: jax.ShapeDtypeStruct) -> Array:
            shape = (*total.shape, *like.shape[2:])
            return jax.lax.broadcast_in_dim(total, shape, (0, 1)).astype(like.dtype)

        return jax.tree.map(spread, self._values[path])

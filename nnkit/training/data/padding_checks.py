"""Whether padding at the end of a sequence changes what a model gives: a proof, or else a trial."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from nnkit.compiler.caching import jit
from nnkit.compiler.causality import CannotStreamError
from nnkit.compiler.inputs import Shapes
from nnkit.compiler.programs import Program
from nnkit.compiler.shapes import leaf_specs, value_shapes
from nnkit.compiler.sharding import to_host
from nnkit.compiler.state import ModelState, from_leaves, with_metadata
from nnkit.compiler.stream_program import StreamProgram
from nnkit.errors import NNKitError
from nnkit.functional.arrays import is_floating
from nnkit.graph.graph import Graph

Outputs = tuple[Sequence[Any], dict[str, Any]]  # each head's, and the losses of layers
# As shares of the largest output. Other values in the padding leave the order of all sums as it is.
_SAME_SIZE_TOLERANCE = 2e-6
_OTHER_SIZE_TOLERANCE = 5e-3


class TrialSizes(NamedTuple):
    """For a group of inputs: how many positions are real, and two sizes to pad them to."""

    real: int
    short: int
    long: int


class PaddingChecks:
    """Those of one model, which remember their results. `of_heads` picks the outputs that count."""

    def __init__(self, graph: Graph, of_heads: Callable[[Any], Sequence[Any]]) -> None:
        self.graph = graph
        self._of_heads = of_heads
        self._results: dict[Hashable, Any] = {}

    @cached_property
    def _program(self) -> Program:
        return Program(self.graph, "float32", optimize=True)

    def _once(self, x: Shapes, key: Hashable, find: Callable[[], Any]) -> Any:
        key = key, *((name, a.shape[2:], a.dtype) for name, a in x.items())
        if key not in self._results:
            self._results[key] = find()
        return self._results[key]

    def _state_shapes(self, x: Shapes) -> ModelState:
        leaves: dict[str, Any] = {
            path: ("buffers" if a.is_buffer else "params", jax.ShapeDtypeStruct(a.shape, a.dtype))
            for path, a in leaf_specs(self._program, x).items()
        }
        return with_metadata(from_leaves(leaves, ()), self.graph)

    def _apply(self, state: ModelState, x: Mapping[str, object]) -> Outputs:
        result = self._program.apply(state, x, False, key=jax.random.key(0))
        return self._of_heads(result.outputs), result.losses

    def outputs(self, x: Shapes) -> Outputs:
        """Their shapes, for the first inputs of this kind that were asked about."""
        return self._once(x, None, lambda: jax.eval_shape(self._apply, self._state_shapes(x), x))

    def why_not_causal(self, x: Shapes, streamed: tuple[str, ...]) -> str:
        """Why the model does not stream over these inputs, or "". Nothing is computed."""

        def find() -> str:
            state = self._state_shapes(x)
            given = {name: a for name, a in x.items() if name not in streamed}
            stream = StreamProgram(Program(self.graph), streamed, given, "cpu")
            encoded = jax.eval_shape(lambda s, a: stream.encode(stream.store(s), a), state, given)
            try:
                stream.plan(state, encoded, {name: x[name] for name in streamed})
            except CannotStreamError as error:
                return error.cause
            return ""

        return self._once(x, streamed, find) if streamed else "no input has a time axis."

    def unmasked_norm(self, state: ModelState, x: Shapes) -> str:
        """A layer whose statistics, in training, would take in the padding, or ""."""
        fixed = {path.rpartition("/")[0] for path in state.frozen_buffers}
        norms = [
            step
            for step in self.graph.steps
            if step.traits.affine and step.owner not in fixed and "mask" not in step.arguments[1]
        ]
        shapes: Any = value_shapes(Program(self.graph), x) if norms else {}
        return next((str(step) for step in norms if len(shapes.get(step, ())) > 2), "")

    def trial(
        self,
        state: ModelState,
        x: Shapes,
        sizes: Mapping[str, TrialSizes],
        main: TrialSizes,
        per_token: Sequence[bool],
    ) -> tuple[str, list[bool]]:
        """Why made-up rows give other results once padded, or ""; and which heads are `per_token`.

        `sizes` are by input, and `main` are those of the tokens. All processes make the same rows.
        """

        def both(state: ModelState, *inputs: Mapping[str, object]) -> list[Outputs]:
            return [self._apply(state, one) for one in inputs]

        def find() -> tuple[str, list[bool]]:
            short, zeros, noise = self._made_up(x, sizes)
            try:
                run = jit(both)
                alone, padded = jax.tree.map(to_host, run(state, short, zeros))
                noisy = jax.tree.map(to_host, run(state, short, noise)[1])
            except NNKitError as error:
                return f"the model fails on rows of {main.long} positions. {error}", []
            is_long = [
                all(a.shape[1:2] == (main.long,) for a in jax.tree.leaves(y)) for y in noisy[0]
            ]
            tokens = [a and b for a, b in zip(per_token, is_long, strict=True)]
            lengths = [main.real if flag else None for flag in tokens]
            cause = _difference(alone, padded, lengths, _OTHER_SIZE_TOLERANCE)
            return cause or _difference(noisy, padded, lengths, _SAME_SIZE_TOLERANCE), tokens

        return self._once(x, (*sizes.items(), *per_token), find)

    def _made_up(self, x: Shapes, sizes: Mapping[str, TrialSizes]) -> list[dict[str, np.ndarray]]:
        """The same rows with little padding, with more, and with noise as that."""
        generator, inputs = np.random.RandomState(0), {}
        for name, like in x.items():
            real, short, long = sizes.get(name, (0, 0, 0))
            shape = (len(like), long, *like.shape[2:]) if long else like.shape
            tables = self._program.inputs.specs[name].uses.tables
            if is_floating(like.dtype):
                values: np.ndarray = generator.standard_normal(shape)
            else:
                values = generator.randint(
                    min([a.traits.ids or 2 for a in tables] or [2]), size=shape
                )
            if not long:
                inputs[name] = [values.astype(like.dtype)] * 3
                continue
            is_real = np.arange(long).reshape(-1, *[1] * (len(shape) - 2)) < real
            values = np.broadcast_to(is_real, shape) if name.endswith("mask") else values
            three = (values * is_real)[:, :short], values * is_real, values
            inputs[name] = [array.astype(like.dtype) for array in three]
        return [
            dict(zip(inputs, arrays, strict=True)) for arrays in zip(*inputs.values(), strict=True)
        ]


def _difference(one: Outputs, other: Outputs, lengths: Sequence[int | None], share: float) -> str:
    """How outputs differ, each within its head's real length, or ""."""
    for first, second, length in [
        *zip(one[0], other[0], lengths, strict=True),
        (one[1], other[1], None),
    ]:
        for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
            if length is not None:
                a, b = a[:, :length], b[:, :length]
            if a.shape != b.shape:
                return "an output has a value for each position, and its targets do not."
            if np.abs(np.float64(a) - b).max() > share * np.abs(np.float64(a)).max():
                return (
                    "the model's output, or a layer's loss, changes with the padding. Give the "
                    "mask to each layer that looks along time, such as a pooling."
                )
    return ""

"""Running a causal transformer one token at a time, with a cache of keys and values.

Attention and position layers are found in the graph, and given their place in the sequence.
Every other layer must treat each position alike and alone.
"""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit import functional as F
from nnkit.compiler.evaluation import blamed, call_step, step_arguments
from nnkit.compiler.frames import Frame, LayerContext
from nnkit.compiler.programs import Program
from nnkit.compiler.state import ModelState
from nnkit.compiler.stores import Reader
from nnkit.errors import BadValueError, NNKitError, listing
from nnkit.functional.arrays import is_floating, wide
from nnkit.graph.analysis import Graph, Step
from nnkit.graph.primitives import CONTROL_KINDS, INPUT
from nnkit.layers.attention import Attention
from nnkit.training.objective.logits import ending

Cache = dict[str, tuple[Array, Array]]  # by layer, each `(batch, heads, capacity, head size)`

_POSITIONS = ("nnkit.learned_positions", "nnkit.sinusoidal_positions")
# Layers that act on each position alone, whatever their options. Others are put to the test.
_POSITIONWISE = {
    f"nnkit.{kind}" for kind in "embedding swiglu dropout identity hook residual bias scale".split()
}


def _refusal(step: Step, reason: str) -> BadValueError:
    return BadValueError(
        f"generate cannot decode this model token by token: layer {step} {reason}."
    )


class Decoder:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.program = graph, Program(graph)
        required = self.program.inputs.required
        if len(required) != 1 or len(graph.outputs) != 1:
            raise BadValueError(
                "generate needs a model from ids to logits, whose other inputs are optional; this one "
                f"has the inputs {listing(required)} and {len(graph.outputs)} outputs."
            )
        self.input = required[0]
        for step in graph.steps:
            if step.kind in CONTROL_KINDS:
                raise _refusal(step, "is part of a loop or branch")
            if step.kind == "nnkit.attention" and not step.layer.options["causal"]:
                raise _refusal(step, "is not causal")
        limited = [s for s in graph.steps if s.kind in (_POSITIONS[0], "nnkit.attention")]
        self.context = min(
            filter(None, (s.layer.options["max_length"] for s in limited)), default=None
        )
        self.fill = jax.jit(self._fill, static_argnums=2)
        self.advance = jax.jit(self._advance, donate_argnums=1)
        self._checked: set[Hashable] = set()

    def _walk(self, state: ModelState, ids: Array, visit: Any) -> Any:
        """The output, with `visit(frame, step, args, named)` in place of each layer's call."""
        store = Reader(self.graph, state)
        frame = self.program.frame(store, store.dtype or np.float32, training=False)
        values: dict[Step, Any] = dict.fromkeys(self.graph.inputs.values())
        spec = self.program.inputs.specs[self.input]
        values[spec.step] = ids.astype(spec.dtype or frame.dtype)
        for step in self.graph.steps:
            if step.kind != INPUT:
                values[step] = visit(frame, step, *step_arguments(step, values))
        return values[self.graph.outputs[0]]

    def check(self, state: ModelState, length: int) -> None:
        """Raise unless each layer gives on single positions what it gives on `length` at once."""
        if (key := (length, jax.tree.structure(state))) in self._checked:
            return
        ids = jax.ShapeDtypeStruct((2, length), np.int32)
        doubtful: dict[Hashable, tuple[Step, Any]] = {}
        logits = jax.eval_shape(lambda s, x: self.program.apply(s, x, False).outputs, state, ids)
        if getattr(logits, "shape", ())[:-1] != ids.shape:
            raise BadValueError(
                "generate needs a model that gives logits as (batch, time, vocabulary)."
            )

        def note(frame: Frame, step: Step, args: Any, named: Any) -> Any:
            options, arrays = step.layer.options, jax.tree.leaves((args, named))
            if step.kind == "nnkit.attention" and len(arrays) > 1:
                raise _refusal(step, "has a context, or a mask that is not an optional input")
            plain = step.kind == "nnkit.dense" and isinstance(options["activation"], str | None)
            if not (plain or step.kind in {*_POSITIONWISE, *_POSITIONS, "nnkit.attention"}):
                shapes = jax.tree.map(
                    lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), (args, named)
                )
                doubtful.setdefault((step.layer, str(shapes)), (step, shapes))
            return call_step(frame, step, args, named)

        jax.eval_shape(lambda state, ids: self._walk(state, ids, note), state, ids)
        for step, shapes in doubtful.values():
            if not self._is_positionwise(state, step, shapes, ids.shape):
                raise _refusal(step, "mixes positions, or depends on them")
        self._checked.add(key)

    def _is_positionwise(self, state: ModelState, step: Step, shapes: Any, lead: Any) -> bool:
        rng, (specs, structure) = np.random.default_rng(0), jax.tree.flatten(shapes)
        timed = [a.shape[:2] == lead for a in specs]
        if not any(timed):
            return True
        noise = [
            (
                rng.random(a.shape) + 0.5 if is_floating(a.dtype) else rng.integers(2, size=a.shape)
            ).astype(a.dtype)
            for a in specs
        ]

        @jax.jit
        def both(state: ModelState, arrays: list[Array]) -> Any:
            store = Reader(self.graph, state)
            frame = self.program.frame(store, store.dtype or np.float32, training=False)

            def call(*arrays: Array) -> Any:
                return call_step(frame, step, *jax.tree.unflatten(structure, arrays))

            singles = [a[:, :, None] if own else a for a, own in zip(arrays, timed, strict=True)]
            apart = jax.vmap(call, [1 if own else None for own in timed], 1)(*singles)
            return jax.tree.leaves(call(*arrays)), [a[:, :, 0] for a in jax.tree.leaves(apart)]

        try:
            with jax.default_matmul_precision("highest"):
                pairs = list(zip(*both(state, noise), strict=True))
        except (NNKitError, IndexError):
            return False
        slack = 1e-4 if all(a.dtype.itemsize != 2 for a, _ in pairs) else 0.03
        return all(
            a.shape == b.shape and np.allclose(wide(a), wide(b), slack, slack, equal_nan=True)
            for a, b in pairs
        )

    def _fill(self, state: ModelState, ids: Array, capacity: int) -> Cache:
        """The cache of prompts padded at their end. XLA drops the logits, which nothing reads."""
        cache: Cache = {}

        def visit(frame: Frame, step: Step, args: Any, named: Any) -> Any:
            if isinstance(layer := step.layer.forward, Attention):
                _, key, value = layer.heads_of(LayerContext(frame, step), args[0])
                widths = ((0, 0), (0, 0), (0, capacity - ids.shape[1]), (0, 0))
                keys, values = (
                    jnp.pad(a.swapaxes(1, 2), widths) for a in (layer.turned(key), value)
                )
                cache[step.name] = keys, values
            return call_step(frame, step, args, named)

        self._walk(state, ids, visit)
        return cache or {"": (jnp.zeros((0, 0, capacity, 0)),) * 2}

    def _advance(
        self, state: ModelState, cache: Cache, ids: Array, places: Array
    ) -> tuple[Array, Cache]:
        """The logits that follow one more token in each row, at that row's own place."""
        capacity, rows = next(iter(cache.values()))[0].shape[2], jnp.arange(len(ids))

        def attend(ctx: LayerContext, layer: Attention, name: str, x: Array) -> Array:
            query, key, value = layer.heads_of(ctx, x)
            turn: Any = jax.vmap(lambda a, at: layer.turned(a[None], at)[0, 0])
            keys, values = cache[name]
            keys = keys.at[rows, :, places].set(turn(key, places))
            values = values.at[rows, :, places].set(value[:, 0])
            cache[name] = keys, values
            query = turn(query, places).reshape(*keys.shape[:2], -1, keys.shape[3])
            scores = wide(jnp.einsum("bghd,bgkd->bghk", query, keys)) * keys.shape[3] ** -0.5
            seen = jnp.arange(capacity, dtype=places.dtype)[None] <= places[:, None]
            weights = F.softmax(scores, where=seen[:, None, None]).astype(values.dtype)
            return layer.output(ctx, x, jnp.einsum("bghk,bgkd->bghd", weights, values)[:, None])

        def visit(frame: Frame, step: Step, args: Any, named: Any) -> Any:
            if isinstance(layer := step.layer.forward, Attention):
                with blamed(step, args):
                    return attend(LayerContext(frame, step), layer, step.name, args[0])
            if step.kind in _POSITIONS:
                blank = jnp.zeros((1, capacity, args[0].shape[2]), args[0].dtype)
                return args[0] + call_step(frame, step, (blank,), {})[0, places, None]
            return call_step(frame, step, args, named)

        output, end = (
            wide(self._walk(state, ids[:, None], visit)[:, 0]),
            ending(self.graph.outputs[0]),
        )
        return jnp.log(output) if end and end.squash == "softmax" else output, cache

"""Proving from the graph that the rows of a batch do not affect each other.

Each layer must declare it, and a trace at two batch sizes must show that every value which
depends on the input has the batch as its first axis, and nowhere else.
"""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import jax

from nnkit import checks
from nnkit.compiler.frames import Frame
from nnkit.compiler.programs import Program
from nnkit.compiler.state import ModelState
from nnkit.compiler.stores import Reader
from nnkit.errors import NNKitError
from nnkit.graph.analysis import Step
from nnkit.graph.nodes import Layer
from nnkit.graph.primitives import INPUT

DEFERRED = "nnkit.deferred"  # a dense layer that gives its input and weights, for a loss to use
_SIZES = (1009, 1013)  # primes, which no other axis follows by chance


class Rows(IntEnum):
    MIXED = 0  # nothing is proved
    MASKED = 1  # rows may meet, but padding does not count: a batch can be padded
    APART = 2  # a batch can be split as well


class Survey(NamedTuple):
    rows: Rows
    shapes: dict[Step, Any]  # of each step's value, at some batch size
    batched: set[Step]  # the steps that depend on an input


def _leaves_batch_alone(step: Step, source: Any) -> bool:
    """Whether the options of a rowwise layer keep it off axis 0."""
    options = step.layer.options
    if not step.kind.startswith("nnkit.") or not hasattr(source, "ndim"):
        return True
    if "axis" in options:
        return 0 not in checks.axes(options["axis"], source.ndim)
    if step.kind == "nnkit.index":
        first = (
            (options["key"] or (...,))[0] if isinstance(options["key"], tuple) else options["key"]
        )
        return (first is ... and source.ndim > 1) or (
            isinstance(first, slice) and first == slice(None)
        )
    activation = options.get("activation")
    if isinstance(activation, Layer):
        ours = activation.kind.startswith("nnkit.") and activation.definition.rowwise
        return ours and all(isinstance(own, bool | float) for own in activation.options.values())
    return not callable(activation)


def _follows_batch(small: Any, large: Any) -> bool:
    pairs = zip(jax.tree.leaves(small), jax.tree.leaves(large), strict=True)
    return all(
        (*a.shape[:1], *b.shape[:1]) == _SIZES and a.shape[1:] == b.shape[1:] for a, b in pairs
    )


def _trace(
    program: Program, state: ModelState, x: Mapping[str, Any], training: bool, size: int
) -> tuple[dict[Step, Any], Frame]:
    seen: dict[Step, Any] = {}
    frames: list[Frame] = []

    def watch(step: Step, value: Any) -> None:
        value = value[0] if step.kind == DEFERRED else value
        seen[step] = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), value)

    def trace(state: ModelState, x: Mapping[str, Any]) -> None:
        store = Reader(program.graph, state)
        frames.append(program.trace(store, x, training, key=jax.random.key(0), watch=watch)[1])

    batch = {name: jax.ShapeDtypeStruct((size, *a.shape[1:]), a.dtype) for name, a in x.items()}
    jax.eval_shape(trace, state, batch)
    return seen, frames[0]


def survey(program: Program, state: ModelState, x: Mapping[str, Any], training: bool) -> Survey:
    """How far the rows of batches like `x` are proved independent."""
    steps, mixed = program.graph.steps, Survey(Rows.MIXED, {}, set())
    if not all(step.layer.definition.rowwise or step.kind == "nnkit.batch_norm" for step in steps):
        return mixed
    try:
        (small, frame), (large, _) = (_trace(program, state, x, training, size) for size in _SIZES)
    except NNKitError:  # the model takes one batch size only
        return mixed
    batched: set[Step] = set()
    for step in steps:
        if not (step.kind == INPUT and step.name in x) and batched.isdisjoint(step.sources):
            # Dropout or batch norm on a constant would act anew on each slice of a batch.
            random = {"rate", "dropout"} & step.layer.options.keys()
            if (
                training
                and small.get(step) is not None
                and (random or step.kind == "nnkit.batch_norm")
            ):
                return mixed
            continue
        batched.add(step)
        source = small.get(step.sources[0]) if step.sources else None
        if not (
            _follows_batch(small.get(step), large.get(step)) and _leaves_batch_alone(step, source)
        ):
            return mixed
    # Only nnkit's own layers can draw a slice's share of a batch's random numbers.
    whole = frame.buffers or any(not step.kind.startswith("nnkit.") for step in frame.store.random)
    return Survey(Rows.MASKED if whole else Rows.APART, small, batched)

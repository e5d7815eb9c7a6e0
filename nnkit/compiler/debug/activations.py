"""`activations` and `activation_gradients`: the values of layers inside a model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from nnkit import checks
from nnkit.compiler.frames import Arguments, Call, Frame, Notes
from nnkit.compiler.keys import as_key
from nnkit.compiler.programs import Program, Result
from nnkit.compiler.state import ModelState
from nnkit.errors import BadValueError
from nnkit.functional.arrays import append_axes, describe, is_floating
from nnkit.graph.graph import Graph, Step
from nnkit.graph.nodes import Model
from nnkit.graph.selection import Selector, select


def _add(times: tuple[Array, ...], value: Array, offset: Array | None) -> Array:
    return value if offset is None else value + offset[times]


class _Capture:
    """Runs a model, and notes the values of the layers that `where` matches."""

    def __init__(
        self, model: Model, state: ModelState, x: object, where: Selector, mode: str, key: object
    ) -> None:
        self.program = Program(Graph(model))
        self.state = state
        self.x = self.program.inputs.prepare(x)
        self.key = None if key is None else as_key(key)
        self.training = checks.choice("mode", mode, ("inference", "train")) == "train"
        self.chosen = {match.name: match.last.name for match in select(self.program.graph, where)}
        self.scans: dict[str, int] = {}  # how many scans lie around each step

    def run(self, offsets: Notes | None = None) -> Result:
        """The model's result. Its notes hold each chosen value, with True if its branch has run.

        `offsets` are added to those values, so that their gradient is that of the values.
        """
        wanted = set(self.chosen.values())

        def observe(frame: Frame, step: Step, arguments: Arguments, call: Call) -> object:
            value = call(frame, arguments)
            if step.name in wanted:
                if offsets is not None:
                    value = jax.tree.map(partial(_add, frame.times), value, offsets[step.name])
                frame.notes[step.name] = value, jnp.array(True)
                self.scans[step.name] = len(frame.times)
            return value

        return self.program.apply(self.state, self.x, self.training, key=self.key, observer=observe)

    def by_name(self, values: Notes) -> Notes:
        """The values under the names asked for, with the batch axis before those of time."""

        def batch_first(step: str) -> object:
            scans = self.scans[step]
            return jax.tree.map(
                lambda a: jnp.moveaxis(a, scans, 0) if a.ndim > scans else a, values[step]
            )

        return {
            name: batch_first(step) if step in values else None
            for name, step in self.chosen.items()
        }


def activations(
    model: Model,
    state: ModelState,
    x: object,
    where: Selector = "*",
    *,
    mode: str = "inference",
    key: Array | int | None = None,
) -> dict[str, Any]:
    """The outputs of the layers or blocks that `where` matches, by name.

    `where` is a name, a glob, a kind such as `nk.relu`, or a list of these. A layer inside
    `nk.scan` gives `(batch, time, ...)`, one in a branch that was not taken gives NaN, and one
    that an absent input switched off gives None. It is pure, so it works under `jit`.

    >>> model = nk.input("x", (None, 4)) >> nk.dense(8) >> nk.relu() >> nk.dense(2)
    >>> values = nk.activations(model, nk.build(model)[0](0), np.ones((3, 4)), "dense_*")
    >>> {name: value.shape for name, value in values.items()}
    {'dense_0': (3, 8), 'dense_1': (3, 2)}
    """
    capture = _Capture(model, state, x, where, mode, key)

    def nan_unless(value: object, ran: Array) -> object:
        return jax.tree.map(
            lambda a: (
                jnp.where(append_axes(ran, a.ndim), a, jnp.nan) if is_floating(a.dtype) else a
            ),
            value,
        )

    return capture.by_name({step: nan_unless(*note) for step, note in capture.run().notes.items()})


def activation_gradients(
    model: Model,
    state: ModelState,
    x: object,
    where: Selector = "*",
    *,
    of: Callable[[Any], Array],
    mode: str = "inference",
    key: Array | int | None = None,
) -> dict[str, Any]:
    """The gradient of the scalar `of(output)` with respect to each value of `activations`.

    Name an input for a saliency map. A value that is not floating has None.

    >>> model = nk.input("x", (None, 2)) >> nk.fn(jnp.square)
    >>> nk.activation_gradients(model, nk.ModelState(), [[1, 3]], "x", of=jnp.sum)["x"].tolist()
    [[2.0, 6.0]]
    """
    capture = _Capture(model, state, x, where, mode, key)

    def scalar(offsets: Notes) -> Array:
        value = jnp.asarray(of(capture.run(offsets).outputs))
        if value.ndim or not is_floating(value.dtype):
            raise BadValueError(
                f"of= must give one floating number, such as a sum; got {describe(value)}."
            )
        return value

    shapes = {step: note[0] for step, note in jax.eval_shape(lambda: capture.run().notes).items()}
    zeros = jax.tree.map(lambda a: jnp.zeros_like(a) if is_floating(a.dtype) else None, shapes)
    return capture.by_name(jax.grad(scalar)(zeros))

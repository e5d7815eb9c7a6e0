"""`net`: the model, as an objective calls it."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import get_opaque_trace_state

from nnkit import checks
from nnkit.compiler import frames
from nnkit.compiler.frames import Arguments, Frame, Notes, Observer
from nnkit.compiler.keys import as_key, folded, tag
from nnkit.compiler.programs import Program, Result
from nnkit.compiler.state import ModelState
from nnkit.errors import BadTypeError, BadValueError, suggestion
from nnkit.graph.analysis import Graph, Step
from nnkit.graph.surgery import extract
from nnkit.training.objective.base import Moment
from nnkit.training.objective.outputs import OutputKey, output_keys, part_of

_WITHIN = "Within jax.grad, jax.vmap, a loop or another transformation in the objective"


class Parts:
    """The programs of a model and of each of its outputs, which all take the whole state."""

    def __init__(self, whole: Program) -> None:
        self.whole = whole
        self._programs: dict[OutputKey, Program] = {None: whole}

    def of(self, output: OutputKey) -> Program:
        model = self.whole.written.model
        keys = output_keys(model)
        if output is not None and output not in keys:
            advice = suggestion(output, keys) if keys else "This model has only one."
            raise BadValueError(f"net was asked for the output {output!r}. {advice}")
        if output not in self._programs:
            part = Graph(extract(model, part_of(model, output)))
            self._programs[output] = Program(part, self.whole.precision, self.whole.optimize)
        return self._programs[output]


def _refusing_effects(has_key: bool) -> Observer:
    """An observer of a call from which nothing but the output can come back."""

    def observe(frame: Frame, step: Step, arguments: Arguments, call: frames.Call) -> object:
        before = dict(frame.buffers)
        value = call(frame, arguments)
        if frame.usage.key and not has_key:
            raise BadValueError(
                f"Layer {step} draws random numbers. {_WITHIN}, every turn would draw the same: "
                "pass net(x, key=...), or training=False."
            )
        if any(new is not before.get(path) for path, new in frame.buffers.items()):
            raise BadValueError(
                f"Layer {step} updates its statistics. {_WITHIN}, that update would be lost: "
                "pass net(x, training=False) there."
            )
        return value

    return observe


def _through_floats(key: Array) -> Callable[[], Array]:
    """A function that gives the key again. `odeint` and its like can close over floats only."""
    halves = jax.lax.bitcast_convert_type(jax.random.key_data(key), jnp.uint16).astype(jnp.float32)
    return lambda: jax.random.wrap_key_data(
        jax.lax.bitcast_convert_type(halves.astype(jnp.uint16), jnp.uint32),
        impl=jax.random.key_impl(key),
    )


class Calls:
    """What the calls of one `net` have done so far.

    `key` is the one that the objective gets, and `is_lone` marks a last batch of one row.
    """

    def __init__(
        self, parts: Parts, state: ModelState, moment: Moment, key: Array, is_lone: bool
    ) -> None:
        self.state = state
        self.moment = moment
        self.count = 0
        self.notes: list[Notes] = []
        self.losses: dict[str, list[Array]] = defaultdict(list)
        self.lost: set[str] = set()  # losses that were added within a transformation
        self._parts = parts
        self._key = key
        self._nested_key = _through_floats(key)
        self._is_lone = is_lone
        self._outermost = get_opaque_trace_state()

    def _inputs(self, program: Program, x: object) -> Mapping[str, Array]:
        if isinstance(x, tuple):
            raise BadTypeError(
                "net takes an array, or a dict by input name, and got a tuple. Unpack the batch "
                "first, as in x, y = batch."
            )
        if isinstance(x, Mapping):
            unneeded = self._parts.whole.inputs.specs.keys() - program.inputs.specs.keys()
            x = {name: value for name, value in x.items() if name not in unneeded}
        return jax.tree.map(jnp.asarray, program.inputs.arrays(x))

    def _keep(self, result: Result) -> None:
        self.state = result.state
        self.notes.append(result.notes)
        for name, value in result.losses.items():
            self.losses[name].append(value)

    def run(self, x: object, output: OutputKey, training: bool, key: Array | None) -> Any:
        program = self._parts.of(output)
        inputs = self._inputs(program, x)
        is_nested = get_opaque_trace_state() != self._outermost
        observer = None
        if is_nested:
            observer = _refusing_effects(has_key=key is not None)
        elif self.moment.observer is not None:
            observer = self.moment.observer(len(self.notes))
        if is_nested and (key is None or key is self._key):
            key = self._nested_key()
        elif key is None:
            key = folded(self.moment.key, tag("net"), self.count)
        self.count += 1
        is_lone = self._is_lone and all(a.shape[:1] == (1,) for a in inputs.values())
        mask = jnp.ones(1, bool) if is_lone else None  # which batch norm can get through
        result = program.apply(
            self.state, inputs, training, key=key, example_mask=mask, observer=observer
        )
        if is_nested:
            self.lost.update(result.losses)
        else:
            self._keep(result)
        return result.outputs


class Net:
    """The model, in the mode and the precision of the run."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    @property
    def step(self) -> Array:
        """How many steps the run has taken. In `evaluate` it is 0."""
        return self._calls.moment.step

    def __call__(
        self,
        x: object = None,
        *,
        output: OutputKey = None,
        training: bool | None = None,
        key: Array | int | None = None,
    ) -> Any:
        """The model's output, or only the one named. Each call has a new key, unless given one."""
        if training is None:
            training = self._calls.moment.training
        checks.flags(training=training)
        return self._calls.run(x, output, training, None if key is None else as_key(key))


ObjectiveFunction = Callable[[Net, Any, Array], object]

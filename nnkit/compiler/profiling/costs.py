"""Running a model under the profiler, and charging each of XLA's operations to a layer."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.compiler.host import platform_of
from nnkit.compiler.keys import stable_hash
from nnkit.compiler.layer_scopes import LayerScopes
from nnkit.compiler.profiling import events, hlo
from nnkit.compiler.profiling.flops import count_flops
from nnkit.compiler.programs import Program
from nnkit.compiler.state import Leaves, ModelState
from nnkit.functional.arrays import is_floating
from nnkit.graph.graph import Step

_SECONDS = 0.2  # how long the profiler records, within these numbers of calls
_FEWEST_CALLS, _MOST_CALLS = 2, 20


class Profile(NamedTuple):
    """The costs of one call. A layer has "forward" and "backward" seconds, "flops" and "bytes"."""

    layers: dict[str, dict[str, float]]  # by the step's name
    ran: set[str]  # the steps that have a part in an operation
    skipped: set[str]  # the steps in branches that were not taken
    seconds: float  # by the clock, from the call until its results are there


def _function(program: Program, training: bool, scopes: LayerScopes) -> jax.stages.Wrapped:
    """`predict` or, in training, also the gradient of the parameters."""

    def run(state: ModelState, data: object, key: Array) -> object:
        def forward(params: Leaves) -> tuple[list[Array], object]:
            new = state.replace(params=params)
            result = program.apply(new, data, training, key=key, observer=scopes)
            leaves = jax.tree.leaves((result.outputs, result.losses))
            floats = [leaf for leaf in leaves if is_floating(jnp.result_type(leaf))]
            return floats, (result.outputs, result.state.buffers if training else None)

        if not training:
            return forward(state.params)[1]
        floats, pull_back, results = jax.vjp(forward, state.params, has_aux=True)
        return results, pull_back(floats)  # XLA would simplify the backward pass of constants

    # JAX's persistent cache reads the name of a program, but not those of its operations.
    run.__name__ = f"profile_{stable_hash(*program.graph.by_name)}"
    return jax.jit(run)


def _charged_to(instruction: hlo.Instruction, scopes: LayerScopes) -> str:
    """The name stack that an operation is charged to.

    A fusion goes to its product, else to its last layer. What XLA added, such as a change of
    layout, goes to the layer that reads it.
    """

    def first_named(instructions: Iterable[hlo.Instruction]) -> str:
        return next((each.op_name for each in instructions if scopes.steps_in(each.op_name)), "")

    within = list(instruction.walk())
    products = [each for each in within if each.opcode in ("dot", "convolution")]
    readers = (each for reader in instruction.readers for each in reader.readers_of(instruction))
    indirect = (a for each in instruction.readers if each.opcode != "tuple" for a in each.walk())
    return first_named([*products, *within]) or first_named(readers) or first_named(indirect)


def measure(program: Program, state: ModelState, x: object, training: bool) -> Profile:
    """Compile the model as one program, run it a few times, and divide its costs among the layers."""
    scopes = LayerScopes()
    arguments = jax.tree.map(jnp.asarray, (state, program.inputs.prepare(x), jax.random.key(0)))
    traced = _function(program, training, scopes).trace(*arguments)
    compiled = traced.lower().compile()
    instructions = hlo.parse(compiled.as_text() or "")
    times: list[float] = []

    def call() -> None:
        start = time.perf_counter()
        jax.block_until_ready(compiled(*arguments))
        times.append(time.perf_counter() - start)

    def calls() -> None:
        times.clear()
        while len(times) < _FEWEST_CALLS or (len(times) < _MOST_CALLS and sum(times) < _SECONDS):
            call()

    call()  # the first one is slower
    spans = events.record(calls, instructions.get)
    seen = {instructions[span.name] for span in spans}
    spans = [span for span in spans if seen.isdisjoint(instructions[span.name].inner)]  # no loops
    layers: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))

    def charge(steps: Sequence[Step], what: str, amount: float) -> None:
        for step in steps:
            layers[step.name][what] += amount / len(steps)

    runs = Counter(span.name for span in spans)
    for name, seconds in events.wall_times(spans).items():
        stack = _charged_to(instructions[name], scopes)
        steps = scopes.steps_in(stack)
        charge(steps, "backward" if "transpose(jvp(" in stack else "forward", seconds / len(times))
        charge(steps, "bytes", instructions[name].bytes_accessed * runs[name] / len(times))

    def names_in(some: Iterable[hlo.Instruction]) -> set[str]:
        return {step.name for each in some for step in scopes.steps_in(each.op_name)}

    branches = [each for each in instructions.values() if each.opcode == "conditional"]
    ran = names_in(each for name in runs for each in instructions[name].walk())
    skipped = names_in(each for branch in branches for each in branch.inner) - ran
    platform = platform_of(arguments).replace("gpu", "cuda")
    for stack, flops in count_flops(traced.jaxpr, platform):
        charge(
            [step for step in scopes.steps_in(stack) if step.name not in skipped], "flops", flops
        )
    return Profile(dict(layers), ran, skipped, sum(times) / len(times))

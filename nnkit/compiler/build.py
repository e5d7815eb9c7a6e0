"""`build`: from a model to its `(init, predict)` pair."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, Protocol

from jax import Array

from nnkit import checks
from nnkit.compiler.caching import shared_jit
from nnkit.compiler.debug.nonfinite import with_nonfinite_checks
from nnkit.compiler.frames import Observer
from nnkit.compiler.host import platform_of
from nnkit.compiler.initialization import initialize
from nnkit.compiler.keys import as_key
from nnkit.compiler.passes.remat import Remat, checked_remat, with_remat
from nnkit.compiler.programs import Program
from nnkit.compiler.shapes import leaf_specs
from nnkit.compiler.state import ModelState, check_state
from nnkit.errors import BadValueError, listing
from nnkit.graph.graph import Graph
from nnkit.graph.nodes import Model


class Init(Protocol):
    def __call__(
        self, key: Array | int, x: object = None, *, start: ModelState | None = None
    ) -> ModelState: ...


class Predict(Protocol):
    def __call__(
        self, state: ModelState, x: object = None, *, key: Array | int | None = None
    ) -> Any: ...


def build(
    model: Model,
    *,
    mode: str = "inference",
    precision: str | None = None,
    aux: bool = False,
    remat: Remat = False,
    optimize: bool = True,
    debug: bool = False,
) -> tuple[Init, Predict]:
    """Compile a model to two pure functions, which compose with `jit`, `grad`, `vmap` and `scan`.

    `init(key, x=None, start=None)` makes a `ModelState` from a key or an integer seed. It needs an
    example `x` where the declared shapes do not settle the weights', and keeps the leaves of `start`.

    `predict(state, x, key=None)` takes an array, or a dict by input name. With `mode="train"` it
    returns `(y, state)`, and with `aux=True` also a dict of the losses of `ctx.add_loss`.

    `precision` is None, to follow the state's dtype; "bfloat16" or "float16", to compute in that
    type with float32 weights and outputs; or "float32", which also rules out TF32.

    `remat=True` recomputes each iteration of every `repeat` in the backward pass, to save memory.
    Globs name the blocks to recompute instead. No name or leaf changes.

    `optimize` rewrites the graph for speed, which changes results by rounding at most.

    With `debug=True`, `predict` and its gradient raise at the first layer that makes a NaN or an
    infinity. They wait for the device to find out, and the graph is not rewritten.

    >>> init, predict = nk.build(nk.input("x", (None, 4)) >> nk.dense(3) >> nk.softmax())
    >>> predict(init(0), jnp.ones((2, 4))).shape
    (2, 3)
    """
    training = checks.choice("mode", mode, ("inference", "train")) == "train"
    checks.flags(aux=aux, optimize=optimize, debug=debug)
    graph, rewrites = Graph(model), optimize and not debug
    remat = checked_remat(graph, remat)
    to_run = with_remat(graph, remat)
    program = Program(to_run, precision, rewrites, graph, "cpu")
    prepare = program.inputs.prepare

    def init(key: Array | int, x: object = None, *, start: ModelState | None = None) -> ModelState:
        return initialize(program, leaf_specs(program, x), key, start)

    def apply(
        program: Program,
        state: ModelState,
        x: object,
        key: object,
        observer: Observer | None = None,
    ) -> Any:
        outputs, new, losses, notes = program.apply(
            state, x, training, key=None if key is None else as_key(key), observer=observer
        )
        if training and losses and not aux:
            raise BadValueError(
                f"Layers add the losses {listing(losses)}, which this predict would drop. "
                "Build with aux=True, and add them to your loss."
            )
        result = outputs, new.buffers if training else None, losses if aux else None
        return result if observer is None else (result, notes)

    @cache
    def compiled(platform: str) -> Callable[..., Any]:
        chosen = (
            program if platform == "cpu" else Program(to_run, precision, rewrites, graph, platform)
        )
        if debug:
            return with_nonfinite_checks(graph, partial(apply, chosen))
        settings = (training, chosen.precision, aux, remat, chosen.graph is to_run)
        return shared_jit(graph, settings, lambda *args: apply(chosen, *args))

    # Only a rewrite for the CPU makes platforms differ here; kernels are chosen at lowering.
    everywhere = compiled("cpu") if program.graph is to_run else None

    def predict(state: ModelState, x: object = None, *, key: Array | int | None = None) -> Any:
        if type(state) is not ModelState:
            check_state(state)
        if key is not None and not isinstance(key, Array):
            key = as_key(key)
        data = prepare(x)
        forward = everywhere or compiled(platform_of(data, state))
        outputs, buffers, losses = forward(state, data, key)
        if training:
            state = state.replace(buffers=buffers)
            return (outputs, state, losses) if aux else (outputs, state)
        return (outputs, losses) if aux else outputs

    return init, predict

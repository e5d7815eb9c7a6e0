"""Choosing the weights whose format is to change: those that layers ask for with `ctx.weight`.

They are found by tracing. A model need not declare the shapes of its inputs, so each layer is first
traced alone, on inputs that its stored leaves suggest.
"""

import itertools
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import partial

import jax
import numpy as np

from nnkit.compiler.context import LayerContext
from nnkit.compiler.evaluation import run_plan
from nnkit.compiler.frames import Frame
from nnkit.compiler.programs import Program
from nnkit.compiler.shapes import requested_leaves
from nnkit.compiler.state import ModelState, check_state
from nnkit.compiler.stores import Collector, Reader
from nnkit.errors import BadValueError, NNKitError, listing
from nnkit.graph.fingerprints import fingerprint
from nnkit.graph.graph import Graph, Step
from nnkit.graph.naming import matches, matching

Where = str | Sequence[str]
Axes = dict[str, int]  # `LeafSpec.weight_axes`, by leaf


def _trace_alone(graph: Graph, step: Step, shapes: dict[str, tuple[int, ...]]) -> Axes:
    """What a layer asks for, by the rest of each path after its name, until it has asked for `shapes`.

    A trace that fails still shows what was asked for before.
    """
    store = Collector(graph, np.float32)

    def trace(x: jax.Array, with_named: bool) -> None:
        args, named = jax.tree.map(lambda _: x, step.arguments)
        frame = Frame(store, run_plan, np.float32, training=False, key=jax.random.key(0))
        step.layer.forward(LayerContext(frame, step, args), *args, **(named if with_named else {}))

    widths = dict.fromkeys(size for shape in shapes.values() for size in shape)
    guesses = itertools.product((False, True), (1, 32), (3, 2, 4, 5), widths)
    for with_named, length, rank, width in guesses:
        if all(step.owner + end in store.specs for end in shapes):
            break
        x = jax.ShapeDtypeStruct((2, *[length] * (rank - 2), width), np.float32)
        tried, store = store.specs, Collector(graph, np.float32)
        with suppress(Exception):
            jax.eval_shape(partial(trace, with_named=with_named), x)
        store.specs.update(tried)
    return {path.removeprefix(step.owner): spec.weight_axes for path, spec in store.specs.items()}


def _weights(graph: Graph, state: ModelState) -> Axes:
    """The state's leaves that can take any format, each with its number of axes: 2 for matrices."""
    store = Reader(graph, check_state(state))
    store.check_layers()
    candidates = [path for path, (_, leaf) in store.leaves.items() if np.ndim(leaf) > 1]
    candidates = [path for path in candidates if store.runs(path)]
    found: Axes = {}
    alike: dict[Hashable, Axes] = {}
    for step in graph.steps:
        paths = [
            path for path in store.by_owner.get(step.owner, ()) if store.leaves[path][1].ndim > 1
        ]
        shapes = {path.removeprefix(step.owner): store.leaves[path][1].shape for path in paths}
        if shapes:
            key = fingerprint(step.layer), *shapes.items()
            if key not in alike:
                alike[key] = _trace_alone(graph, step, shapes)
            found |= {step.owner + end: axes for end, axes in alike[key].items()}
    if unknown := [path for path in candidates if path not in found]:
        try:
            specs = requested_leaves(Program(graph))
        except NNKitError as error:
            raise BadValueError(
                f"To know whether {listing(unknown)} come from ctx.weight, nnkit has to trace the "
                f"model. Declare the shapes of its inputs, as in nk.input('x', (None, 8)). {error}"
            ) from None
        found |= {path: spec.weight_axes for path, spec in specs.items()}
    return {path: found[path] for path in candidates if found.get(path)}


def _names(paths: Sequence[str]) -> list[str]:
    return [*dict.fromkeys(path.rpartition("/")[0] for path in paths), *paths]


def _matched(paths: Sequence[str], where: Where, noun: str) -> list[str]:
    """The paths that a glob matches, themselves or by their layer's name."""
    matched = matching(jax.tree.leaves([where]), _names(paths), noun)
    return [path for path in paths if matched & {path, path.rpartition("/")[0]}]


_MATRICES = "dense, attention, swiglu, moe, embedding or recurrent layer, or one with a ctx.weight"
_KERNELS = _MATRICES.replace(" or recurrent", ", recurrent or convolution")


def matrices(graph: Graph, state: ModelState, where: Where) -> list[str]:
    paths = [path for path, axes in _weights(graph, state).items() if axes == 2]
    return _matched(paths, where, _MATRICES)


def kernels(graph: Graph, state: ModelState, where: Where) -> list[str]:
    """Matrices and the kernels of convolutions."""
    return _matched(list(_weights(graph, state)), where, _KERNELS)


def matrices_or_kernels(graph: Graph, state: ModelState, where: Where) -> list[str]:
    """For each glob, the matrices that it matches or, if there are none, the convolutions."""
    axes = _weights(graph, state)
    _matched(list(axes), where, _KERNELS)  # refuses a glob that matches nothing
    chosen: set[str] = set()
    for glob in jax.tree.leaves([where]):
        hits = [path for path in axes if any(matches(glob, name) for name in _names([path]))]
        chosen.update([path for path in hits if axes[path] == 2] or hits)
    return [path for path in axes if path in chosen]

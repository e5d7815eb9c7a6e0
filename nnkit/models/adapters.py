"""LoRA and int8. Both change how a weight is stored, and leave every layer as it is."""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np
from jax import Array

from nnkit import checks
from nnkit.compiler.initialization import drawer
from nnkit.compiler.keys import as_key
from nnkit.compiler.passes.folding import merge_adapters
from nnkit.compiler.state import Leaf, ModelState, all_leaves, check_state, from_leaves
from nnkit.compiler.stores import Reader
from nnkit.errors import BadValueError, listing, warn
from nnkit.graph.analysis import Graph
from nnkit.graph.copying import pinned
from nnkit.graph.naming import matching
from nnkit.graph.nodes import Model
from nnkit.graph.pins import Form
from nnkit.paths import StrPath
from nnkit.storage import files
from nnkit.weights.int8 import STEP, rounded
from nnkit.weights.leaves import adapter_specs
from nnkit.weights.low_rank import DOWN, UP


def _matrices(graph: Graph, state: ModelState, where: str | Sequence[str]) -> list[str]:
    """The paths of the matrices that a glob matches, by their own path or by their layer's name."""
    Reader(graph, check_state(state)).check_layers()
    declared = {f"{step.owner}/{leaf}" for step in graph.steps for leaf in step.traits.matrices}
    paths = [path for path in all_leaves(state) if path in declared]
    names = [*dict.fromkeys(path.rpartition("/")[0] for path in paths), *paths]
    noun = "dense, attention, swiglu or embedding layer"
    matched = matching(jax.tree.leaves([where]), names, noun)
    return [path for path in paths if matched & {path, path.rpartition("/")[0]}]


def lora(
    model: Model,
    state: ModelState,
    where: str | Sequence[str],
    *,
    rank: int = 8,
    alpha: float = 16.0,
    key: Array | int = 0,
) -> tuple[Model, ModelState]:
    """Freeze a model, and add `alpha / rank * down @ up` to the matrices that `where` matches.

    `where` holds globs of layers, such as "*/attention", or of leaves, such as "*/query_kernel".
    `up` starts as zeros, so the model starts as it was. The adapters of `layer/kernel` are the
    leaves `kernel_lora_down` `(in, rank)` and `kernel_lora_up` `(rank, out)`.

    >>> model = nk.models.mlp(4, [16], 3)
    >>> model, state = nk.models.lora(model, nk.build(model)[0](0), "dense_0", rank=2)
    >>> sorted(state.params["dense_0"])
    ['kernel_lora_down', 'kernel_lora_up']
    """
    graph = Graph(model)
    rank = checks.integer("rank", rank)
    alpha = checks.positive("alpha", alpha)
    paths = _matrices(graph, state, where)
    forms = dict(graph.forms)
    frozen = state.freeze("*")
    adapters = {path: leaf for path, leaf in all_leaves(state).items() if path.endswith((DOWN, UP))}
    leaves = all_leaves(frozen) | adapters
    draw = drawer()
    for path in paths:
        if (form := forms.get(path, Form())).rank:
            raise BadValueError(
                f"{path!r} already has an adapter. Merge it first, with merge_lora."
            )
        forms[path] = form._replace(rank=rank, alpha=alpha)
        dtype = leaves[path + STEP if form.int8 else path][1].dtype
        for end, spec in adapter_specs(leaves[path][1].shape, rank).items():
            value = draw(as_key(key), path + end, replace(spec, dtype=np.dtype(np.float32)), None)
            leaves[path + end] = "params", value.astype(dtype)
    return pinned(graph, forms=forms), from_leaves(leaves, frozen.frozen_buffers)


def merge_lora(model: Model, state: ModelState) -> tuple[Model, ModelState]:
    """Add the adapters to their weights, which stay frozen. `nk.compile` does this by itself.

    The sum has the weights' dtype, so half precision rounds small updates away.
    """
    graph = Graph(model)
    if fixed := [path for path, form in graph.forms.items() if form.rank and form.int8]:
        raise BadValueError(f"Adapters cannot be merged into the int8 weights {listing(fixed)}.")
    _adapters(state)
    graph, state = merge_adapters(graph, state)
    return graph.model, state


def _adapters(state: ModelState) -> dict[str, Leaf]:
    """The adapters, and whatever else is trainable, such as a new head."""
    leaves = all_leaves(check_state(state))
    if not any(path.endswith(DOWN) for path in leaves):
        raise BadValueError("The state has no adapters. Add them with models.lora.")
    return {
        path: (group, value)
        for path, (group, value) in leaves.items()
        if path.endswith((DOWN, UP)) or (group != "frozen" and path not in state.frozen_buffers)
    }


def _alphas(model: Model) -> dict[str, float]:
    return {path: form.alpha for path, form in Graph(model).forms.items() if form.rank}


def _digest(leaf: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)


def save_adapters(path: StrPath, state: ModelState, model: Model = None) -> None:
    """Write the adapters and all else that is not frozen, with a digest of each frozen leaf.

    Given the `model`, the file also holds each adapter's `alpha`, which the state does not know.
    """
    adapters = _adapters(state)
    base = {name: _digest(a) for name, (_, a) in all_leaves(state).items() if name not in adapters}
    alphas = {} if model is None else _alphas(model)
    files.write_state(path, from_leaves(adapters, ()), base=base, alphas=alphas)


def load_adapters(path: StrPath, state: ModelState, model: Model = None) -> ModelState:
    """`state`, as `lora` made it with the same options, with the leaves of `save_adapters`.

    It warns if the other leaves differ from those that the adapters were saved with. Given the
    `model` here and when saving, it also checks `alpha`.
    """
    loaded, description = files.read_state(path)
    saved = all_leaves(loaded)
    leaves = all_leaves(check_state(state))
    shapes = {name: value.shape for name, (_, value) in leaves.items()}
    wrong = [name for name, (_, value) in saved.items() if shapes.get(name) != value.shape]
    missing = [name for name in _adapters(state) if name not in saved]
    if wrong or missing:
        raise BadValueError(
            f"{path} does not fit these adapters. Missing: {listing(missing)}. "
            f"Unknown or of another shape: {listing(wrong)}."
        )
    for name, alpha in {} if model is None else _alphas(model).items():
        if (trained := description.get("alphas", {}).get(name, alpha)) != alpha:
            raise BadValueError(
                f"The adapter of {name!r} in {path} was saved with alpha={trained:g}, but the "
                f"model has alpha={alpha:g}. Pass alpha={trained:g} to models.lora."
            )
    base = description.get("base", {})
    if other := [
        name for name in base if name not in leaves or _digest(leaves[name][1]) != base[name]
    ]:
        warn(
            f"The adapters in {path} were saved with other values of the frozen leaves "
            f"{listing(other)}. Start from the same base; and if a trained layer was frozen "
            "before saving, unfreeze it and save again."
        )
    return from_leaves(leaves | saved, state.frozen_buffers)


def quantize(
    model: Model, state: ModelState, where: str | Sequence[str] = "*"
) -> tuple[Model, ModelState]:
    """Store the matrices that `where` matches as int8, with one step size for each column.

    They become frozen buffers, `kernel` and `kernel_step`, and stay int8 until they are multiplied.
    """
    graph = Graph(model)
    paths = _matrices(graph, state, where)
    forms = dict(graph.forms)
    leaves = all_leaves(state)
    for path in paths:
        if not (form := forms.get(path, Form())).int8:
            levels, steps = rounded(leaves[path][1])
            leaves |= {path: ("buffers", levels), path + STEP: ("buffers", steps)}
            forms[path] = form._replace(int8=True)
    marks = [*state.frozen_buffers, *paths, *(path + STEP for path in paths)]
    return pinned(graph, forms=forms), from_leaves(leaves, marks)

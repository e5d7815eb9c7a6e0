"""LoRA, which changes how a weight is stored and leaves every layer as it is."""

import zlib
from dataclasses import replace

import numpy as np
from jax import Array

from nnkit import checks
from nnkit.compiler.initialization import drawer
from nnkit.compiler.keys import as_key
from nnkit.compiler.passes.folding import merge_adapters
from nnkit.compiler.passes.norms import merge_norms
from nnkit.compiler.state import Leaf, ModelState, all_leaves, check_state, from_leaves
from nnkit.errors import BadValueError, listing, warn
from nnkit.graph.analysis import Graph
from nnkit.graph.copying import pinned
from nnkit.graph.nodes import Model
from nnkit.graph.pins import Form
from nnkit.models.selection import Where, matrices_or_kernels
from nnkit.paths import StrPath
from nnkit.storage import files
from nnkit.weights.int8 import STEP, turned
from nnkit.weights.leaves import adapter_specs
from nnkit.weights.low_rank import DOWN, UP


def lora(
    model: Model,
    state: ModelState,
    where: Where,
    *,
    rank: int = 8,
    alpha: float = 16.0,
    key: Array | int = 0,
) -> tuple[Model, ModelState]:
    """Freeze a model, and add `alpha / rank * down @ up` to the weights that `where` matches.

    `where` holds globs of layers, such as "*/attention", or of leaves, such as "*/query_kernel".
    `up` starts as zeros, so the model starts as it was. The adapters of `layer/kernel` are the
    leaves `kernel_lora_down` `(in, rank)` and `kernel_lora_up` `(rank, out)`.

    A glob reaches convolutions only if it matches nothing else: "*" leaves them out of a model
    that has a dense layer, and `["*", "*conv*"]` takes both. Their `down` is
    `(*kernel_size, in / groups, rank)`. Each expert of a `moe` has a `down` of its own, and they
    share their `up`.

    >>> model = nk.models.mlp(4, [16], 3)
    >>> model, state = nk.models.lora(model, nk.build(model)[0](0), "dense_0", rank=2)
    >>> sorted(state.params["dense_0"])
    ['kernel_lora_down', 'kernel_lora_up']
    """
    graph = Graph(model)
    rank = checks.integer("rank", rank)
    alpha = checks.positive("alpha", alpha)
    paths = matrices_or_kernels(graph, state, where)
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
        shape = leaves[path][1].shape
        for end, spec in adapter_specs(turned(shape) if form.turned else shape, rank).items():
            value = draw(as_key(key), path + end, replace(spec, dtype=np.dtype(np.float32)), None)
            leaves[path + end] = "params", value.astype(dtype)
    return pinned(graph, forms=forms), from_leaves(leaves, frozen.frozen_buffers)


def merge_lora(model: Model, state: ModelState) -> tuple[Model, ModelState]:
    """Add the adapters to their weights, which stay frozen. `nk.compile` does this by itself.

    The sum has the weights' dtype, so half precision rounds small updates away. It takes in
    the weight's norm too, if that has one.
    """
    graph = Graph(model)
    if fixed := [path for path, form in graph.forms.items() if form.rank and form.int8]:
        raise BadValueError(f"Adapters cannot be merged into the int8 weights {listing(fixed)}.")
    _adapters(state)
    graph, state = merge_adapters(*merge_norms(graph, state, _alphas(model)))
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

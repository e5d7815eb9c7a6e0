"""LoRA and int8. Both change how a weight is stored, and leave every layer as it is."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from nnkit import checks
from nnkit.compiler.initialization import draw_leaf
from nnkit.compiler.keys import as_key
from nnkit.compiler.passes.folding import merge_adapters
from nnkit.compiler.specs import DOWN, STEP, UP
from nnkit.compiler.state import ModelState, all_leaves, check_state, from_leaves
from nnkit.compiler.stores import Reader
from nnkit.errors import BadValueError, listing
from nnkit.functional.arrays import wide
from nnkit.graph.analysis import Form, Graph
from nnkit.graph.copying import pinned
from nnkit.graph.naming import matching
from nnkit.graph.nodes import Model
from nnkit.initializers import lecun_uniform
from nnkit.storage import files
from nnkit.storage.container import StrPath

_KINDS = ("nnkit.dense", "nnkit.attention", "nnkit.swiglu", "nnkit.embedding")


def _matrices(graph: Graph, state: ModelState, where: str | Sequence[str]) -> list[str]:
    """The paths of the matrices that a glob matches, by their own path or by their layer's name."""
    Reader(graph, check_state(state)).check_layers()
    owners = {step.owner for step in graph.steps if step.kind in _KINDS}
    paths = [
        path
        for path in all_leaves(state)
        if path.rpartition("/")[0] in owners and path.endswith(("kernel", "/table"))
    ]
    names = [*dict.fromkeys(path.rpartition("/")[0] for path in paths), *paths]
    noun = "dense, attention, swiglu or embedding layer"
    found = matching(jax.tree.leaves([where]), names, noun)
    return [path for path in paths if found & {path, path.rpartition("/")[0]}]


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
    graph, rank, alpha = Graph(model), checks.integer("rank", rank), checks.positive("alpha", alpha)
    paths, forms = _matrices(graph, state, where), dict(graph.forms)
    frozen, before = state.freeze("*"), all_leaves(state)
    leaves = all_leaves(frozen) | {
        path: before[path] for path in before if path.endswith((DOWN, UP))
    }
    for path in paths:
        if (form := forms.get(path, Form())).rank:
            raise BadValueError(
                f"{path!r} already has an adapter. Merge it first, with merge_lora."
            )
        forms[path], (rows, columns) = form._replace(rank=rank, alpha=alpha), leaves[path][1].shape
        down = draw_leaf(as_key(key), path + DOWN, (rows, rank), lecun_uniform())
        dtype = leaves[path + STEP if form.int8 else path][1].dtype
        leaves[path + DOWN] = "params", down.astype(dtype)
        leaves[path + UP] = "params", jnp.zeros((rank, columns), dtype)
    return pinned(graph, forms=forms), from_leaves(leaves, frozen.frozen_buffers)


def merge_lora(model: Model, state: ModelState) -> tuple[Model, ModelState]:
    """Add the adapters to their weights, which stay frozen. `nk.compile` does this by itself."""
    graph = Graph(model)
    if fixed := [path for path, form in graph.forms.items() if form.rank and form.int8]:
        raise BadValueError(f"Adapters cannot be merged into the int8 weights {listing(fixed)}.")
    _adapters(state)
    return merge_adapters(graph, state)


def _adapters(state: ModelState) -> dict[str, tuple[str, Any]]:
    """The adapters, and whatever else is trainable, such as a new head."""
    leaves = all_leaves(check_state(state))
    if not any(path.endswith(DOWN) for path in leaves):
        raise BadValueError("The state has no adapters. Add them with models.lora.")
    return {
        path: (group, value)
        for path, (group, value) in leaves.items()
        if path.endswith((DOWN, UP)) or (group != "frozen" and path not in state.frozen_buffers)
    }


def save_adapters(path: StrPath, state: ModelState) -> None:
    """Write the adapters and all else that is not frozen, without the base's weights."""
    files.save_weights(path, from_leaves(_adapters(state), ()))


def load_adapters(path: StrPath, state: ModelState) -> ModelState:
    """`state`, as `lora` made it with the same options, with the leaves of `save_adapters`."""
    saved, leaves = all_leaves(files.read_state(path)[0]), all_leaves(check_state(state))
    shapes = {name: value.shape for name, (_, value) in leaves.items()}
    wrong = [name for name, (_, value) in saved.items() if shapes.get(name) != value.shape]
    missing = [name for name in _adapters(state) if name not in saved]
    if wrong or missing:
        raise BadValueError(
            f"{path} does not fit these adapters. Missing: {listing(missing)}. "
            f"Unknown or of another shape: {listing(wrong)}."
        )
    return from_leaves(leaves | saved, state.frozen_buffers)


@jax.jit
def _rounded(weight: Array) -> tuple[Array, Array]:
    steps = (jnp.abs(wide(weight)).max(0, keepdims=True) / 127).astype(weight.dtype)
    levels = jnp.round(wide(weight) / jnp.where(steps == 0, 1, wide(steps)))
    return jnp.clip(levels, -127, 127).astype(jnp.int8), steps


def quantize(
    model: Model, state: ModelState, where: str | Sequence[str] = "*"
) -> tuple[Model, ModelState]:
    """Store the matrices that `where` matches as int8, with one step size for each column.

    They become frozen buffers, `kernel` and `kernel_step`, and are widened again where they are
    used: this saves memory, not time.
    """
    graph = Graph(model)
    paths, forms, leaves = _matrices(graph, state, where), dict(graph.forms), all_leaves(state)
    for path in paths:
        if not (form := forms.get(path, Form())).int8:
            levels, steps = _rounded(leaves[path][1])
            leaves |= {path: ("buffers", levels), path + STEP: ("buffers", steps)}
            forms[path] = form._replace(int8=True)
    marks = [*state.frozen_buffers, *paths, *(path + STEP for path in paths)]
    return pinned(graph, forms=forms), from_leaves(leaves, marks)

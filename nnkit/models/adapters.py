"""LoRA: adding, merging, saving and loading adapters. They are a format of weights, and no layers."""

from dataclasses import replace

import numpy as np
from jax import Array

from nnkit import checks
from nnkit.compiler.initialization import check_memory, drawer
from nnkit.compiler.keys import as_key
from nnkit.compiler.passes.folding import as_floats, merge_adapters
from nnkit.compiler.state import (
    Leaf,
    ModelState,
    all_leaves,
    check_metadata,
    check_state,
    from_leaves,
    with_metadata,
)
from nnkit.errors import BadValueError, listing
from nnkit.functional.arrays import wide_dtype
from nnkit.graph.graph import Graph
from nnkit.graph.nodes import Model
from nnkit.graph.surgery import copy_model
from nnkit.models import bases
from nnkit.models.selection import Where, matrices_or_kernels
from nnkit.paths import StrPath, location
from nnkit.storage import files, migrations
from nnkit.weights.low_rank import DOWN, UP, LoraFormat
from nnkit.weights.plain import PLAIN, dense_weight

MAX_RANK = 16_384


def lora(
    model: Model,
    state: ModelState,
    where: Where,
    *,
    rank: int = 8,
    alpha: float = 16.0,
    dropout: float = 0.0,
    key: Array | int = 0,
) -> tuple[Model, ModelState]:
    """Freeze a model, and add `alpha / rank * down @ up` to the weights that `where` matches.

    `where` holds globs of layers, such as "*/attention", or of leaves, such as "*/query_kernel".
    `up` starts as zeros, so the model starts as it was. The adapters of `layer/kernel` are the
    leaves `kernel_lora_down` `(in, rank)` and `kernel_lora_up` `(rank, out)`. They are at least
    float32, also on a base in half precision, which goes on computing in its own dtype.

    In training, `dropout` is applied to each adapter's input, and not to that of its base. An
    embedding's lookup has none. A recurrent layer, or another that uses its weight as one array,
    drops the same features for the whole batch.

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
    if (rank := checks.integer("rank", rank)) > MAX_RANK:
        raise BadValueError(f"rank must be at most {MAX_RANK}, got {rank}. 8 to 64 are usual.")
    alpha = checks.positive("alpha", alpha)
    dropout = checks.rate(dropout, "dropout")
    paths = matrices_or_kernels(graph, state, where)
    formats = dict(graph.formats)
    frozen = state.freeze("*")
    adapters = {path: leaf for path, leaf in all_leaves(state).items() if path.endswith((DOWN, UP))}
    leaves = all_leaves(frozen) | adapters
    arrays = {path: array for path, (_, array) in leaves.items()}
    specs = {}
    for path in paths:
        if isinstance(base := formats.get(path, PLAIN), LoraFormat):
            raise BadValueError(
                f"{path!r} already has an adapter. Merge it first, with merge_lora."
            )
        formats[path] = format = LoraFormat(base, rank, alpha, dropout)
        parts = {suffix: arrays[path + suffix] for suffix in ("", *base.suffixes)}
        matrix = dense_weight.eval_shape(base, parts)
        for suffix, spec in format.adapter_specs(matrix.shape).items():
            specs[path + suffix] = (
                replace(spec, dtype=np.dtype(np.float32)),
                wide_dtype(matrix.dtype),
            )
    check_memory({path: (spec, None) for path, (spec, _) in specs.items()})
    draw = drawer()
    for path, (spec, dtype) in specs.items():
        leaves[path] = "params", draw(as_key(key), path, spec, None).astype(dtype)
    model = copy_model(graph, formats=formats)
    state = from_leaves(leaves, frozen.frozen_buffers, state._metadata)
    return model, with_metadata(state, Graph(model))


def merge_lora(model: Model, state: ModelState) -> tuple[Model, ModelState]:
    """Add the adapters to their weights, which stay frozen. `nk.compile` does this by itself.

    The sum is at least float32, since half precision would round a small update away. It takes in
    the weight's norm too, if that has one. A quantized weight becomes floats if it has an adapter.
    """
    graph = Graph(model)
    adapted = {path for path, format in graph.formats.items() if isinstance(format, LoraFormat)}
    _adapters(state)
    check_metadata(state, graph)
    graph, state = merge_adapters(*as_floats(graph, state, adapted, widens=True))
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


def _alphas(state: ModelState, model: Model) -> dict[str, float]:
    """Each adapter's alpha, by the path of its weight."""
    if model is not None:
        check_metadata(state, graph := Graph(model))
        state = with_metadata(state, graph)
    alphas = {path.removesuffix(UP): alpha for path, alpha in state._metadata.alphas}
    adapted = [path.removesuffix(UP) for path in all_leaves(state) if path.endswith(UP)]
    if unknown := [path for path in adapted if path not in alphas]:
        raise BadValueError(
            f"This state was put together from its leaves, so it does not know the alpha of "
            f"{listing(unknown)}. Pass the model too."
        )
    return alphas


def save_adapters(path: StrPath, state: ModelState, model: Model = None) -> None:
    """Write the adapters and all else that is not frozen, with each adapter's `alpha`.

    The file also has a few values of each frozen leaf, by which `load_adapters` knows the base.
    `model` is needed only for a state that was made with `ModelState(...)`.
    """
    adapters = _adapters(state)
    base = {name: leaf for name, (_, leaf) in all_leaves(state).items() if name not in adapters}
    files.write_state(
        path, from_leaves(adapters, ()), samples=bases.samples(base), alphas=_alphas(state, model)
    )


def load_adapters(
    path: StrPath, state: ModelState, model: Model = None, *, strict: bool = True
) -> ModelState:
    """`state`, as `lora` made it with the same options, with the leaves of `save_adapters`.

    It raises at another `alpha` and, unless `strict=False`, on another base. A copy of the base
    that is quantized or in half precision is the same base.
    """
    checks.flags(strict=strict)
    file = location(path)
    loaded, description = files.read_state(file)
    leaves = all_leaves(check_state(state))
    saved = migrations.adapters(all_leaves(loaded), description, leaves)
    shapes = {name: value.shape for name, (_, value) in leaves.items()}
    wrong = [name for name, (_, value) in saved.items() if shapes.get(name) != value.shape]
    missing = [name for name in _adapters(state) if name not in saved]
    if wrong or missing:
        raise BadValueError(
            f"{file} does not fit these adapters. Missing: {listing(missing)}. "
            f"Unknown or of another shape: {listing(wrong)}."
        )
    for name, alpha in _alphas(state, model).items():
        if (trained := description.get("alphas", {}).get(name, alpha)) != alpha:
            raise BadValueError(
                f"The adapter of {name!r} in {file} was saved with alpha={trained:g}, but the "
                f"model has alpha={alpha:g}. Pass alpha={trained:g} to models.lora."
            )
    base = {name: leaf for name, (_, leaf) in leaves.items() if name not in saved}
    with files.description_errors(file):
        other = bases.differences(description, base) if strict else []
    if other:
        raise BadValueError(
            f"The adapters in {file} were saved with other values of the frozen leaves "
            f"{listing(other)}. Start from the same base, or pass strict=False to use this one. If "
            "a trained layer was frozen before saving, unfreeze it and save again."
        )
    return from_leaves(leaves | saved, state.frozen_buffers, state._metadata)

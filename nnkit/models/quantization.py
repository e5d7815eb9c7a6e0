"""`quantize`: storing matrices as int8. That is a format of weights, so the layers stay as they are."""

from nnkit import checks
from nnkit.compiler.passes.folding import merge_norms
from nnkit.compiler.state import ModelState, all_leaves, from_leaves
from nnkit.graph.graph import Graph
from nnkit.graph.nodes import Model
from nnkit.graph.surgery import copy_model
from nnkit.models.selection import Where, matrices
from nnkit.weights.low_rank import base_format, with_base
from nnkit.weights.plain import PLAIN, dense_weight
from nnkit.weights.quantized import Int8Format


def quantize(
    model: Model, state: ModelState, where: Where = "*", activations: bool = False
) -> tuple[Model, ModelState]:
    """Store the matrices that `where` matches as int8, with one step size for each column.

    They become frozen buffers, `kernel` and `kernel_step`, and stay int8 until they are multiplied.
    A weight or spectral norm is worked out first.

    `activations=True` is the fast format. It also rounds each row that enters a product, to 16 bits,
    and so multiplies in integers; gradients pass as if nothing were rounded. Its kernels are
    stored as `(out, in)`.

    >>> model = nk.models.mlp(4, [16], 3)
    >>> model, state = nk.models.quantize(model, nk.build(model)[0](0), activations=True)
    >>> state.buffers["dense_0"]["kernel"].dtype.name
    'int8'
    """
    checks.flags(activations=activations)
    graph = Graph(model)
    paths = matrices(graph, state, where)
    graph, state = merge_norms(graph, state, paths)
    tables = {step.owner for step in graph.steps if step.traits.ids is not None}
    formats, leaves, marks = dict(graph.formats), all_leaves(state), list(state.frozen_buffers)
    for path in paths:
        old = base_format(formats.get(path, PLAIN))
        new = Int8Format(activations, activations and path.rpartition("/")[0] not in tables)
        marks += [path + suffix for suffix in ("", *new.suffixes)]
        if isinstance(old, Int8Format) and old.rounds_inputs >= activations:
            continue
        parts = {suffix: leaves[path + suffix][1] for suffix in ("", *old.suffixes)}
        stored = new.store(parts[""] if old == PLAIN else dense_weight(old, parts))
        leaves |= {path + suffix: ("buffers", array) for suffix, array in stored.items()}
        formats[path] = with_base(formats.get(path, PLAIN), new)
    return copy_model(graph, formats=formats), from_leaves(leaves, marks, state._metadata)

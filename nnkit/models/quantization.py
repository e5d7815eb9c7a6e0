"""int8, which changes how a weight is stored and leaves every layer as it is."""

from nnkit import checks
from nnkit.compiler.passes.norms import merge_norms
from nnkit.compiler.state import ModelState, all_leaves, from_leaves
from nnkit.functional.arrays import wide
from nnkit.graph.analysis import Graph
from nnkit.graph.copying import pinned
from nnkit.graph.nodes import Model
from nnkit.graph.pins import Form
from nnkit.models.selection import Where, matrices
from nnkit.weights.int8 import STEP, rounded


def quantize(
    model: Model, state: ModelState, where: Where = "*", activations: bool = False
) -> tuple[Model, ModelState]:
    """Store the matrices that `where` matches as int8, with one step size for each column.

    They become frozen buffers, `kernel` and `kernel_step`, and stay int8 until they are multiplied.
    A weight or spectral norm is worked out first.

    `activations=True` is the fast form. It also rounds each row that enters a product, to 16 bits,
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
    forms = dict(graph.forms)
    leaves = all_leaves(state)
    for path in paths:
        form = forms.get(path, Form())
        if form.activations or (form.int8 and not activations):
            continue
        matrix = leaves[path][1]
        if form.int8:
            steps = leaves[path + STEP][1]
            matrix = (wide(matrix) * wide(steps)).astype(steps.dtype)
        turned = activations and path.rpartition("/")[0] not in tables
        levels, steps = rounded(matrix.mT if turned else matrix, axis=-1 if turned else -2)
        leaves |= {path: ("buffers", levels), path + STEP: ("buffers", steps)}
        forms[path] = form._replace(int8=True, activations=activations, turned=turned)
    marks = [*state.frozen_buffers, *paths, *(path + STEP for path in paths)]
    return pinned(graph, forms=forms), from_leaves(leaves, marks, state._metadata)

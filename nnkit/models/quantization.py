"""`quantize`: storing matrices in eight or four bits. Those are formats, so the layers stay as they are."""

from collections.abc import Mapping

from nnkit import checks
from nnkit.compiler.passes.folding import merge_norms
from nnkit.compiler.state import ModelState, all_leaves, from_leaves
from nnkit.errors import BadValueError, listing
from nnkit.graph.graph import Graph
from nnkit.graph.nodes import Model
from nnkit.graph.surgery import copy_model
from nnkit.models.selection import Where, matrices
from nnkit.weights.int4 import GROUP_SIZES, Int4Format, Quantized
from nnkit.weights.low_rank import base_format, with_base
from nnkit.weights.plain import PLAIN, dense_weight
from nnkit.weights.quantized import Int8Format

GROUP_SIZE = 32


def quantized_formats(
    graph: Graph,
    shapes: Mapping[str, tuple[int, ...]],
    bits: int,
    activations: bool = False,
    group_size: int = GROUP_SIZE,
) -> dict[str, Quantized]:
    """The format that `quantize` gives to each of the matrices that have these shapes."""
    tables = {step.owner for step in graph.steps if step.traits.ids is not None}

    def format(path: str) -> Quantized:
        is_table = path.rpartition("/")[0] in tables
        # A table's groups lie within its rows, which are also what a tied head sums over.
        if bits == 4 and (int4 := Int4Format(group_size, is_table)).divides(shapes[path]):
            return int4
        return Int8Format(activations, activations and not is_table)

    return {path: format(path) for path in shapes}


def _check_options(activations: bool, bits: int, group_size: int | None) -> None:
    checks.flags(activations=activations)
    if checks.integer("bits", bits) not in (4, 8):
        raise BadValueError(f"bits must be 8 or 4, got {bits}.")
    if bits == 4 and activations:
        raise BadValueError("activations=True is a form of int8. Leave it out, or pass bits=8.")
    if group_size is None:
        return
    if bits == 8:
        raise BadValueError("int8 has no groups. Pass bits=4 with group_size, or leave it out.")
    if checks.integer("group_size", group_size) not in GROUP_SIZES:
        sizes = listing(map(str, GROUP_SIZES))
        raise BadValueError(f"group_size must be one of {sizes}, got {group_size}.")


def quantize(
    model: Model,
    state: ModelState,
    where: Where = "*",
    activations: bool = False,
    *,
    bits: int = 8,
    group_size: int | None = None,
) -> tuple[Model, ModelState]:
    """Store the matrices that `where` matches as integers of 8 or 4 bits, and their step sizes.

    They become frozen buffers, `kernel` and `kernel_step`, and stay integers until they are
    multiplied. A weight or spectral norm is worked out first.

    With 8 bits, each column has a step. `activations=True` is their fast format. It also rounds each
    row that enters a product, to 16 bits, and so multiplies in integers; gradients pass as if nothing
    were rounded. Its kernels are stored as `(out, in)`.

    With 4 bits, each `group_size` inputs of a column have a step, and so do as many features of an
    embedding's row. That is 32 by default, or another power of two from 8 to 256. A matrix that the
    groups do not divide takes int8. One that has 4 bits never goes back to 8.

    >>> model = nk.models.mlp(4, [64], 3)
    >>> model, state = nk.models.quantize(model, nk.build(model)[0](0), bits=4)
    >>> [(layer["kernel"].dtype.name, layer["kernel"].shape) for layer in state.buffers.values()]
    [('int8', (4, 64)), ('uint32', (8, 3))]
    """
    _check_options(activations, bits, group_size)
    graph = Graph(model)
    paths = matrices(graph, state, where)
    graph, state = merge_norms(graph, state, paths)
    formats, leaves, marks = dict(graph.formats), all_leaves(state), list(state.frozen_buffers)
    olds = {path: base_format(formats.get(path, PLAIN)) for path in paths}
    parts = {
        path: {suffix: leaves[path + suffix][1] for suffix in ("", *old.suffixes)}
        for path, old in olds.items()
    }
    shapes = {path: dense_weight.eval_shape(old, parts[path]).shape for path, old in olds.items()}
    news = quantized_formats(graph, shapes, bits, activations, int(group_size or GROUP_SIZE))
    for path, old in olds.items():
        new = news[path]
        if isinstance(new, Int8Format) and (
            isinstance(old, Int4Format) or (isinstance(old, Int8Format) and old.rounds_inputs)
        ):
            new = old
        if new != old:
            stored = new.store(parts[path][""] if old == PLAIN else dense_weight(old, parts[path]))
            for suffix in old.suffixes:
                del leaves[path + suffix]
            leaves |= {path + suffix: ("buffers", array) for suffix, array in stored.items()}
            formats[path] = with_base(formats.get(path, PLAIN), new)
        marks += [path + suffix for suffix in ("", *new.suffixes)]
    return copy_model(graph, formats=formats), from_leaves(leaves, marks, state._metadata)

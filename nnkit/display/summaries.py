"""`summary`: a table of a model's layers."""

import math
from collections import Counter, defaultdict
from typing import Any

import numpy as np
from rich.filesize import decimal

from nnkit.compiler.initialization import check_fit, leaf_specs
from nnkit.compiler.programs import Program
from nnkit.compiler.state import ModelState, all_leaves
from nnkit.display.outline import is_traceable, outline, shape_texts
from nnkit.display.tables import Row, Table
from nnkit.graph.analysis import Graph, Step
from nnkit.graph.nodes import Model

_HEADINGS = ("layer", "kind", "output shape", "parameters", "bytes", "")


def _leaves(program: Program, state: ModelState | None, x: Any) -> dict[str, tuple[str, Any]]:
    """`{path: (group, anything with a shape and a dtype)}`."""
    if state is not None:
        check_fit(program, state, x)
        return all_leaves(state)
    specs = leaf_specs(program, x) if is_traceable(program, x) else {}
    return {path: ("buffers" if spec.is_buffer else "params", spec) for path, spec in specs.items()}


def _sizes(graph: Graph, leaves: dict[str, tuple[str, Any]]) -> dict[Step, Counter[str]]:
    """For each step, the values in each group and the bytes of the leaves that it is first to use."""
    first = {step.owner: step for step in reversed(graph.steps)}
    viewers = {tie.target: graph.owner_of(view) for view, tie in graph.ties.items()}
    sizes: dict[Step, Counter[str]] = defaultdict(Counter)
    for path, (group, leaf) in leaves.items():
        owner = graph.owner_of(path.rpartition("/")[0])
        if step := first.get(owner or "") or first.get(viewers.get(path) or ""):
            count = math.prod(leaf.shape)
            # An int8 weight is kept as a buffer.
            sizes[step]["frozen" if group == "buffers" and path in graph.forms else group] += count
            sizes[step]["bytes"] += count * np.dtype(leaf.dtype).itemsize
    for step in graph.steps:
        sizes[step]["shared"] = int(
            first[step.owner] is not step and sizes[first[step.owner]]["bytes"] > 0
        )
    for view in graph.ties:
        if step := first.get(graph.owner_of(view) or ""):
            sizes[step]["tied"] = 1
    return sizes


def summary(
    model: Model, state: ModelState | None = None, x: Any = None, *, depth: int | None = None
) -> Table:
    """A table of layers, shapes and sizes: text when printed, and HTML in a notebook.

    It allocates no weights. A `state` gives the dtypes and frozen marks, and an example `x` the
    sizes that the model leaves free. Shared weights count once, at their first use. `depth` is
    how many levels of blocks are open, by default as many as keep the table short.

    >>> print(nk.summary(nk.input("x", (None, 64)) >> nk.dense(128) >> nk.relu() >> nk.dense(10)))
    layer    kind   output shape  parameters    bytes
    ---------------------------------------------------
    x        input  (None, 64)
    dense_0  dense  (None, 128)        8,320  33.3 kB
    relu_0   relu   (None, 128)
    dense_1  dense  (None, 10)         1,290   5.2 kB
    ---------------------------------------------------
    9,610 parameters in 38.4 kB
    """
    graph = Graph(model)
    program = Program(graph)
    sizes, shapes = _sizes(graph, _leaves(program, state, x)), shape_texts(program, x)

    def total(steps: list[Step]) -> Counter[str]:
        return sum((sizes[step] for step in steps), Counter())

    rows = []
    for level, part in outline(graph, shapes, depth).walk():
        own = total(part.steps)
        count = own["params"] + own["frozen"]
        marks = ["partly frozen" if own["params"] else "frozen"] if own["frozen"] else []
        marks += [mark for mark in ("shared", "tied") if own[mark] and not part.parts]
        figures = f"{count:,}" if count else "", decimal(own["bytes"]) if own["bytes"] else ""
        cells = part.name, part.kind, shapes.get(part.steps[-1], ""), *figures, ", ".join(marks)
        rows.append(Row(cells, level, part.is_block))

    whole = total(graph.steps)
    footer = f"{whole['params'] + whole['frozen']:,} parameters"
    footer += (
        f" ({whole['params']:,} trainable, {whole['frozen']:,} frozen)" if whole["frozen"] else ""
    )
    footer += f" and {whole['buffers']:,} buffer values" if whole["buffers"] else ""
    footer += f" in {decimal(whole['bytes'])}"
    if not is_traceable(program, x):
        footer = "" if state is None else f"{footer}. "
        footer += "An input has no declared shape: for shapes and sizes, pass an example as x=."
    return Table(_HEADINGS, _HEADINGS[3:5], rows, footer)

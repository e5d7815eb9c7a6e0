"""`summary`: a table of a model's layers."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike
from rich.filesize import decimal

from nnkit.compiler.initialization import check_fit
from nnkit.compiler.programs import Program
from nnkit.compiler.shapes import leaf_specs
from nnkit.compiler.state import ModelState, all_leaves
from nnkit.display.outline import Part, is_traceable, outline, shape_texts
from nnkit.display.tables import Row, Table
from nnkit.graph.analysis import Graph, Step
from nnkit.graph.nodes import Model

_HEADINGS = ("layer", "kind", "output shape", "parameters", "bytes", "")


class _Leaf(NamedTuple):
    group: str
    shape: tuple[int, ...]
    dtype: DTypeLike | None


def _leaves(program: Program, state: ModelState | None, x: object) -> dict[str, _Leaf]:
    """The leaves of the state, or without one those that `init` would make."""
    leaves = {}
    if state is not None:
        check_fit(program, state, x)
        for path, (group, array) in all_leaves(state).items():
            leaves[path] = _Leaf(group, array.shape, array.dtype)
    elif is_traceable(program, x):
        for path, spec in leaf_specs(program, x).items():
            leaves[path] = _Leaf("buffers" if spec.is_buffer else "params", spec.shape, spec.dtype)
    return leaves


def _sizes(graph: Graph, leaves: Mapping[str, _Leaf]) -> dict[Step, Counter[str]]:
    """For each step, the values in each group and the bytes of the leaves that it is first to use.

    The counts "shared" and "tied" are 1 for a step that uses the leaves of another.
    """
    first_use: dict[str | None, Step] = {step.owner: step for step in reversed(graph.steps)}
    viewers = {tie.target: graph.owner_of(view) for view, tie in graph.ties.items()}
    sizes: dict[Step, Counter[str]] = defaultdict(Counter)
    for path, leaf in leaves.items():
        owner = graph.owner_of(path.rpartition("/")[0])
        if step := first_use.get(owner) or first_use.get(viewers.get(path)):
            is_int8_weight = leaf.group == "buffers" and path in graph.forms
            count = math.prod(leaf.shape)
            sizes[step]["frozen" if is_int8_weight else leaf.group] += count
            sizes[step]["bytes"] += count * np.dtype(leaf.dtype).itemsize
    for step in graph.steps:
        first = first_use[step.owner]
        if first is not step and sizes[first]["bytes"]:
            sizes[step]["shared"] = 1
    for view in graph.ties:
        if step := first_use.get(graph.owner_of(view)):
            sizes[step]["tied"] = 1
    return sizes


def _cells(part: Part, shape: str, size: Counter[str]) -> list[str]:
    count = size["params"] + size["frozen"]
    marks = []
    if size["frozen"]:
        marks.append("partly frozen" if size["params"] else "frozen")
    if not part.parts:
        marks += [mark for mark in ("shared", "tied") if size[mark]]
    parameters = f"{count:,}" if count else ""
    memory = decimal(size["bytes"]) if size["bytes"] else ""
    return [part.name, part.kind, shape, parameters, memory, ", ".join(marks)]


def _totals(size: Counter[str]) -> str:
    text = f"{size['params'] + size['frozen']:,} parameters"
    if size["frozen"]:
        text += f" ({size['params']:,} trainable, {size['frozen']:,} frozen)"
    if size["buffers"]:
        text += f" and {size['buffers']:,} buffer values"
    return f"{text} in {decimal(size['bytes'])}"


def summary(
    model: Model, state: ModelState | None = None, x: object = None, *, depth: int | None = None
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
    sizes = _sizes(graph, _leaves(program, state, x))
    shapes = shape_texts(program, x)

    def total(steps: list[Step]) -> Counter[str]:
        return sum((sizes[step] for step in steps), Counter())

    rows = []
    for level, part in outline(graph, shapes, depth).walk():
        cells = _cells(part, shapes.get(part.steps[-1], ""), total(part.steps))
        rows.append(Row(cells, level, part.is_block))

    footer = _totals(total(graph.steps))
    if not is_traceable(program, x):
        footer = "" if state is None else f"{footer}. "
        footer += "An input has no declared shape: for shapes and sizes, pass an example as x=."
    return Table(_HEADINGS, _HEADINGS[3:5], rows, footer)

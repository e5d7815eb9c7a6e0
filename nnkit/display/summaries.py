"""`summary` and `diagram`: a model's layers as a table, or as a Mermaid flowchart.

Both show its *outline*: the tree of its blocks and layers, folded to a size that can be read.
"""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from rich.filesize import decimal

from nnkit import checks
from nnkit.compiler.initialization import check_fit
from nnkit.compiler.inputs import Shaped
from nnkit.compiler.programs import Program
from nnkit.compiler.shapes import leaf_specs, value_shapes
from nnkit.compiler.state import ModelState, all_leaves
from nnkit.display.tables import Row, Table, printable
from nnkit.functional.kernels.int4 import PER_WORD
from nnkit.graph.fingerprints import fingerprint
from nnkit.graph.graph import Graph, Step
from nnkit.graph.nodes import Model
from nnkit.graph.scopes import Construct, Scope, lineage
from nnkit.graph.weights import LeafSpec
from nnkit.weights.int4 import Int4Format
from nnkit.weights.low_rank import base_format

_MOST_PARTS = 40  # in an outline for which no depth is asked
_HEADINGS = ("layer", "kind", "output shape", "parameters", "bytes", "")
_SETTINGS = '%%{init: {"flowchart": {"rankSpacing": RANKS, "nodeSpacing": 24, "padding": 8}}}%%'


@dataclass(frozen=True, eq=False)
class _Part:
    """A layer or a block in an outline. A folded block has steps, but no parts."""

    name: str
    kind: str
    steps: list[Step] = field(default_factory=list)
    parts: list["_Part"] = field(default_factory=list)
    construct: Construct | None = None  # None for a layer

    def walk(self, level: int = 0) -> Iterator[tuple[int, "_Part"]]:
        for part in self.parts:
            yield level, part
            yield from part.walk(level + 1)


def _block_tree(graph: Graph) -> _Part:
    blocks: dict[Scope | None, _Part] = {None: _Part("", "")}
    for step in sorted(graph.steps, key=lambda step: not step.is_input):
        parent = blocks[None]
        for scope in lineage(step.node.scope):
            if not scope.construct.is_named:
                continue
            if scope not in blocks:
                kind = scope.construct.value
                name = graph.scope_names.get(scope) or scope.name or kind
                path = f"{parent.name}/{name}" if parent.name else name
                blocks[scope] = _Part(path, kind, construct=scope.construct)
                parent.parts.append(blocks[scope])
            parent = blocks[scope]
            parent.steps.append(step)
        parent.parts.append(_Part(step.name, step.layer.short_kind, [step]))
    return blocks[None]


def _folded(part: _Part, depth: int, shapes: Mapping[Step, str]) -> _Part:
    """`part` with `depth` levels open. Of a repeat's iterations that are alike, only the first opens."""

    def signature(iteration: _Part) -> Hashable:
        return tuple((fingerprint(step.layer), shapes.get(step)) for step in iteration.steps)

    # A bidirectional layer is one layer to its user, whatever it is made of.
    shown = part.parts if depth >= 0 and part.construct is not Construct.BIDIRECTIONAL else []
    if part.construct is not Construct.REPEAT or not all(inner.construct for inner in part.parts):
        return replace(part, parts=[_folded(inner, depth - 1, shapes) for inner in shown])
    parts = []
    for _, (first, *rest) in itertools.groupby(shown, signature):
        parts.append(_folded(first, depth, shapes))
        if rest:
            name = rest[0].name + (f" to {rest[-1].name.rpartition('/')[2]}" if rest[1:] else "")
            steps = [step for iteration in rest for step in iteration.steps]
            parts.append(_Part(name, f"{len(rest)} more alike", steps, construct=first.construct))
    return replace(part, kind=f"repeat of {len(part.parts)}", parts=parts)


def outline(graph: Graph, shapes: Mapping[Step, str], depth: int | None) -> _Part:
    """The root of a model's outline. Without a `depth`, blocks open as far as the whole stays short."""
    tree = _block_tree(graph)
    if depth is not None:
        return _folded(tree, checks.integer("depth", depth, minimum=0), shapes)
    best = _folded(tree, 0, shapes)
    for level in range(1, 1 + max(level for level, _ in tree.walk())):
        deeper = _folded(tree, level, shapes)
        if len([*deeper.walk()]) > _MOST_PARTS:
            break
        best = deeper
    return best


def _has_shapes(program: Program, x: object) -> bool:
    inputs = program.inputs
    return x is not None or all(inputs.specs[name].shape is not None for name in inputs.required)


def shape_texts(program: Program, x: object) -> dict[Step, str]:
    """Each step's output shape as text, if the inputs' shapes are declared or `x` gives them."""
    shapes = value_shapes(program, x) if _has_shapes(program, x) else {}
    return {step: repr(shape) for step, shape in shapes.items() if shape is not None}


def _sizes(program: Program, state: ModelState | None, x: object) -> dict[Step, Counter[str]]:
    """For each step, the values in each group and the "bytes" of the leaves that it is first to use.

    The leaves are the state's, or those that `init` would make. The counts "shared" and "tied" are 1
    for a step that uses the leaves of another.
    """
    graph = program.graph
    leaves: Mapping[str, tuple[str, Shaped | LeafSpec]] = {}
    if state is not None:
        check_fit(program, state, x)
        leaves = all_leaves(state)
    elif _has_shapes(program, x):
        specs = leaf_specs(program, x).items()
        leaves = {path: ("buffers" if spec.is_buffer else "params", spec) for path, spec in specs}
    first_use: dict[str | None, Step] = {step.owner: step for step in reversed(graph.steps)}
    viewers = {tie.target: graph.owner_of(view) for view, tie in graph.ties.items()}
    sizes: dict[Step, Counter[str]] = defaultdict(Counter)
    for path, (group, leaf) in leaves.items():
        owner = graph.owner_of(path.rpartition("/")[0])
        if step := first_use.get(owner) or first_use.get(viewers.get(path)):
            is_quantized = group == "buffers" and path in graph.formats
            is_packed = is_quantized and isinstance(base_format(graph.formats[path]), Int4Format)
            count = math.prod(leaf.shape)
            sizes[step]["frozen" if is_quantized else group] += count * (
                PER_WORD if is_packed else 1
            )
            sizes[step]["bytes"] += count * np.dtype(leaf.dtype).itemsize
    for step in graph.steps:
        first = first_use[step.owner]
        if first is not step and sizes[first]["bytes"]:
            sizes[step]["shared"] = 1
    for view in graph.ties:
        if step := first_use.get(graph.owner_of(view)):
            sizes[step]["tied"] = 1
    return sizes


def _cells(part: _Part, shape: str, size: Counter[str]) -> list[str]:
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
    sizes = _sizes(program, state, x)
    shapes = shape_texts(program, x)

    def total(steps: list[Step]) -> Counter[str]:
        return sum((sizes[step] for step in steps), Counter())

    rows = []
    for level, part in outline(graph, shapes, depth).walk():
        cells = _cells(part, shapes.get(part.steps[-1], ""), total(part.steps))
        rows.append(Row(cells, level, strong=part.construct is not None))

    footer = _totals(total(graph.steps))
    if not _has_shapes(program, x):
        footer = "" if state is None else f"{footer}. "
        footer += "An input has no declared shape: for shapes and sizes, pass an example as x=."
    return Table(_HEADINGS, _HEADINGS[3:5], rows, footer)


class Diagram(str):
    """Mermaid source, which a notebook draws."""

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/vnd.mermaid": str(self), "text/plain": str(self)}


def _escaped(text: str) -> str:
    """Text with entity codes for all that Mermaid, Markdown or HTML could act on."""
    special = r"[^\w ,()/]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, lambda match: f"#{ord(match[0])};", printable(text))


def flowchart(graph: Graph, shapes: Mapping[Step, str], depth: int | None) -> Diagram:
    """The outline in Mermaid: a frame for each open block, and a box for each other part."""
    root = outline(graph, shapes, depth)
    ids = {part: f"n{number}" for number, (_, part) in enumerate(root.walk())}
    boxes = {step: ids[part] for part in ids if not part.parts for step in part.steps}

    def lines(parent: _Part, indent: str) -> Iterator[str]:
        for part in parent.parts:
            title = part.name.removeprefix(f"{parent.name}/")
            if not re.fullmatch(rf"{re.escape(part.kind)}_\d+", title):
                title += f" ({part.kind})"
            if part.parts:
                yield f'{indent}subgraph {ids[part]} ["{_escaped(title)}"]'
                yield from lines(part, indent + "  ")
                yield f"{indent}end"
            else:
                label = "<br>".join(
                    map(_escaped, filter(None, (title, shapes.get(part.steps[-1]))))
                )
                box = "[[{}]]" if part.construct else "([{}])" if part.steps[0].is_input else "[{}]"
                yield indent + ids[part] + box.format(f'"{label}"')

    arrows: dict[tuple[str, str], str] = {}
    for step in graph.steps:
        args, named = step.arguments
        for source in step.sources:
            names = [name for name in named if named[name] is source and source not in args]
            arrow = f'-. "{_escaped(names[0])}" .->' if names else "-->"
            start, end = boxes[source], boxes[step]
            if start != end:
                arrows.setdefault((start, end), f"  {start} {arrow} {end}")
    # A frame's title needs room between two ranks.
    settings = _SETTINGS.replace("RANKS", "50" if any(part.parts for part in ids) else "24")
    return Diagram("\n".join([settings, "flowchart TD", *lines(root, "  "), *arrows.values()]))


def diagram(model: Model, x: object = None, *, depth: int | None = None) -> str:
    """The model's graph as Mermaid source, which JupyterLab and GitHub draw.

    Blocks are frames, and named arguments such as `mask=` are dotted arrows. `x` and `depth` are
    as in `summary`.

    >>> print(nk.diagram(nk.input("x", (None, 4)) >> nk.dense(2)).partition("\\n")[2])
    flowchart TD
      n0(["x (input)<br>(None, 4)"])
      n1["dense_0<br>(None, 2)"]
      n0 --> n1
    """
    graph = Graph(model)
    return flowchart(graph, shape_texts(Program(graph), x), depth)

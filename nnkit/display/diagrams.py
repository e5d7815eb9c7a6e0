"""`diagram`: a model's graph as a Mermaid flowchart."""

import re
from collections.abc import Iterator, Mapping

from nnkit.compiler.programs import Program
from nnkit.display.outline import Part, outline, shape_texts
from nnkit.display.tables import printable
from nnkit.graph.analysis import Graph, Step
from nnkit.graph.nodes import Model

_SETTINGS = '%%{init: {"flowchart": {"rankSpacing": RANKS, "nodeSpacing": 24, "padding": 8}}}%%'


class Diagram(str):
    """Mermaid source, which a notebook draws."""

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/vnd.mermaid": str(self), "text/plain": str(self)}


def _escaped(text: str) -> str:
    """Entity codes for all that Mermaid, Markdown or HTML could act on."""
    return re.sub(
        r"[^\w ,()/]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"#{ord(match[0])};", printable(text)
    )


def flowchart(graph: Graph, shapes: Mapping[Step, str], depth: int | None) -> Diagram:
    root = outline(graph, shapes, depth)
    numbers = {part: number for number, (_, part) in enumerate(root.walk())}
    boxes = {step: part for part in numbers if not part.parts for step in part.steps}

    def lines(parent: Part, indent: str) -> Iterator[str]:
        for part in parent.parts:
            name = part.name.removeprefix(f"{parent.name}/")
            title = (
                name
                if re.fullmatch(rf"{re.escape(part.kind)}_\d+", name)
                else f"{name} ({part.kind})"
            )
            if part.parts:
                yield f'{indent}subgraph n{numbers[part]} ["{_escaped(title)}"]'
                yield from lines(part, indent + "  ")
                yield f"{indent}end"
                continue
            label = "<br>".join(
                _escaped(text) for text in (title, shapes.get(part.steps[-1])) if text
            )
            left, right = ("([", "])") if part.steps[0].is_input else ("[", "]")
            if part.is_block:
                left, right = "[[", "]]"
            yield f'{indent}n{numbers[part]}{left}"{label}"{right}'

    edges: dict[tuple[int, int], str] = {}
    for step in graph.steps:
        args, named = step.arguments
        for source in step.sources:
            label = (
                ""
                if source in args
                else next((name for name in named if named[name] is source), "")
            )
            if boxes[source] is not boxes[step]:
                edges.setdefault((numbers[boxes[source]], numbers[boxes[step]]), label)
    arrows = [
        f'  n{a} -. "{_escaped(label)}" .-> n{b}' if label else f"  n{a} --> n{b}"
        for (a, b), label in edges.items()
    ]
    # A frame's title needs room between two ranks.
    settings = _SETTINGS.replace("RANKS", "50" if any(part.parts for part in numbers) else "24")
    return Diagram("\n".join([settings, "flowchart TD", *lines(root, "  "), *arrows]))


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

"""How a model and a state show themselves at the end of a cell.

Their classes lie below this package, so their display methods are attached here.
"""

from nnkit.compiler.programs import Program
from nnkit.compiler.state import STATISTICS, ModelState, leaf_rows
from nnkit.display.diagrams import flowchart
from nnkit.display.outline import shape_texts
from nnkit.display.tables import Row, Table
from nnkit.errors import NNKitError
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Node

_MOST_LINES = 400  # Mermaid draws up to 500 arrows


def _model(node: Node, **_: object) -> dict[str, str]:
    """The diagram. A model that cannot run still shows what it can, and `build` says why not."""
    try:
        graph = Graph(node)
    except NNKitError:
        return {}
    try:
        shapes = shape_texts(Program(graph), None)
    except NNKitError:
        shapes = {}
    source = flowchart(graph, shapes, None)
    return {"text/vnd.mermaid": str(source)} if source.count("\n") <= _MOST_LINES else {}


def _state(state: ModelState) -> str:
    leaves, more = leaf_rows(state)
    rows = []
    for path, group, shape, statistics in leaves:
        figures = [statistics.get(name, "") for name in STATISTICS]
        rows.append(Row([path, group, shape, *figures]))
    footer = f"and {more:,} more leaves" if more else ""
    return Table(("leaf", "group", "shape", *STATISTICS), STATISTICS, rows, footer)._repr_html_()


Node._repr_mimebundle_ = _model  # type: ignore[attr-defined]
ModelState._repr_html_ = _state  # type: ignore[attr-defined]

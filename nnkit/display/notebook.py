"""Output in a notebook: a view that is updated in place, and how a model and a state show themselves.

`Node` and `ModelState` cannot import this package, so their display methods are attached here.
"""

import importlib
from collections.abc import Callable

from nnkit.compiler.programs import Program
from nnkit.compiler.state import STATISTICS, ModelState, leaf_rows
from nnkit.display.summaries import flowchart, shape_texts
from nnkit.display.tables import Row, Table
from nnkit.errors import NNKitError
from nnkit.graph.graph import Graph
from nnkit.graph.nodes import Node

_MOST_LINES = 400  # Mermaid draws up to 500 arrows


class CellOutput:
    """One output of a notebook, updated in place. It needs no widgets, and is kept when saved."""

    def __init__(self) -> None:
        self._update: Callable[[object], None] | None = None

    @property
    def is_shown(self) -> bool:
        return self._update is not None

    def show(self, view: object) -> None:
        if self._update is None:
            handle = importlib.import_module("IPython.display").display(view, display_id=True)
            self._update = handle and handle.update
        else:
            self._update(view)


def _model_diagram(node: Node, **_: object) -> dict[str, str]:
    """A model that cannot run shows as much as it can. It is left to `build` to raise."""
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


def _state_table(state: ModelState) -> str:
    rows, more = leaf_rows(state)
    headings = ("leaf", "group", "shape", *STATISTICS)
    footer = f"and {more:,} more leaves" if more else ""
    return Table(headings, STATISTICS, list(map(Row, rows)), footer)._repr_html_()


Node._repr_mimebundle_ = _model_diagram  # type: ignore[attr-defined]
ModelState._repr_html_ = _state_table  # type: ignore[attr-defined]

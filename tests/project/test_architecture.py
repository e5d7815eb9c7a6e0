"""What keeps the core open: no code knows a layer by its kind."""

import ast
import re

import pytest

from nnkit.graph.definitions import DEFINITIONS
from tests.support import ROOT

SOURCES = sorted((ROOT / "nnkit").rglob("*.py"))
# Their `kind` is what a file holds or a user selects by, or is NumPy's or an initializer's.
MAY_COMPARE = ("storage/", "graph/definitions.py", "graph/selection.py", "initializers.py")


def mentions_kind(node):
    is_kind = isinstance(node, ast.Attribute) and node.attr in ("kind", "short_kind")
    return is_kind and "dtype" not in ast.unparse(node)


def offences(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and node.value in DEFINITIONS and "." in node.value:
            yield node
        if isinstance(node, ast.Compare) and any(
            map(mentions_kind, [node.left, *node.comparators])
        ):
            yield node
        if isinstance(node, ast.Subscript) and mentions_kind(node.slice):
            yield node
        if isinstance(node, ast.Attribute) and mentions_kind(node.value):
            yield node if node.attr in ("startswith", "endswith") else None
        if isinstance(node, ast.Match) and mentions_kind(node.subject):
            yield node


def test_no_code_compares_a_kind():
    lines = [
        f"{path}:{node.lineno}"
        for path in SOURCES
        if not path.relative_to(ROOT / "nnkit").as_posix().startswith(MAY_COMPARE)
        for node in filter(None, offences(path.read_text()))
    ]
    assert lines == []


@pytest.mark.parametrize(
    "line",
    ['x = "nnkit.dense"', "step.kind in KINDS", "KINDS[a.short_kind]", 'a.kind.endswith("n")'],
)
def test_what_counts_as_comparing_a_kind(line):
    assert any(offences(line))


def test_no_import_of_nnkit_hides_in_a_function():
    assert [
        path for path in SOURCES if re.search(r"^ +(from|import) nnkit", path.read_text(), re.M)
    ] == []

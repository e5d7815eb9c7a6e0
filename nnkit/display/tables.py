"""A table that is text under `str()` and HTML in a notebook. Its cells are only ever text."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size


def printable(text: str) -> str:
    """The text with its control characters written as escapes."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


class Row(NamedTuple):
    cells: Sequence[str]
    indent: int = 0
    strong: bool = False


@dataclass(frozen=True, repr=False)
class Table:
    headings: Sequence[str]
    numeric: Sequence[str]  # the headings of the columns that align to the right
    rows: Sequence[Row]
    footer: str

    def __repr__(self) -> str:
        lines = [list(self.headings)]
        for row in self.rows:
            first, *rest = map(printable, row.cells)
            lines.append(["  " * row.indent + first, *rest])
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
        head, *body = [self._text_row(cells, widths) for cells in lines]
        rule = "-" * (sum(widths) + 2 * len(widths) - 2)
        return "\n".join([head, rule, *body, rule, self.footer])

    def _text_row(self, cells: Sequence[str], widths: Sequence[int]) -> str:
        padded = [
            cell.rjust(width) if heading in self.numeric else set_cell_size(cell, width)
            for heading, cell, width in zip(self.headings, cells, widths, strict=True)
        ]
        return "  ".join(padded).rstrip()

    def _html_row(self, row: Row, tag: str = "td") -> str:
        cells = []
        for column, (heading, cell) in enumerate(zip(self.headings, row.cells, strict=True)):
            style = f"text-align:{'right' if heading in self.numeric else 'left'}"
            style += f";padding-left:{0.5 + 1.2 * row.indent:g}em" if column == 0 else ""
            style += ";font-weight:bold" if row.strong else ""
            cells.append(f'<{tag} style="{style}">{html.escape(printable(cell))}</{tag}>')
        return f"<tr>{''.join(cells)}</tr>"

    def _repr_html_(self) -> str:
        # No colours are set, so the table follows the theme. The classes keep MathJax out.
        return (
            '<div class="tex2jax_ignore mathjax_ignore"><table>'
            f"<thead>{self._html_row(Row(self.headings), 'th')}</thead>"
            f"<tbody>{''.join(map(self._html_row, self.rows))}</tbody></table>"
            f"<p>{html.escape(self.footer)}</p></div>"
        )

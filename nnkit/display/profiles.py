"""`profile`: where a model's time goes, as a table of its layers."""

from collections import defaultdict
from collections.abc import Iterable

from rich.filesize import decimal

from nnkit import checks
from nnkit.compiler.host import platform_of
from nnkit.compiler.initialization import check_fit
from nnkit.compiler.profiling.costs import measure
from nnkit.compiler.programs import Program
from nnkit.compiler.state import ModelState
from nnkit.display.summaries import outline, shape_texts
from nnkit.display.tables import Row, Table
from nnkit.graph.graph import Graph, Step
from nnkit.graph.nodes import Model


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.3f}" if seconds else ""


def _count(value: float) -> str:
    for prefix, unit in ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3):
        if value >= unit:
            return f"{value / unit:,.1f} {prefix}"
    return f"{value:.0f}"


def profile(
    model: Model,
    state: ModelState,
    x: object,
    *,
    mode: str = "inference",
    precision: str | None = None,
    depth: int | None = None,
) -> Table:
    """A table of each layer's time, FLOPs and bytes on the batch `x`: text, or HTML in a notebook.

    It compiles the model as `build` does, and times the operations of that one program over a few
    calls. With `mode="train"` the program also takes the gradient of the trainable parameters.
    Where XLA fuses layers into one operation, one of them has its time and bytes, and the others
    are marked "fused". `precision` is as in `build`, and `depth` as in `summary`.

    >>> model = nk.input("x", (None, 64)) >> nk.dense(128, use_bias=False)
    >>> table = nk.profile(model, nk.build(model)[0](0), np.ones((100, 64)))
    >>> dict(zip(table.headings, table.rows[1].cells))["FLOPs"]
    '1.6 M'
    """
    training = checks.choice("mode", mode, ("inference", "train")) == "train"
    graph = Graph(model)
    written = Program(graph, precision)
    check_fit(written, state, x)
    shapes = shape_texts(written, x)
    parts = outline(graph, shapes, depth).walk()
    program = Program(graph, precision, optimize=True, platform=platform_of(x, state))
    measured = measure(program, state, x, training)

    def total(steps: Iterable[Step]) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float)
        for step in steps:
            for what, amount in measured.layers.get(step.name, {}).items():
                sums[what] += amount
        return sums

    passes = ("forward", "backward") if training else ("forward",)
    rows = []
    for level, part in parts:
        cost = total(part.steps)
        seconds = cost["forward"] + cost["backward"]
        names = {step.name for step in part.steps}
        mark = "fused" if cost["flops"] or names & measured.ran else ""
        mark = "" if seconds else mark or ("not run" if names & measured.skipped else "")
        cells = [
            *(part.name, part.kind, shapes.get(part.steps[-1], "")),
            *(_milliseconds(cost[each]) for each in passes),
            f"{seconds / measured.seconds:.1%}" if seconds else "",
            _count(cost["flops"]) if cost["flops"] else "",
            decimal(round(cost["bytes"])) if cost["bytes"] else "",
            mark,
        ]
        rows.append(Row(cells, level, strong=part.construct is not None))

    whole = total(graph.steps)
    outside = 1 - (whole["forward"] + whole["backward"]) / measured.seconds
    footer = (
        f"{_milliseconds(measured.seconds)} ms a call, {max(outside, 0):.1%} of it outside the layers. "
        f"{_count(whole['flops'])} FLOPs, {_count(whole['flops'] / measured.seconds)} a second; "
        f"{decimal(round(whole['bytes']))} read and written"
    )
    numeric = (*(("forward ms", "backward ms") if training else ("ms",)), "share", "FLOPs", "bytes")
    return Table(("layer", "kind", "output shape", *numeric, ""), numeric, rows, footer)

"""A graph with its options fixed, ready to be traced."""

from collections.abc import Hashable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit import checks
from nnkit.compiler.evaluation import run_graph
from nnkit.compiler.frames import Frame
from nnkit.compiler.inputs import Inputs
from nnkit.compiler.passes import on_cpu
from nnkit.compiler.passes.loops import rolled
from nnkit.compiler.planning import plan
from nnkit.compiler.specs import Spec
from nnkit.compiler.state import ModelState, check_state
from nnkit.compiler.stores import Collector, Reader, Store
from nnkit.errors import BadValueError, listing
from nnkit.functional.arrays import is_floating
from nnkit.graph.analysis import Graph, Step

PRECISIONS = (None, "float32", "bfloat16", "float16")


class Result(NamedTuple):
    outputs: Any
    state: ModelState
    losses: dict[str, Array]
    notes: dict[str, Any]


def named(precision: Any) -> str | None:
    """A precision by name, which may also be given as a dtype."""
    if precision is not None and not isinstance(precision, str):
        precision = getattr(precision, "__name__", str(precision))
    return checks.choice("precision", precision, PRECISIONS)


def _widened(y: Any) -> Any:
    """A floating output in float32. What a loss has yet to turn into logits stays as it is."""
    return y.astype(np.float32) if isinstance(y, Array) and is_floating(y.dtype) else y


def _weightless(step: Step, data: Mapping[str, Any]) -> Any:
    graph = Graph(step.node)
    with jax.ensure_compile_time_eval():
        return run_graph(
            Frame(Collector(graph, np.float32), run_graph, np.float32, False), graph, data
        )


class Program:
    def __init__(
        self, graph: Graph, precision: Any = None, optimize: bool = False, loops: bool = True
    ) -> None:
        checks.flags(optimize=optimize)
        self.graph, self.precision = graph, named(precision)
        self.inputs = Inputs(graph, _weightless)
        self.plan = rolled(graph) if optimize and loops and on_cpu() else plan(graph)
        # `init` goes by the graph as it was written, and so do the errors that it finds.
        self.written = Program(graph, precision) if optimize else self
        self.optimize = optimize
        self.specs: dict[Hashable, dict[str, Spec]] = {}  # the leaves needed, by input shapes

    def frame(self, store: Store, dtype: Any, training: bool, **settings: Any) -> Frame:
        return Frame(store, run_graph, dtype, training, **settings)

    def trace(self, store: Store, x: Any, training: bool, **settings: Any) -> tuple[Any, Frame]:
        """Run the graph on the leaves of `store`."""
        data = {name: jnp.asarray(value) for name, value in self.inputs.named(x).items()}
        doubles = any(value.dtype == np.float64 for value in data.values())
        dtype = self.precision or store.dtype or (np.float64 if doubles else np.float32)
        forced = self.precision is not None
        data = {
            name: self.inputs.specs[name].cast(value, dtype, forced) for name, value in data.items()
        }
        frame = self.frame(store, dtype, training, **settings)
        with (
            jax.default_matmul_precision("highest")
            if self.precision == "float32"
            else nullcontext()
        ):
            outputs = run_graph(frame, self.graph, data, self.plan)
        if outputs is None:
            absent = listing(self.inputs.specs.keys() - data.keys())
            raise BadValueError(
                f"The output needs the optional input {absent}. Pass it, or use nk.fallback."
            )
        if forced:
            outputs = jax.tree.map(_widened, outputs, is_leaf=lambda y: hasattr(y, "logits"))
        return outputs, frame

    def apply(self, state: ModelState, x: Any, training: bool, **settings: Any) -> Result:
        """Run the graph on a state. `settings` are further fields of `Frame`."""
        store = Reader(self.graph, check_state(state))
        store.check_layers()
        outputs, frame = self.trace(store, x, training, **settings)
        store.check_all_read()
        return Result(outputs, store.updated(frame.buffers), frame.losses, frame.notes)

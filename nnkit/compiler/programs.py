"""A graph with its options fixed, ready to be traced."""

from collections.abc import Collection, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from nnkit import checks
from nnkit.compiler import broadcasts, passes
from nnkit.compiler.evaluation import run_graph, run_plan
from nnkit.compiler.frames import Arguments, Call, Frame, Notes, Settings
from nnkit.compiler.host import platform_of
from nnkit.compiler.inputs import Inputs
from nnkit.compiler.jaxprs import refresh_constants
from nnkit.compiler.planning import plan
from nnkit.compiler.state import ModelState, check_metadata, check_state
from nnkit.compiler.stores import Collector, Reader, Store
from nnkit.errors import BadValueError, NNKitError, listing
from nnkit.functional.arrays import is_floating
from nnkit.graph.graph import Graph, Step
from nnkit.graph.weights import LeafSpec
from nnkit.weights.plain import Deferred

PRECISIONS = (None, "float32", "bfloat16", "float16")


class Result(NamedTuple):
    outputs: Any
    state: ModelState
    losses: dict[str, Array]
    notes: Notes


def named(precision: object) -> str | None:
    """A precision by name, which may also be given as a dtype."""
    name = None if precision is None else str(getattr(precision, "__name__", precision))
    return checks.choice("precision", name, PRECISIONS)


def _widened(y: object) -> object:
    return y.astype(np.float32) if isinstance(y, Array) and is_floating(y.dtype) else y


class Program:
    """`written` is the graph as the user wrote it, where passes have made `graph` of that."""

    def __init__(
        self,
        graph: Graph,
        precision: object = None,
        optimize: bool = False,
        written: Graph | None = None,
        platform: str | None = None,
    ) -> None:
        checks.flags(optimize=optimize)
        refresh_constants()
        self.written = written or graph
        self.graph = passes.for_speed(graph, platform or platform_of()) if optimize else graph
        self.precision = named(precision)
        self.optimize = optimize
        self.inputs = Inputs(self.written)
        self.plan = plan(self.graph)
        self.specs: dict[Hashable, dict[str, LeafSpec]] = {}  # the leaves needed, by input shapes

    def compute_dtype(self, store: Store, data: Mapping[str, Array]) -> DTypeLike:
        doubles = any(value.dtype == np.float64 for value in data.values())
        return self.precision or store.dtype or (np.float64 if doubles else np.float32)

    def matmul_precision(self) -> AbstractContextManager[object]:
        exact = self.precision == "float32"
        return jax.default_matmul_precision("highest") if exact else nullcontext()

    def finished(self, outputs: Any, present: Collection[str]) -> Any:
        """The outputs as the user gets them, from a run with these inputs."""
        if outputs is None:
            absent = listing(self.inputs.specs.keys() - present)
            raise BadValueError(
                f"The output needs the optional input {absent}. Pass it, or use nk.fallback."
            )
        if self.precision is None:
            return outputs
        return jax.tree.map(_widened, outputs, is_leaf=lambda y: isinstance(y, Deferred))

    def _run(self, frame: Frame, data: Mapping[str, Array]) -> Any:
        with self.matmul_precision():
            return run_graph(frame, self.graph, self.plan, data)

    def _misalignment(self, data: Mapping[str, Array], dtype: DTypeLike) -> str | None:
        """What a trace at another batch size says of a batch axis that meets another axis."""

        def trace(data: Mapping[str, Array]) -> None:
            store = Collector(self.graph, dtype)
            declared = all(self.inputs.specs[name].shape is not None for name in data)
            observer = partial(broadcasts.refuse_misaligned, declared)
            self._run(
                Frame(store, run_plan, dtype, False, jax.random.key(0), observer=observer), data
            )

        resized = {
            name: jax.ShapeDtypeStruct((broadcasts.PROBE_ROWS, *a.shape[1:]), a.dtype)
            if self.inputs.specs[name].has_free_batch(a)
            else a
            for name, a in data.items()
        }
        try:
            with suppress(NNKitError):
                jax.eval_shape(trace, resized)
        except broadcasts.MisalignedError as error:
            return str(error)
        return None

    def _run_checked(
        self,
        store: Store,
        data: Mapping[str, Array],
        dtype: DTypeLike,
        training: bool,
        settings: Settings,
    ) -> tuple[Any, Frame]:
        """Run the graph, and raise if a batch axis is broadcast against another axis."""
        sizes = {
            a.shape[0] for name, a in data.items() if self.inputs.specs[name].has_free_batch(a)
        }
        observer = settings.get("observer")
        suspects: list[Step] = []

        def watch(frame: Frame, step: Step, arguments: Arguments, call: Call) -> object:
            if len(sizes) == 1 and broadcasts.is_suspect(step, arguments, *sizes):
                suspects.append(step)
            y = observer(frame, step, arguments, call) if observer else call(frame, arguments)
            return self.inputs.padding.with_nan_rows(step, arguments, y)

        frame = Frame(store, run_plan, dtype, training, **settings | {"observer": watch})
        try:
            outputs = self._run(frame, data)
        finally:  # where the run has failed, this is the better explanation
            if suspects and (problem := self._misalignment(data, dtype)):
                raise BadValueError(problem) from None
        return outputs, frame

    def trace(
        self, store: Store, x: object, training: bool, **settings: Unpack[Settings]
    ) -> tuple[Any, Frame]:
        """Run the graph on the leaves of `store`."""
        data = {name: jnp.asarray(value) for name, value in self.inputs.named(x).items()}
        dtype = self.compute_dtype(store, data)
        forced = self.precision is not None
        data = {name: self.inputs.specs[name].cast(a, dtype, forced) for name, a in data.items()}
        outputs, frame = self._run_checked(store, data, dtype, training, settings)
        return self.finished(outputs, data), frame

    def apply(
        self, state: ModelState, x: object, training: bool, **settings: Unpack[Settings]
    ) -> Result:
        """Run the graph on a state."""
        store = Reader(self.graph, check_state(state))
        store.check_layers()
        check_metadata(state, self.written)
        outputs, frame = self.trace(store, x, training, **settings)
        store.check_all_read()
        return Result(outputs, store.updated(frame.buffers), frame.losses, frame.notes)

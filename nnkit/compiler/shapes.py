"""The shapes of a model's leaves and values, from abstract traces, which allocate nothing."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import jax
import numpy as np

from nnkit.compiler.frames import Arguments, Call, Frame, Observer
from nnkit.compiler.inputs import Shapes
from nnkit.compiler.programs import Program
from nnkit.compiler.stores import Collector
from nnkit.errors import BadValueError, NNKitError, listing
from nnkit.functional.arrays import describe
from nnkit.graph.graph import Step
from nnkit.graph.weights import LeafSpec

# Stand-ins for the free sizes of the batch axis and of other axes.
_PROBES = ((2, 384), (3, 192), (2, 96), (3, 32), (2, 16), (3, 8), (2, 4), (3, 2), (1, 1))

Specs = dict[str, LeafSpec]
T = TypeVar("T")


class Shape(tuple[int | None, ...]):
    """A tuple that is a leaf of a tree."""


def _completed(program: Program, given: Shapes, batch: int, other: int, bool_masks: bool) -> Shapes:
    """Add stand-ins for absent inputs, whose free sizes follow the inputs given."""
    shapes = dict(given)
    leading = next((x.shape for x in given.values()), (batch,))
    for name, spec in program.inputs.specs.items():
        if name in shapes or (spec.shape is None and spec.optional):
            continue
        if spec.shape is None:
            raise BadValueError(
                f"{spec.label} has no declared shape: pass an example, as in init(key, x)."
            )
        free = [*leading, *[other] * len(spec.shape)]
        sizes = [free[axis] if size is None else size for axis, size in enumerate(spec.shape)]
        shapes[name] = spec.stand_in(sizes, bool_masks)
    return shapes


def _trace(program: Program, shapes: Shapes, observer: Observer | None = None) -> Specs:
    declared = [spec.dtype for spec in program.inputs.specs.values() if spec.dtype is not None]
    doubles = np.dtype(np.float64) in declared and program.precision is None
    dtype = jax.dtypes.canonicalize_dtype(np.float64 if doubles else np.float32)
    store = Collector(program.graph, dtype)

    def trace(x: object) -> object:
        return program.trace(store, x, False, key=jax.random.key(0), observer=observer)[0]

    jax.eval_shape(trace, shapes)
    store.check_ties()
    specs = store.specs.items()
    return {path: replace(spec, dtype=np.dtype(spec.dtype or dtype)) for path, spec in specs}


def _given(program: Program, x: object) -> Shapes:
    return program.inputs.stand_ins({} if x is None else program.inputs.arrays(x))


def _probe(program: Program, given: Shapes, trace: Callable[[Shapes], T]) -> tuple[T, T]:
    """What `trace` gives for two sets of stand-ins, or twice for the only one that works."""
    results: list[T] = []
    errors: list[NNKitError] = []
    tried: list[Shapes] = []
    for (batch, other), bool_masks in itertools.product(_PROBES, (False, True)):
        shapes = _completed(program, given, batch, other, bool_masks)
        if shapes in tried or len(results) == 2 or (bool_masks and not errors):
            continue
        tried.append(shapes)
        try:
            results.append(trace(shapes))
        except NNKitError as error:
            errors.append(error)
    if not results:
        if len(tried) > 1:
            errors[0].add_note(f"Free sizes had stand-ins: the inputs were {describe(tried[0])}.")
        raise errors[0]
    return results[0], results[-1]


def _settled(program: Program, given: Shapes) -> Specs:
    first, last = _probe(program, given, partial(_trace, program))

    def shape(specs: Specs, path: str) -> tuple[int, ...] | None:
        return specs[path].shape if path in specs else None

    if varying := [path for path in first | last if shape(first, path) != shape(last, path)]:
        raise BadValueError(
            f"The shape of {listing(varying)} depends on a free size of the input. "
            "Declare that size in nk.input, or pass an example, as in init(key, x)."
        )
    return first


def leaf_specs(program: Program, x: object = None) -> Specs:
    """The leaves that a model needs for an example input, or for its declared shapes."""
    given = _given(program, x)
    key = (jax.enable_x64.value, *given.items())
    if key not in program.specs:
        program.specs[key] = _settled(program, given)
    return program.specs[key]


def requested_leaves(program: Program) -> Specs:
    """The leaves that a model asks for. Their shapes may hold stand-ins for its free sizes."""
    return _probe(program, {}, partial(_trace, program))[0]


def value_shapes(program: Program, x: object = None) -> dict[Step, object]:
    """Each step's shapes, as a tree of `Shape`s with None for a size that is free."""

    def trace(shapes: Shapes) -> dict[Step, object]:
        values: dict[Step, object] = {}

        def note(frame: Frame, step: Step, arguments: Arguments, call: Call) -> object:
            values[step] = call(frame, arguments)
            return values[step]

        _trace(program, shapes, note)
        return values

    def merged(a: jax.Array, b: jax.Array) -> Shape:
        return Shape(m if m == n else None for m, n in zip(np.shape(a), np.shape(b), strict=False))

    first, last = _probe(program, _given(program, x), trace)
    steps = [step for step in program.graph.steps if step in first]
    return {step: jax.tree.map(merged, first[step], last[step]) for step in steps}


def example_shapes(program: Program, x: object = None) -> Shapes:
    """Those of `x`, or else of the required inputs, with one row where the batch size is free."""
    if x is not None:
        return _given(program, x)
    specs = [program.inputs.specs[name] for name in program.inputs.required]

    def declared(bool_masks: bool) -> Shapes:
        shapes = {}
        for spec in specs:
            if spec.shape is None or None in spec.shape[1:]:
                raise BadValueError(f"{spec.label} has free sizes: pass an example, as x=.")
            sizes = [1 if size is None else size for size in spec.shape]
            shapes[spec.step.name] = spec.stand_in(sizes, bool_masks)
        return shapes

    shapes = declared(bool_masks=False)
    try:
        if any(spec.may_be_bool for spec in specs):
            _trace(program, shapes)
    except NNKitError:
        return declared(bool_masks=True)
    return shapes

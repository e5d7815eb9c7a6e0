"""Which sizes an export leaves free: those with which the model traces as symbols."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from nnkit.compiler.inputs import Shapes
from nnkit.compiler.programs import Program
from nnkit.compiler.shapes import example_shapes
from nnkit.compiler.state import ModelState
from nnkit.errors import BadValueError, listing
from nnkit.export.search import Axis, Search, Traced
from nnkit.export.trial import failed_symbols
from nnkit.graph.fingerprints import is_constant

T = TypeVar("T")


def _search(
    program: Program, trace: Callable[[Shapes], T], shapes: Shapes, axes: list[Axis], is_given: bool
) -> Traced[T] | Exception:
    has_users_code = not all(is_constant(step.layer) for step in program.graph.steps)
    return Search(trace, shapes, axes, is_given, has_users_code).run()


def _free_axes(program: Program, example: Shapes) -> list[Axis]:
    axes = []
    for name, spec in program.inputs.specs.items():
        if name in example:
            spec.check_shape(example[name].shape)
            declared = spec.shape or [None] * example[name].ndim
            axes += [Axis(name, place) for place, size in enumerate(declared) if size is None]
    return axes


def _declared(program: Program) -> Iterator[Shapes]:
    """The required inputs, with 1 for each free size. A mask of a user's layer may be of either dtype."""
    specs = [program.inputs.specs[name] for name in program.inputs.required]
    for bool_masks in sorted({False, *(spec.may_be_bool for spec in specs)}):
        shapes = {}
        for spec in specs:
            if spec.shape is None:
                raise BadValueError(f"{spec.label} has no declared shape: pass an example, as x=.")
            sizes = [1 if size is None else size for size in spec.shape]
            shapes[spec.step.name] = spec.stand_in(sizes, bool_masks)
        yield shapes


def _refusal(error: Exception) -> BadValueError:
    layers = [note for note in getattr(error, "__notes__", ()) if note.startswith("Layer")]
    cause = ": ".join([*layers, str(error).partition("\n")[0]])
    return BadValueError(
        f"The model does not trace with free sizes: pass an example, as x=, to fix them. {cause}"
    )


def _from_example(
    program: Program, state: ModelState, example: Shapes, trace: Callable[[Shapes], T]
) -> Traced[T]:
    axes = _free_axes(program, example)
    while isinstance(traced := _search(program, trace, example, axes, is_given=True), Traced):
        if not (failed := failed_symbols(program, state, traced, example)):
            return traced
        sizes = traced.shapes
        axes = [axis for axis in axes if str(sizes[axis.input].shape[axis.place]) not in failed]
    return Traced(trace(example), example)


def freest(
    program: Program, state: ModelState, x: object, trace: Callable[[Shapes], T]
) -> Traced[T]:
    """`trace` of the inputs' shapes, with as many free sizes as it takes. `x` fixes the others."""
    if x is not None:
        return _from_example(program, state, example_shapes(program, x), trace)
    for shapes in _declared(program):
        axes = _free_axes(program, shapes)
        traced = _search(program, trace, shapes, axes, is_given=False)
        if not isinstance(traced, Traced):
            error = traced
        elif failed := failed_symbols(program, state, traced):
            raise _refusal(ValueError(f"Its code branches on the size {listing(sorted(failed))}."))
        else:
            return traced
    if all(axis.place == 0 for axis in axes):
        trace(shapes)  # raises what has nothing to do with sizes
    raise _refusal(error) from error

"""Keeping traces up to date with the NumPy arrays that users' functions read.

A trace holds a 64-bit array as a 32-bit copy. For as long as any trace holds that copy, JAX hands
it to each later one, even if the array has been changed in place. So nnkit writes the present
values into the copy, which then follows its array as the trace of a 32-bit one does.
"""

import gc
import weakref
from collections.abc import Iterator

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from nnkit.compiler.jaxprs import equations

_Reference = weakref.ref[np.ndarray]
_known: dict[int, tuple[_Reference, _Reference]] = {}  # each copy and its array, by the copy's id


def _constants(program: ClosedJaxpr) -> Iterator[object]:
    yield from program.consts
    for equation in equations(program):
        yield from (atom.val for atom in equation.invars if isinstance(atom, Literal))
        for inner in jax.tree.leaves(equation.params):
            if isinstance(inner, Jaxpr | ClosedJaxpr):
                yield from getattr(inner, "consts", ())


def _is_shared_copy(value: object) -> bool:
    """JAX's cache refers weakly to both an array and its copy, for as long as both live."""
    if not (isinstance(value, np.ndarray) and weakref.getweakrefcount(value)):
        return False
    return value.base is not None and not weakref.getweakrefcount(value.base)


def _find_arrays(shapes: set[tuple[int, ...]]) -> None:
    """A copy does not lead to its array, so look through all that are weakly referred to."""
    referents = [item() for item in gc.get_objects() if type(item) is weakref.ref]
    arrays: list[np.ndarray] = [a for a in referents if type(a) is np.ndarray and a.shape in shapes]
    for array in arrays:
        if array.dtype in (np.float64, np.int64, np.uint64, np.complex128):
            for copy in _constants(jax.make_jaxpr(lambda array=array: [array])()):
                if isinstance(copy, np.ndarray) and copy.dtype != array.dtype:
                    _known[id(copy)] = weakref.ref(copy), weakref.ref(array)


def refresh(program: ClosedJaxpr | None = None) -> None:
    """Bring up to date the copies that `program` holds, and those of all earlier programs."""
    if program is not None:
        refresh()  # which forgets the ids that are free again
        copies = filter(_is_shared_copy, _constants(program))
        if shapes := {np.shape(copy) for copy in copies if id(copy) not in _known}:  # type: ignore[call-overload]
            _find_arrays(shapes)
    for key, references in list(_known.items()):
        copy, array = (reference() for reference in references)
        if copy is None or array is None or copy.shape != array.shape:
            _known.pop(key, None)
        else:
            np.copyto(np.asarray(copy), array, casting="unsafe")

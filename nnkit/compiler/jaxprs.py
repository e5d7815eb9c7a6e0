"""Traced programs (jaxprs): walking them, comparing them, and keeping their constants current."""

import gc
import hashlib
import weakref
from collections.abc import Hashable, Iterator

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from nnkit.graph.fingerprints import ById

# Beside `call_jaxpr`, these have only derivative rules, which a compiled program no longer holds.
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")


def as_jaxpr(program: Jaxpr | ClosedJaxpr) -> Jaxpr:
    return program.jaxpr if isinstance(program, ClosedJaxpr) else program


def body_of(equation: JaxprEqn) -> Jaxpr | None:
    """The program that an equation calls with its operands, if that is all it does."""
    if equation.primitive.name in _CUSTOM_DERIVATIVES:
        return as_jaxpr(equation.params["call_jaxpr"])
    if equation.primitive.name in ("jit", "remat2", "checkpoint"):
        return as_jaxpr(equation.params["jaxpr"])
    return None


def subprograms(equation: JaxprEqn) -> list[Jaxpr | ClosedJaxpr]:
    return [p for p in jax.tree.leaves(equation.params) if isinstance(p, Jaxpr | ClosedJaxpr)]


def equations(program: Jaxpr | ClosedJaxpr) -> Iterator[JaxprEqn]:
    """A program's equations, each followed by those of the programs that it calls."""
    for equation in as_jaxpr(program).eqns:
        yield equation
        for inner in subprograms(equation):
            yield from equations(inner)


def _array_key(value: object) -> Hashable:
    if isinstance(value, jax.Array) and (
        isinstance(value, jax.core.Tracer)
        or jax.numpy.issubdtype(value.dtype, jax.dtypes.extended)
        or not value.is_fully_addressable
    ):
        return ById(value)
    array = np.asarray(value)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()


def program_key(program: ClosedJaxpr) -> Hashable:
    """A key that is equal for programs with the same operations and constants.

    Callbacks count by identity. A subprogram that is called in many places is read once.
    """
    numbers: dict[Hashable, int] = {}  # of the distinct programs, by their contents
    seen: dict[int, int] = {}  # the same numbers, by id

    def parameter(value: object) -> Hashable:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            if id(value) not in seen:
                seen[id(value)] = numbers.setdefault(contents(value), len(numbers))
            return Jaxpr, seen[id(value)]
        if isinstance(value, tuple | list):
            return tuple(map(parameter, value))
        if isinstance(value, np.ndarray | jax.Array):
            return _array_key(value)
        try:
            hash(value)
        except TypeError:
            return ById(value)
        return value

    def contents(program: Jaxpr | ClosedJaxpr) -> Hashable:
        jaxpr = as_jaxpr(program)
        places: dict[Var, Hashable] = {
            var: place for place, var in enumerate([*jaxpr.constvars, *jaxpr.invars])
        }

        def operand(atom: Var | Literal) -> Hashable:
            return (atom.aval, _array_key(atom.val)) if isinstance(atom, Literal) else places[atom]

        parts: list[Hashable] = [
            tuple(map(_array_key, getattr(program, "consts", ()))),
            tuple(var.aval for var in places),
        ]
        for place, equation in enumerate(jaxpr.eqns):
            is_custom = equation.primitive.name in _CUSTOM_DERIVATIVES
            names = ["call_jaxpr"] if is_custom else equation.params
            parameters = tuple((name, parameter(equation.params[name])) for name in names)
            parts.append((equation.primitive, parameters, *map(operand, equation.invars)))
            places.update({var: (place, index) for index, var in enumerate(equation.outvars)})
        return *parts, tuple(map(operand, jaxpr.outvars))

    return contents(program), *numbers


# Weak references to each of JAX's 32-bit copies and to its 64-bit original, by the copy's id.
_copies: dict[int, tuple[weakref.ref[np.ndarray], weakref.ref[np.ndarray]]] = {}


def _array_constants(program: ClosedJaxpr) -> list[np.ndarray]:
    values = list(program.consts)
    for equation in equations(program):
        values += [atom.val for atom in equation.invars if isinstance(atom, Literal)]
        values += [a for inner in subprograms(equation) for a in getattr(inner, "consts", ())]
    return [value for value in values if isinstance(value, np.ndarray)]


def _is_cached_copy(array: np.ndarray) -> bool:
    """JAX's cache refers weakly to both an original and its copy, for as long as both live."""
    has_own_memory = array.base is not None and not weakref.getweakrefcount(array.base)
    return has_own_memory and weakref.getweakrefcount(array) > 0


def _find_originals(shapes: set[tuple[int, ...]]) -> None:
    """Fill in `_copies`. A copy does not lead to its original, so search all weak references."""
    referents = [item() for item in gc.get_objects() if type(item) is weakref.ref]
    arrays: list[np.ndarray] = [a for a in referents if type(a) is np.ndarray and a.shape in shapes]
    for array in arrays:
        if array.dtype in (np.float64, np.int64, np.uint64, np.complex128):
            for copy in _array_constants(jax.make_jaxpr(lambda array=array: [array])()):
                if copy.dtype != array.dtype:
                    _copies[id(copy)] = weakref.ref(copy), weakref.ref(array)


def refresh_constants(program: ClosedJaxpr | None = None) -> None:
    """Let traces see the 64-bit NumPy arrays that a user has changed in place.

    A trace holds such an array as a 32-bit copy. For as long as any trace holds that copy, JAX
    hands it to each later one, stale or not. This writes the present values into the copies of
    `program` and of all earlier ones, which so follow their originals as 32-bit arrays do.
    """
    if program is not None:
        known = {id(copy()) for copy, _ in list(_copies.values())}
        new = [a for a in _array_constants(program) if id(a) not in known and _is_cached_copy(a)]
        if new:
            _find_originals({array.shape for array in new})
    for key, references in list(_copies.items()):
        copy, original = (reference() for reference in references)
        if copy is None or original is None or copy.shape != original.shape:
            _copies.pop(key, None)
        else:
            np.copyto(np.asarray(copy), original, casting="unsafe")

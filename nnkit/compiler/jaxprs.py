"""Reading a traced program, and telling whether two are the same."""

import hashlib
from collections.abc import Hashable, Iterator

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from nnkit.graph.fingerprints import Same

# Their other parameters are derivative rules, which a compiled program no longer holds.
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call")


def body_of(equation: JaxprEqn) -> Jaxpr | None:
    """The program that an equation merely calls with its operands, if that is all it does."""
    if equation.primitive.name in _WITH_RULES:
        return opened(equation.params["call_jaxpr"])
    if equation.primitive.name in ("jit", "remat2", "checkpoint"):
        return opened(equation.params["jaxpr"])
    return None


def opened(program: Jaxpr | ClosedJaxpr) -> Jaxpr:
    return program.jaxpr if isinstance(program, ClosedJaxpr) else program


def equations(program: Jaxpr | ClosedJaxpr) -> Iterator[JaxprEqn]:
    """Those of a program, each followed by those of the programs that it calls."""
    for equation in opened(program).eqns:
        yield equation
        for inner in jax.tree.leaves(equation.params):
            if isinstance(inner, Jaxpr | ClosedJaxpr):
                yield from equations(inner)


def _value_key(value: object) -> Hashable:
    if isinstance(value, jax.Array) and (
        isinstance(value, jax.core.Tracer)
        or jax.numpy.issubdtype(value.dtype, jax.dtypes.extended)
        or not value.is_fully_addressable
    ):
        return Same(value)
    array = np.asarray(value)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()


class _Keys:
    """The keys of programs. One that is called in many places is read once."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._seen: dict[int, int] = {}

    def of(self, program: Jaxpr | ClosedJaxpr) -> Hashable:
        self._number(program)
        return tuple(self._numbers)

    def _parameter(self, value: object) -> Hashable:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return Jaxpr, self._number(value)
        if isinstance(value, tuple | list):
            return tuple(map(self._parameter, value))
        if isinstance(value, np.ndarray | jax.Array):
            return _value_key(value)
        try:
            hash(value)
        except TypeError:
            return Same(value)
        return value

    def _number(self, program: Jaxpr | ClosedJaxpr) -> int:
        if id(program) in self._seen:
            return self._seen[id(program)]
        jaxpr = opened(program)
        places: dict[Var, Hashable] = {
            var: place for place, var in enumerate([*jaxpr.constvars, *jaxpr.invars])
        }

        def operand(atom: Var | Literal) -> Hashable:
            return (atom.aval, _value_key(atom.val)) if isinstance(atom, Literal) else places[atom]

        parts: list[Hashable] = [
            tuple(map(_value_key, getattr(program, "consts", ()))),
            tuple(var.aval for var in places),
        ]
        for place, equation in enumerate(jaxpr.eqns):
            names = ["call_jaxpr"] if equation.primitive.name in _WITH_RULES else equation.params
            parameters = tuple((name, self._parameter(equation.params[name])) for name in names)
            parts.append((equation.primitive, parameters, *map(operand, equation.invars)))
            places.update({var: (place, index) for index, var in enumerate(equation.outvars)})
        parts.append(tuple(map(operand, jaxpr.outvars)))
        self._seen[id(program)] = self._numbers.setdefault(tuple(parts), len(self._numbers))
        return self._seen[id(program)]


def program_key(program: ClosedJaxpr) -> Hashable:
    """Equal for programs with the same operations and constants. Callbacks count by identity."""
    return _Keys().of(program)

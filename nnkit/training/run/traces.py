"""Digests of traced code, by which a checkpoint notices that a function has changed."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path

import jax
import optax
from jax import Array
from jax.extend.core import ClosedJaxpr, Literal, Var

from nnkit.compiler import constants
from nnkit.compiler.jaxprs import equations
from nnkit.training.placement import plain, to_host
from nnkit.training.run.identity import digest


def libraries() -> str:
    """What code traces to is comparable only where the same libraries traced it."""
    return f"JAX {jax.__version__}, optax {optax.__version__}, x64 {jax.enable_x64.value}"


@functools.cache
def _source() -> int:
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return zlib.crc32(b"".join(file.read_bytes() for file in files))


def libraries_and_nnkit() -> str:
    """The same for code that may call nnkit's layers or losses, whose traces change with nnkit."""
    return f"{libraries()}, nnkit {_source():08x}"


def traced(function: Callable[..., object], *arguments: object) -> ClosedJaxpr:
    """The function's program for arguments of these shapes, wherever they are placed."""
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arguments)
    program = jax.make_jaxpr(function)(*shapes)
    constants.refresh(program)
    return program


def operations(program: ClosedJaxpr) -> str:
    """A digest of what a program does, whatever numbers it does it with."""
    names = [equation.primitive.name for equation in equations(program)]
    return digest(sorted(name for name in names if name != "convert_element_type"))


def arithmetic(program: ClosedJaxpr) -> str:
    """A digest of a program's operations, wiring and numbers, the same in every process."""
    places: dict[Var, int] = {}

    def value(array: Array) -> int:
        return zlib.crc32(to_host(plain(array)).tobytes())

    def operand(atom: Var | Literal) -> int:
        return (
            value(atom.val) if isinstance(atom, Literal) else places.setdefault(atom, len(places))
        )

    records: list[object] = list(map(value, program.consts))
    for equation in equations(program):
        numbers = [item for item in jax.tree.leaves(equation.params) if type(item) in (int, float)]
        wiring = list(map(operand, [*equation.invars, *equation.outvars]))
        records.append([equation.primitive.name, numbers, wiring])
    return digest(records)

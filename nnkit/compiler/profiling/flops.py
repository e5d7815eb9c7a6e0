"""Counting the arithmetic of a jaxpr."""

import math
from collections.abc import Iterator

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr

from nnkit.compiler.jaxprs import as_jaxpr, subprograms
from nnkit.functional.arrays import is_floating

# These count once for each element of their largest array.
_ARITHMETIC = """
    abs add add_any atan2 cbrt clamp cos cumprod cumsum div erf erf_inv erfc exp exp2 expm1
    integer_pow log log1p logistic max min mul neg pow reduce_max reduce_min reduce_prod reduce_sum
    reduce_window_max reduce_window_sum rsqrt sin sqrt square sub tan tanh
""".split()


def _flops(equation: JaxprEqn) -> int:
    name, parameters = equation.primitive.name, equation.params
    arrays = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    shapes = [getattr(array, "shape", ()) for array in arrays]
    if name == "dot_general":
        (summed, _), _ = parameters["dimension_numbers"]
        return 2 * math.prod(shapes[-1]) * math.prod(shapes[0][axis] for axis in summed)
    if name == "conv_general_dilated":
        _, kernel, output = shapes
        features = kernel[parameters["dimension_numbers"].rhs_spec[0]]
        spread = math.prod(parameters["lhs_dilation"])  # the zeros in between do not count
        return 2 * math.prod(output) * math.prod(kernel) // max(features * spread, 1)
    if name in _ARITHMETIC and is_floating(getattr(arrays[-1], "dtype", bool)):
        return max(map(math.prod, shapes))
    return 0


def _walk(program: Jaxpr | ClosedJaxpr, platform: str) -> Iterator[tuple[str, int]]:
    for equation in as_jaxpr(program).eqns:
        name = str(equation.source_info.name_stack)
        bodies = subprograms(equation)
        if platforms := equation.params.get("branches_platforms"):
            pairs = zip(bodies, platforms, strict=True)
            bodies = [next(body for body, names in pairs if not names or platform in names)]
        times = equation.params["length"] if equation.primitive.name == "scan" else 1
        for body in bodies:
            for inner, count in _walk(body, platform):
                yield f"{name}/{inner}", count * times
        if count := _flops(equation):
            yield name, count


def count_flops(program: ClosedJaxpr, platform: str) -> Iterator[tuple[str, int]]:
    """The name stack and the FLOPs of each operation that the results need.

    A multiply-add is two. Every branch of a `cond` counts, and the body of a `while_loop` once.
    """
    jaxpr = as_jaxpr(program)
    return _walk(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0], platform)

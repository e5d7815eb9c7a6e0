"""Walks a jaxpr, and gives each equation to its rule."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.typing import ArrayLike

from nnkit.compiler.frames import Arguments, Call, Frame
from nnkit.compiler.jaxprs import opened
from nnkit.errors import BadValueError
from nnkit.export.onnx.builder import Builder, DType, Shape, UnsupportedError, onnx_dtype
from nnkit.export.onnx.tensors import Tensor, cast
from nnkit.functional.arrays import lenient
from nnkit.graph.analysis import Step

_SCOPE = "nnkit_step_"


class Scopes:
    """An observer that marks each traced equation with its layer."""

    def __init__(self) -> None:
        self._steps: list[Step] = []

    def __call__(self, frame: Frame, step: Step, arguments: Arguments, call: Call) -> object:
        self._steps.append(step)
        with jax.named_scope(f"{_SCOPE}{len(self._steps) - 1}"):
            return call(frame, arguments)

    def step_of(self, equation: JaxprEqn) -> Step | None:
        numbers = re.findall(rf"{_SCOPE}(\d+)", str(equation.source_info.name_stack))
        return self._steps[int(numbers[-1])] if numbers else None


class Result(NamedTuple):
    shape: Shape
    dtype: DType


class Operation(NamedTuple):
    """An equation, as a rule sees it."""

    operands: list[Tensor]
    params: Mapping[str, Any]
    results: list[Result]

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    @property
    def dtype(self) -> DType:
        return self.results[0].dtype


# A rule may give its results in any dtype: they are cast to the equation's.
Rule = Callable[["Translator", Operation], Tensor | Sequence[Tensor]]


def _needed(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The equations behind the outputs. That leaves out added losses, hooks and prints."""
    wanted = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}
    equations = []
    for equation in reversed(jaxpr.eqns):
        if not wanted.isdisjoint(equation.outvars):
            equations.append(equation)
            wanted.update(atom for atom in equation.invars if not isinstance(atom, Literal))
    return equations[::-1]


def result_of(atom: Any) -> Result:
    return Result(atom.aval.shape, onnx_dtype(atom.aval.dtype))


class Translator:
    def __init__(self, builder: Builder, rules: Mapping[str, Rule], scopes: Scopes) -> None:
        self.builder = builder
        self._rules = rules
        self._scopes = scopes
        self._step: Step | None = None

    def constant(self, array: ArrayLike, dtype: DType, name: str | None = None) -> Tensor:
        """An array is stored in its own dtype, and a scalar in that in which it is used."""
        if name is None and not jax.numpy.shape(array):
            array = jax.device_get(array)
            return Tensor.of(self.builder.constant(dtype.type(array)))
        return cast(self.builder, Tensor.of(self.builder.constant(array, name)), dtype)

    def _apply(self, equation: JaxprEqn, read: Callable[[Any], Tensor]) -> list[Tensor]:
        name = equation.primitive.name
        if name not in self._rules:
            raise UnsupportedError(f"the JAX operation {name!r}")
        results = [result_of(var) for var in equation.outvars]
        operation = Operation([read(atom) for atom in equation.invars], equation.params, results)
        given = self._rules[name](self, operation)
        tensors = [given] if isinstance(given, Tensor) else given
        pairs = zip(tensors, results, strict=True)
        return [cast(self.builder, tensor, result.dtype) for tensor, result in pairs]

    def _located(self, equation: JaxprEqn, read: Callable[[Any], Tensor]) -> list[Tensor]:
        outer = self._step
        self._step = self._scopes.step_of(equation) or outer
        self.builder.prefix = f"{self._step.name}/" if self._step else ""
        try:
            return self._apply(equation, read)
        except UnsupportedError as error:
            culprit = f"Layer {self._step}" if self._step else "The model"
            raise BadValueError(
                f"{culprit} uses {error}, which nnkit cannot write as ONNX. Compute it from other "
                'operations, or export StableHLO, with a path such as "model.jax".'
            ) from None
        finally:
            self._step = outer

    def run(self, program: Jaxpr | ClosedJaxpr, operands: Sequence[Tensor]) -> list[Tensor]:
        """Add the nodes of a program to the present graph."""
        jaxpr = opened(program)
        constants = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))
        tensors: dict[Var, Tensor] = dict(zip(jaxpr.invars, operands, strict=True))

        def read(atom: Var | Literal) -> Tensor:
            if isinstance(atom, Literal):
                return self.constant(atom.val, result_of(atom).dtype)
            if atom not in tensors:
                tensors[atom] = self.constant(constants[atom], result_of(atom).dtype)
            return tensors[atom]

        for equation in _needed(jaxpr):
            tensors.update(zip(equation.outvars, self._located(equation, read), strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def call(self, function: Callable[..., object], operands: Sequence[Tensor]) -> list[Tensor]:
        """Add the nodes of a function that is written in JAX."""
        shapes = [jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in operands]
        is_wide = any(tensor.dtype.itemsize == 8 for tensor in operands)  # a layer may ask for it
        with lenient(), jax.enable_x64(True) if is_wide else nullcontext():
            program = jax.make_jaxpr(function)(*shapes)
        return self.run(program, operands)

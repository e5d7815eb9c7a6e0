"""Walks a jaxpr, and gives each equation to the rule for its primitive.

A rule takes the translator `g` and the operation `op`, and adds nodes to `g`. Or it is a `jax_rule`:
a JAX function of simpler operations and of `onnx_node`, which is traced and translated in turn.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import onnx_ir as ir
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var
from jax.typing import ArrayLike

from nnkit.compiler.jaxprs import as_jaxpr
from nnkit.compiler.layer_scopes import LayerScopes
from nnkit.errors import BadValueError
from nnkit.export.onnx.builder import (
    Builder,
    DType,
    LazyTensor,
    NoRuleError,
    Shape,
    ValueType,
    compute_dtype,
    dtype_of,
    onnx_dtype,
)
from nnkit.functional.arrays import lenient
from nnkit.graph.graph import Step

# An array; or sizes, which become a vector of int64; or None, for an input that is left out.
NodeInput = Array | Shape | None

_TAKE_ANY_DTYPE = ("Gather", "GatherElements", "Slice", "Tile")
_GIVE_INDICES = ("ArgMax", "ArgMin", "TopK")  # as their last output


def value_type(atom: Any) -> ValueType:
    return ValueType(atom.aval.shape, onnx_dtype(atom.aval.dtype))


class Operation(NamedTuple):
    """A JAX equation as a rule sees it, with its operands translated."""

    operands: list[LazyTensor]
    params: Mapping[str, Any]
    results: list[ValueType]

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    @property
    def dtype(self) -> DType:
        return self.results[0].dtype


# A rule may give its results in any dtype: they are cast to the equation's.
Results = LazyTensor | Sequence[LazyTensor]
Rule = Callable[["Translator", Operation], Results]


def _live_equations(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The equations that the outputs depend on. That leaves out added losses, hooks and prints."""
    wanted = {atom for atom in jaxpr.outvars if not isinstance(atom, Literal)}
    equations = []
    for equation in reversed(jaxpr.eqns):
        if not wanted.isdisjoint(equation.outvars):
            equations.append(equation)
            wanted.update(atom for atom in equation.invars if not isinstance(atom, Literal))
    return equations[::-1]


class Translator(Builder):
    """A builder that also adds whole jaxprs, and names their nodes after their layers."""

    def __init__(self, rules: Mapping[str, Rule], scopes: LayerScopes) -> None:
        super().__init__()
        self._rules = rules
        self._scopes = scopes
        self._step: Step | None = None

    def constant(self, array: ArrayLike, dtype: DType, name: str | None = None) -> LazyTensor:
        """An array is stored in its own dtype, and a scalar in that in which it is used."""
        if name is None and not jax.numpy.shape(array):
            array = jax.device_get(array)
            return LazyTensor.of(self.initializer(dtype.type(array)))
        return self.convert(LazyTensor.of(self.initializer(array, name)), dtype)

    def _apply(self, equation: JaxprEqn, read: Callable[[Any], LazyTensor]) -> list[LazyTensor]:
        name = equation.primitive.name
        outer = self._step
        self._step = self._scopes.step_of(equation) or outer
        self.prefix = f"{self._step.name}/" if self._step else ""
        try:
            if name not in self._rules:
                raise NoRuleError(f"the JAX operation {name!r}")
            types = [value_type(var) for var in equation.outvars]
            op = Operation([read(atom) for atom in equation.invars], equation.params, types)
            results = self._rules[name](self, op)
            tensors = [results] if isinstance(results, LazyTensor) else results
            return [self.convert(x, like.dtype) for x, like in zip(tensors, types, strict=True)]
        except NoRuleError as error:
            culprit = f"Layer {self._step}" if self._step else "The model"
            raise BadValueError(
                f"{culprit} uses {error}, which nnkit cannot write as ONNX. Compute it from other "
                'operations, or export StableHLO, with a path such as "model.jax".'
            ) from None
        finally:
            self._step = outer

    def run(self, program: Jaxpr | ClosedJaxpr, operands: Sequence[LazyTensor]) -> list[LazyTensor]:
        """Add the nodes of a program to the current graph."""
        jaxpr = as_jaxpr(program)
        constants = dict(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))
        tensors: dict[Var, LazyTensor] = dict(zip(jaxpr.invars, operands, strict=True))

        def read(atom: Var | Literal) -> LazyTensor:
            if isinstance(atom, Literal):
                return self.constant(atom.val, value_type(atom).dtype)
            if atom not in tensors:
                tensors[atom] = self.constant(constants[atom], value_type(atom).dtype)
            return tensors[atom]

        for equation in _live_equations(jaxpr):
            tensors.update(zip(equation.outvars, self._apply(equation, read), strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def call(
        self, function: Callable[..., object], operands: Sequence[LazyTensor]
    ) -> list[LazyTensor]:
        """Add the nodes of a function that is written in JAX."""
        shapes = [jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in operands]
        is_wide = any(tensor.dtype.itemsize == 8 for tensor in operands)  # a layer may ask for it
        with lenient(), jax.enable_x64(True) if is_wide else nullcontext():
            program = jax.make_jaxpr(function)(*shapes)
        return self.run(program, operands)


def jax_rule(function: Callable[..., object]) -> Rule:
    """The rule that `function(*operands, **params)` computes."""
    return lambda g, op: g.call(partial(function, **op.params), op.operands)


# An operation that carries its own rule, and exists only in traces that are translated. It has no
# rules for JAX's transformations, since those would have to go into JAX's own tables.
WITH_RULE = Primitive("with_onnx_rule")
WITH_RULE.multiple_results = True
WITH_RULE.def_abstract_eval(lambda *_, rule, types, impl: types)
WITH_RULE.def_impl(lambda *operands, rule, types, impl: impl(*operands))


def onnx_nodes(
    op_type: str,
    inputs: Sequence[NodeInput],
    results: Sequence[jax.ShapeDtypeStruct],
    **attributes: Any,
) -> list[Array]:
    """Within a `jax_rule`, the outputs of one ONNX node."""
    static = {at: given for at, given in enumerate(inputs) if isinstance(given, tuple | None)}

    def rule(g: Translator, op: Operation) -> list[LazyTensor]:
        values = [g.materialize(operand) for operand in op.operands]
        if op_type not in _TAKE_ANY_DTYPE:
            values = [g.cast(value, compute_dtype(dtype_of(value))) for value in values]
        types = [ValueType(result.shape, dtype_of(values[0])) for result in results]
        if op_type in _GIVE_INDICES:
            types[-1] = ValueType(types[-1].shape, np.dtype(np.int64))
        all_inputs: list[ir.Value | None] = list(values)
        for at, sizes in static.items():
            all_inputs.insert(at, None if sizes is None else g.sizes(sizes))
        return [LazyTensor.of(y) for y in g.node(op_type, all_inputs, types, **attributes)]

    arrays = [given for at, given in enumerate(inputs) if at not in static]
    types = tuple(jax.core.ShapedArray(result.shape, result.dtype) for result in results)
    return WITH_RULE.bind(*arrays, rule=rule, types=types, impl=None)


def onnx_node(
    op_type: str, x: Array, *others: NodeInput, shape: Shape | None = None, **attributes: Any
) -> Array:
    """`onnx_nodes` for one output, with the dtype of `x` and by default its shape."""
    like = jax.ShapeDtypeStruct(x.shape if shape is None else shape, x.dtype)
    return onnx_nodes(op_type, [x, *others], [like], **attributes)[0]

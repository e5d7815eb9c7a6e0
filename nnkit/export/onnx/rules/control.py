"""Rules for calls, branches and loops. A subgraph reads the values around it by name."""

from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
import onnx_ir as ir

from nnkit.compiler.jaxprs import opened
from nnkit.export.onnx.builder import (
    LazyTensor,
    NoRuleError,
    dtype_of,
    materialize,
    shape_of,
)
from nnkit.export.onnx.translator import (
    WITH_RULE,
    Operation,
    Rule,
    Translator,
    ValueType,
    value_type,
)


def _inlined(parameter: str) -> Rule:
    return lambda translator, operation: translator.run(
        operation.params[parameter], operation.operands
    )


def _subgraph(
    translator: Translator, inputs: Sequence[ValueType], body: Callable[..., Sequence[LazyTensor]]
) -> ir.Graph:
    """The graph of a branch or of a loop's `body`."""
    builder = translator.builder
    values = [builder.value(*like) for like in inputs]
    graph = ir.Graph(values, [], nodes=[], name="body")
    with builder.within(graph):
        for tensor in body(*map(LazyTensor.of, values)):
            # Each output must be a value of its own, made within the subgraph.
            value = materialize(builder, tensor)
            graph.outputs.append(builder.add("Identity", [value], shape_of(value), dtype_of(value)))
    return graph


def _control_node(
    translator: Translator,
    name: str,
    operands: Sequence[LazyTensor | None],
    results: Sequence[ValueType],
    **attributes: object,
) -> list[LazyTensor]:
    builder = translator.builder
    inputs = [None if operand is None else materialize(builder, operand) for operand in operands]
    outputs = [builder.value(*like) for like in results]
    builder.node(name, inputs, outputs, **attributes)
    return [LazyTensor.of(output) for output in outputs]


def _cond(translator: Translator, operation: Operation) -> list[LazyTensor]:
    index, *operands = operation.operands
    branches = operation.params["branches"]
    if platforms := operation.params.get("branches_platforms"):
        for_cpu = [at for at, names in enumerate(platforms) if names is None or "cpu" in names]
        if not for_cpu:
            raise NoRuleError("code for accelerators alone")
        return translator.run(branches[for_cpu[-1]], operands)

    def from_branch(number: int) -> list[LazyTensor]:
        run = partial(translator.run, branches[number], operands)
        if number == len(branches) - 1:
            return run()
        is_taken = translator.call(lambda index: index <= number, [index])
        taken = _subgraph(translator, [], run)
        later = _subgraph(translator, [], partial(from_branch, number + 1))
        return _control_node(
            translator, "If", is_taken, operation.results, then_branch=taken, else_branch=later
        )

    return from_branch(0)


def _scan(translator: Translator, operation: Operation) -> list[LazyTensor]:
    # Versions of JAX differ in how they list the operands. What is scanned has one more axis.
    program = operation.params["jaxpr"]
    jaxpr = opened(program)
    inputs = [value_type(var) for var in jaxpr.invars]
    ends = zip(operation.results, jaxpr.outvars, strict=True)
    carried = sum(result == value_type(atom) for result, atom in ends)
    starts = zip(operation.operands, inputs, strict=True)
    unscanned = sum(operand.shape == like.shape for operand, like in starts)
    constants = operation.operands[: unscanned - carried]
    operands = operation.operands[len(constants) :]
    inputs = inputs[len(constants) :]
    count = len(inputs)
    if count == carried:  # ONNX's Scan takes its length from what it scans
        operands += translator.call(lambda: jnp.zeros(operation.params["length"], np.int32), [])
        inputs.append(ValueType((), np.dtype(np.int32)))

    def body(*values: LazyTensor) -> list[LazyTensor]:
        return translator.run(program, [*constants, *values[:count]])

    scanned = len(inputs) - carried
    directions = {}
    if operation.params["reverse"]:
        directions["scan_input_directions"] = [1] * scanned
        if stacked := len(operation.results) - carried:
            directions["scan_output_directions"] = [1] * stacked
    graph = _subgraph(translator, inputs, body)
    results = operation.results
    return _control_node(
        translator, "Scan", operands, results, body=graph, num_scan_inputs=scanned, **directions
    )


def _while(translator: Translator, operation: Operation) -> list[LazyTensor]:
    params = operation.params
    tested = params["cond_nconsts"]
    constant = tested + params["body_nconsts"]
    start = operation.operands[constant:]

    def continues(state: Sequence[LazyTensor]) -> LazyTensor:
        (condition,) = translator.run(params["cond_jaxpr"], [*operation.operands[:tested], *state])
        if condition.shape:
            raise NoRuleError("a while loop under vmap")
        return condition

    def body(iteration: LazyTensor, condition: LazyTensor, *state: LazyTensor) -> list[LazyTensor]:
        after = translator.run(params["body_jaxpr"], [*operation.operands[tested:constant], *state])
        return [continues(after), *after]

    counters = [ValueType((), np.dtype(np.int64)), ValueType((), np.dtype(bool))]
    graph = _subgraph(translator, [*counters, *operation.results], body)
    operands = [None, continues(start), *start]
    return _control_node(translator, "Loop", operands, operation.results, body=graph)


RULES: dict[str, Rule] = {
    "checkpoint": _inlined("jaxpr"),
    "closed_call": _inlined("call_jaxpr"),
    "cond": _cond,
    "custom_jvp_call": _inlined("call_jaxpr"),
    "custom_vjp_call": _inlined("call_jaxpr"),
    "custom_vmap_call": _inlined("call"),
    "eval_jaxpr": _inlined("call_jaxpr"),
    "jit": _inlined("jaxpr"),
    "platform_index": lambda translator, operation: translator.constant(0, operation.dtype),
    "remat2": _inlined("jaxpr"),
    "scan": _scan,
    "while": _while,
    WITH_RULE.name: lambda translator, operation: operation.params["rule"](translator, operation),
}

"""Rules for calls, branches and loops. A subgraph reads the values around it by name."""

from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
import onnx_ir as ir

from nnkit.compiler.jaxprs import as_jaxpr
from nnkit.export.onnx.builder import LazyTensor, NoRuleError, ValueType
from nnkit.export.onnx.translator import WITH_RULE, Operation, Rule, Translator, value_type

# For each primitive that only calls a jaxpr, the parameter that holds it.
_CALLS = {
    **dict.fromkeys(["checkpoint", "jit", "remat2"], "jaxpr"),
    **dict.fromkeys(
        ["closed_call", "custom_jvp_call", "custom_vjp_call", "eval_jaxpr"], "call_jaxpr"
    ),
    "custom_vmap_call": "call",
}


def _inline(parameter: str, g: Translator, op: Operation) -> list[LazyTensor]:
    return g.run(op.params[parameter], op.operands)


def _subgraph(
    g: Translator, inputs: Sequence[ValueType], body: Callable[..., Sequence[LazyTensor]]
) -> ir.Graph:
    """The graph of a branch or of a loop's `body`."""
    values = [g.value(*like) for like in inputs]
    graph = ir.Graph(values, [], nodes=[], name="body")
    with g.within(graph):
        for tensor in body(*map(LazyTensor.of, values)):
            # Each output must be a value of its own, made within the subgraph.
            graph.outputs.append(g.add("Identity", [g.materialize(tensor)], tensor.shape))
    return graph


def _cond(g: Translator, op: Operation) -> list[LazyTensor]:
    index, *operands = op.operands
    branches = op.params["branches"]
    if platforms := op.params.get("branches_platforms"):
        for_cpu = [at for at, names in enumerate(platforms) if names is None or "cpu" in names]
        if not for_cpu:
            raise NoRuleError("code for accelerators alone")
        return g.run(branches[for_cpu[-1]], operands)

    def from_branch(number: int) -> list[LazyTensor]:
        run = partial(g.run, branches[number], operands)
        if number == len(branches) - 1:
            return run()
        (is_taken,) = g.call(lambda index: index <= number, [index])
        taken = _subgraph(g, [], run)
        later = _subgraph(g, [], partial(from_branch, number + 1))
        inputs = [g.materialize(is_taken)]
        outputs = g.node("If", inputs, op.results, then_branch=taken, else_branch=later)
        return list(map(LazyTensor.of, outputs))

    return from_branch(0)


def _scan(g: Translator, op: Operation) -> list[LazyTensor]:
    # Versions of JAX differ in how they list the operands. What is scanned has one more axis.
    program = op.params["jaxpr"]
    jaxpr = as_jaxpr(program)
    inputs = [value_type(var) for var in jaxpr.invars]
    ends = zip(op.results, jaxpr.outvars, strict=True)
    carried = sum(result == value_type(atom) for result, atom in ends)
    starts = zip(op.operands, inputs, strict=True)
    unscanned = sum(operand.shape == like.shape for operand, like in starts)
    constants = op.operands[: unscanned - carried]
    operands = op.operands[len(constants) :]
    inputs = inputs[len(constants) :]
    count = len(inputs)
    if count == carried:  # ONNX's Scan takes its length from what it scans
        operands += g.call(lambda: jnp.zeros(op.params["length"], np.int32), [])
        inputs.append(ValueType((), np.dtype(np.int32)))

    def body(*values: LazyTensor) -> list[LazyTensor]:
        return g.run(program, [*constants, *values[:count]])

    scanned = len(inputs) - carried
    directions = {}
    if op.params["reverse"]:
        directions["scan_input_directions"] = [1] * scanned
        if stacked := len(op.results) - carried:
            directions["scan_output_directions"] = [1] * stacked
    graph = _subgraph(g, inputs, body)
    values = list(map(g.materialize, operands))
    outputs = g.node("Scan", values, op.results, body=graph, num_scan_inputs=scanned, **directions)
    return list(map(LazyTensor.of, outputs))


def _while(g: Translator, op: Operation) -> list[LazyTensor]:
    params = op.params
    tested = params["cond_nconsts"]
    constant = tested + params["body_nconsts"]
    start = op.operands[constant:]

    def continues(state: Sequence[LazyTensor]) -> LazyTensor:
        (condition,) = g.run(params["cond_jaxpr"], [*op.operands[:tested], *state])
        if condition.shape:
            raise NoRuleError("a while loop under vmap")
        return condition

    def body(iteration: LazyTensor, condition: LazyTensor, *state: LazyTensor) -> list[LazyTensor]:
        after = g.run(params["body_jaxpr"], [*op.operands[tested:constant], *state])
        return [continues(after), *after]

    counters = [ValueType((), np.dtype(np.int64)), ValueType((), np.dtype(bool))]
    graph = _subgraph(g, [*counters, *op.results], body)
    inputs = [None, *map(g.materialize, [continues(start), *start])]
    return list(map(LazyTensor.of, g.node("Loop", inputs, op.results, body=graph)))


RULES: dict[str, Rule] = {
    **{name: partial(_inline, parameter) for name, parameter in _CALLS.items()},
    "cond": _cond,
    "platform_index": lambda g, op: g.constant(0, op.dtype),
    "scan": _scan,
    "while": _while,
    WITH_RULE.name: lambda g, op: op.params["rule"](g, op),
}

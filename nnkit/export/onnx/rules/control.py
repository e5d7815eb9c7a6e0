"""Calls, branches and loops. A subgraph reads the values around it by name."""

from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
import onnx_ir as ir

from nnkit.compiler.jaxprs import opened
from nnkit.export.onnx.builder import UnsupportedError, dtype_of, shape_of
from nnkit.export.onnx.tensors import Tensor, whole
from nnkit.export.onnx.translator import Operation, Result, Rule, Translator, result_of


def _inlined(parameter: str) -> Rule:
    return lambda translator, operation: translator.run(
        operation.params[parameter], operation.operands
    )


def _subgraph(
    translator: Translator, inputs: Sequence[Result], body: Callable[..., Sequence[Tensor]]
) -> ir.Graph:
    builder = translator.builder
    values = [builder.value(*like) for like in inputs]
    graph = ir.Graph(values, [], nodes=[], name="body")
    with builder.within(graph):
        for tensor in body(*map(Tensor.of, values)):
            # Each output must be a value of its own, made within the subgraph.
            value = whole(builder, tensor)
            graph.outputs.append(builder.add("Identity", [value], shape_of(value), dtype_of(value)))
    return graph


def _with_subgraphs(
    translator: Translator,
    name: str,
    operands: Sequence[Tensor | None],
    results: Sequence[Result],
    **attributes: object,
) -> list[Tensor]:
    builder = translator.builder
    inputs = [None if operand is None else whole(builder, operand) for operand in operands]
    outputs = [builder.value(*like) for like in results]
    builder.node(name, inputs, outputs, **attributes)
    return [Tensor.of(output) for output in outputs]


def _cond(translator: Translator, operation: Operation) -> list[Tensor]:
    index, *operands = operation.operands
    branches = operation.params["branches"]
    if platforms := operation.params.get("branches_platforms"):
        general = [at for at, names in enumerate(platforms) if names is None or "cpu" in names]
        if not general:
            raise UnsupportedError("code for accelerators alone")
        return translator.run(branches[general[-1]], operands)

    def from_branch(number: int) -> list[Tensor]:
        run = partial(translator.run, branches[number], operands)
        if number == len(branches) - 1:
            return run()
        is_taken = translator.call(lambda index: index <= number, [index])
        taken = _subgraph(translator, [], run)
        later = _subgraph(translator, [], partial(from_branch, number + 1))
        return _with_subgraphs(
            translator, "If", is_taken, operation.results, then_branch=taken, else_branch=later
        )

    return from_branch(0)


def _scan(translator: Translator, operation: Operation) -> list[Tensor]:
    # Versions of JAX differ in how they list the operands. What is scanned has one more axis.
    program = operation.params["jaxpr"]
    jaxpr = opened(program)
    inputs = [result_of(var) for var in jaxpr.invars]
    ends = zip(operation.results, jaxpr.outvars, strict=True)
    carried = sum(result == result_of(atom) for result, atom in ends)
    starts = zip(operation.operands, inputs, strict=True)
    unscanned = sum(operand.shape == like.shape for operand, like in starts)
    constants = operation.operands[: unscanned - carried]
    operands = operation.operands[len(constants) :]
    inputs = inputs[len(constants) :]
    count = len(inputs)
    if count == carried:  # ONNX's Scan takes its length from what it scans
        operands += translator.call(lambda: jnp.zeros(operation.params["length"], np.int32), [])
        inputs.append(Result((), np.dtype(np.int32)))

    def body(*values: Tensor) -> list[Tensor]:
        return translator.run(program, [*constants, *values[:count]])

    scanned = len(inputs) - carried
    directions = {}
    if operation.params["reverse"]:
        directions["scan_input_directions"] = [1] * scanned
        if stacked := len(operation.results) - carried:
            directions["scan_output_directions"] = [1] * stacked
    graph = _subgraph(translator, inputs, body)
    results = operation.results
    return _with_subgraphs(
        translator, "Scan", operands, results, body=graph, num_scan_inputs=scanned, **directions
    )


def _while(translator: Translator, operation: Operation) -> list[Tensor]:
    params = operation.params
    tested = params["cond_nconsts"]
    constant = tested + params["body_nconsts"]
    start = operation.operands[constant:]

    def goes_on(state: Sequence[Tensor]) -> Tensor:
        (verdict,) = translator.run(params["cond_jaxpr"], [*operation.operands[:tested], *state])
        if verdict.shape:
            raise UnsupportedError("a while loop under vmap")
        return verdict

    def body(turn: Tensor, verdict: Tensor, *state: Tensor) -> list[Tensor]:
        after = translator.run(params["body_jaxpr"], [*operation.operands[tested:constant], *state])
        return [goes_on(after), *after]

    counters = [Result((), np.dtype(np.int64)), Result((), np.dtype(bool))]
    graph = _subgraph(translator, [*counters, *operation.results], body)
    operands = [None, goes_on(start), *start]
    return _with_subgraphs(translator, "Loop", operands, operation.results, body=graph)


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
}

"""`nn.RNN`, `nn.GRU` and `nn.LSTM`: a layer for each of their layers and directions."""

from collections.abc import Callable, Sequence
from functools import partial

from nnkit.graph.nodes import Layer, Node
from nnkit.interop.dataflow import operator_name
from nnkit.interop.marks import Leaf, UnsupportedError, helping, marked
from nnkit.interop.operations import FLOAT
from nnkit.interop.rules.calls import Call, Value, leaf_of, rule, with_batch_on
from nnkit.interop.rules.shapes import selected, stacked
from nnkit.interop.tensors import Tensor, as_tensor
from nnkit.layers.arithmetic import concatenate
from nnkit.layers.dropout import dropout
from nnkit.layers.recurrent import gru, lstm, recurrent_with_two_biases, rnn

_MAKERS: dict[str, Callable[..., Layer]] = {
    "lstm": lstm,
    "gru": gru,
    "rnn_tanh": rnn,
    "rnn_relu": partial(rnn, activation="relu"),
}
_BACKWARD = (slice(None), slice(None, None, -1))


def _leaves(weights: Sequence[Value]) -> dict[str, Leaf]:
    given = [leaf_of(weight, range(len(weight.shape))[::-1]) for weight in weights]
    names = ("input_kernel", "recurrent_kernel", "bias", "recurrent_bias")
    leaves = {name: leaf for name, leaf in zip(names, given, strict=False) if leaf}
    if len(leaves) < len(weights):
        raise UnsupportedError("whose weights are computed")
    return leaves


@rule("recurrent")
def _recurrent(
    call: Call,
    value: Value,
    states: Sequence[Value],
    weights: Sequence[Value],
    has_biases: bool,
    layers: int,
    rate: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
    cell: str,
) -> list[Tensor | None]:
    order = (0, 1, 2) if batch_first else (1, 0, 2)
    x = with_batch_on(order[0], value).ordered(order)
    directions = 1 + bidirectional
    count = 4 if has_biases else 2
    if len(weights) != layers * directions * count:
        raise UnsupportedError("with proj_size")
    _, batch, units = states[0].shape
    rate = call.rate("dropout_p", rate)
    from_zeros = all(
        state.op == "call_function" and operator_name(state) == "zeros" and len(state.users) == 1
        for state in call.node.args[1]
    )
    with_state = any(call.needs(1 + part) for part in range(len(states)))
    finals: list[list[Node]] = []

    def run(x: Node, number: int, backward: bool) -> Node:
        index = number * directions + backward
        named = {}
        with helping():
            x = x[_BACKWARD] if backward else x
            if not from_zeros:
                parts = tuple(selected(as_tensor(state), 0, index).plain() for state in states)
                named["initial_state"] = parts if cell == "lstm" else parts[0]
        name = f"l{number}" + "_reverse" * backward
        if has_biases and cell != "gru":
            layer = recurrent_with_two_biases(cell, units, return_state=with_state, name=name)
        else:
            layer = _MAKERS[cell](units, return_state=with_state, use_bias=has_biases, name=name)
        y = call.weighted(layer, _leaves(weights[index * count :][:count]), x, **named)
        with helping():
            if with_state:
                state = y[1]
                finals.append([state[0], state[1]] if cell == "lstm" else [state])
                y = y[0]
            return y[_BACKWARD] if backward else y

    for number in range(layers):
        if number and rate:
            x = dropout(rate)(x)
        outputs = [run(x, number, bool(backward)) for backward in range(directions)]
        x = concatenate(outputs) if bidirectional else outputs[0]

    def final(part: int) -> Tensor | None:
        rows = [Tensor(nodes[part], (0, 1), (batch, units), FLOAT) for nodes in finals]
        with marked(is_helper=True):
            return stacked(rows, 0, tuple(states[part].shape)) if rows else None

    return [call.result(x, order), *map(final, range(len(states)))]

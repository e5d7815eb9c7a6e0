"""The rule for `nn.RNN`, `nn.GRU` and `nn.LSTM`: a layer for each of their layers and directions."""

from collections.abc import Callable, Sequence
from functools import partial

from nnkit.graph.nodes import Layer, Node
from nnkit.interop.assembly import Leaf, auxiliary
from nnkit.interop.fx_nodes import TranslationError, operator_name
from nnkit.interop.operations import FLOAT
from nnkit.interop.proxies import Proxy, Value, as_leaf, as_proxy
from nnkit.interop.rules.call import Call, rule, with_batch_on
from nnkit.interop.rules.shapes import select, stack
from nnkit.layers.arithmetic import concatenate
from nnkit.layers.dropout import dropout
from nnkit.layers.recurrent import gru, lstm, recurrent_with_two_biases, rnn

_BUILDERS: dict[str, Callable[..., Layer]] = {
    "lstm": lstm,
    "gru": gru,
    "rnn_tanh": rnn,
    "rnn_relu": partial(rnn, activation="relu"),
}
_REVERSED = (slice(None), slice(None, None, -1))


def _leaves(weights: Sequence[Value]) -> dict[str, Leaf]:
    given = [as_leaf(weight, range(len(weight.shape))[::-1]) for weight in weights]
    names = ("input_kernel", "recurrent_kernel", "bias", "recurrent_bias")
    leaves = {name: leaf for name, leaf in zip(names, given, strict=False) if leaf}
    if len(leaves) < len(weights):
        raise TranslationError("whose weights are computed")
    return leaves


@rule("recurrent")
def _recurrent(call: Call, cell: str, value: Value, states: list[Value]) -> list[Proxy | None]:
    weights, has_biases, layers = (call.arguments[n] for n in ("weights", "has_biases", "layers"))
    order = (0, 1, 2) if call.arguments["batch_first"] else (1, 0, 2)
    x = with_batch_on(order[0], value).to_node(order)
    directions = 1 + call.arguments["bidirectional"]
    count = 4 if has_biases else 2
    if len(weights) != layers * directions * count:
        raise TranslationError("with proj_size")
    _, batch, units = states[0].shape
    from_zeros = all(operator_name(n) == "zeros" and len(n.users) == 1 for n in call.node.args[2])
    with_state = any(call.is_used(1 + part) for part in range(len(states)))
    finals: list[list[Node]] = []

    def run(x: Node, number: int, backward: bool) -> Node:
        index = number * directions + backward
        named = {}
        with auxiliary():
            x = x[_REVERSED] if backward else x
            if not from_zeros:
                parts = tuple(select(as_proxy(state), 0, index).to_node() for state in states)
                named["initial_state"] = parts if cell == "lstm" else parts[0]
        name = f"l{number}" + "_reverse" * backward
        if has_biases and cell != "gru":
            layer = recurrent_with_two_biases(cell, units, return_state=with_state, name=name)
        else:
            layer = _BUILDERS[cell](units, return_state=with_state, use_bias=has_biases, name=name)
        y = call.apply(layer, _leaves(weights[index * count :][:count]), x, **named)
        with auxiliary():
            if with_state:
                y, state = y[0], y[1]
                finals.append([state[0], state[1]] if cell == "lstm" else [state])
            return y[_REVERSED] if backward else y

    for number in range(layers):
        if number and call.dropout_rate():
            x = dropout(call.dropout_rate())(x)
        outputs = [run(x, number, bool(backward)) for backward in range(directions)]
        x = concatenate(outputs) if directions > 1 else outputs[0]

    def final(part: int) -> Proxy | None:
        rows = [Proxy(nodes[part], (0, 1), (batch, units), FLOAT) for nodes in finals]
        with auxiliary():
            return stack(rows, 0, tuple(states[part].shape)) if rows else None

    return [call.result(x, order), *map(final, range(len(states)))]

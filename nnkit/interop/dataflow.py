"""A traced program as operations that can be found again in its trace in the other mode."""

import hashlib
import operator
from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

from nnkit.graph.traversal import postorder
from nnkit.interop.aliases import is_in_place
from nnkit.interop.tensors import BATCH, to_numpy
from nnkit.interop.torch_api import ExportedProgram, FxGraphModule, FxNode, torch
from nnkit.interop.tracing import Caller, caller_of

Settings = dict[str, Any]

_MODAL = ("train", "training", "dropout_p", "momentum")  # the arguments that the rules follow


def operator_name(node: FxNode) -> str:
    """`add` for `aten.add.Tensor`; for what is no call, nothing."""
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def named_arguments(node: FxNode) -> Settings:
    """Those of an operation of PyTorch's, with their defaults, in the order of its schema."""
    declared = node.target._schema.arguments
    defaults = {argument.name: argument.default_value for argument in declared}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def is_dropout(node: FxNode) -> bool:
    return operator_name(node).rstrip("_").endswith("dropout")


def _gives_tensors(node: FxNode) -> bool:
    traced = node.meta.get("val")
    return torch.is_tensor(traced) or isinstance(traced, tuple | list)


def _counts(node: FxNode) -> bool:
    """Whether it adds to a counter, as of a batch norm's batches."""
    if operator_name(node) != "add_":
        return False
    return not (node.meta["val"].ndim or node.meta["val"].is_floating_point())


class Key(NamedTuple):
    """What an operation has in common with itself in the other mode."""

    caller: Caller
    what: Hashable
    count: int  # type: ignore[assignment]


class Dataflow:
    """The operations that reach an output or write somewhere, in the order in which they run."""

    def __init__(self, program: ExportedProgram) -> None:
        self._links: dict[FxNode, FxNode] = {}  # from what only passes a value on, to its source
        self._gradients: dict[FxNode, bool] = {}  # whether each node runs with them
        self.outputs = self._read(program.graph_module, True)
        specs = program.graph_signature.input_specs
        self._inputs: dict[str, Hashable] = {spec.arg.name: spec.target for spec in specs}
        for spec in specs:
            if "lifted_tensor" in (spec.target or ""):  # made in `forward`, and only numbered
                array = to_numpy(program.constants[spec.target])
                self._inputs[spec.arg.name] = array.shape, hashlib.sha256(array.tobytes()).digest()
        self.writes = [node for node in self._gradients if is_in_place(node) and not _counts(node)]
        live = set(postorder(map(self.source, [*self.outputs, *self.writes]), self.sources))
        self.keys: dict[FxNode, Key] = {}
        counts: Counter[Hashable] = Counter()
        for node in self._gradients:
            if node in live and hasattr(node.target, "_schema") and _gives_tensors(node):
                caller, what = caller_of(node)._replace(call=""), self._what(node)
                counts[caller, what] += 1
                self.keys[node] = Key(caller, what, counts[caller, what])
        self.operations = {key: node for node, key in self.keys.items()}

    def _read(self, graph_module: FxGraphModule, has_gradients: bool) -> list[FxNode]:
        """Note a graph's nodes, with those of its blocks such as `no_grad`, and give its results."""
        *nodes, output = graph_module.graph.nodes
        for node in nodes:
            name = operator_name(node)
            if name in ("alias", "contiguous"):
                self._links[node] = node.args[0]
            elif name.startswith("wrap_with_"):
                start = [getattr(part, "op", "") for part in node.args].index("get_attr")
                block = getattr(graph_module, node.args[start].target)
                given = block.graph.find_nodes(op="placeholder")
                self._links.update(zip(given, node.args[start + 1 :], strict=True))
                results = self._read(block, node.args[0] if "grad" in name else has_gradients)
                self._links.update({pick: results[pick.args[1]] for pick in node.users})
            else:
                self._gradients[node] = has_gradients
        return list(output.args[0] or ())

    def _what(self, node: FxNode) -> Hashable:
        arguments = {} if is_dropout(node) else named_arguments(node)
        fixed = [value for name, value in arguments.items() if name not in _MODAL]
        return (
            node.target,
            self._gradients[node],
            repr(torch.fx.node.map_arg(fixed, lambda _: None)),
        )

    def source(self, node: FxNode) -> FxNode:
        """The node that made this one's value."""
        while node in self._links:
            node = self._links[node]
        return node

    def arguments(self, node: FxNode) -> list[FxNode]:
        """With repeats, unlike `all_input_nodes`."""
        found: list[FxNode] = []
        torch.fx.node.map_arg((node.args, node.kwargs), found.append)
        return found

    def sources(self, node: FxNode) -> list[FxNode]:
        """Those whose values it reads. A size is the same whichever tensor tells it."""
        return [self.source(part) for part in self.arguments(node) if _gives_tensors(part)]

    def identity(self, node: FxNode) -> Hashable:
        """Equal for the nodes of two traces that stand for one value."""
        node = self.source(node)
        if node in self.keys:
            return self.keys[node]
        if node.target is operator.getitem:
            return self.identity(node.args[0]), node.args[1]
        if node.op == "placeholder":
            return self._inputs[node.name] or node.name
        expression = getattr(getattr(node.meta.get("val"), "node", None), "expr", None)
        if expression is None:
            return node.target
        return expression.subs(dict.fromkeys(expression.free_symbols, BATCH))

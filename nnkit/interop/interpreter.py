"""Running a traced program on nodes.

What depends on no input and no parameter is left to PyTorch to compute. An operation without a rule
is taken apart by PyTorch's own decomposition. One that still fails matters only if an output needs it.
"""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax

from nnkit.errors import BadValueError
from nnkit.graph.scopes import only_within
from nnkit.interop.aliases import Aliases, is_in_place
from nnkit.interop.dataflow import Settings, named_arguments, operator_name
from nnkit.interop.examples import BATCH_FIRST
from nnkit.interop.integers import in_64_bits
from nnkit.interop.marks import Mark, UnsupportedError, helping
from nnkit.interop.modes import Guard, Training
from nnkit.interop.rules import RULES, unviewed
from nnkit.interop.rules.calls import BatchAxisError, Call, Shared, sizes_of
from nnkit.interop.tensors import Tensor, computed, is_batched
from nnkit.interop.torch_api import FxGraphModule, FxNode, torch
from nnkit.interop.tracing import Caller, caller_of, is_users, silenced
from nnkit.interop.training_layers import training_guard
from nnkit.layers.shapes import stop_gradient

_DEEPEST = 8  # decompositions within each other


@dataclass(frozen=True)
class Failure:
    """The value of an operation that has no translation, and of all that depends on it."""

    reason: Exception
    node: FxNode

    def error(self) -> BadValueError:
        lines = re.findall(r'File "(.*?)", line (\d+)', self.node.meta.get("stack_trace") or "")
        lines = [(file, number) for file, number in lines if is_users(file)]
        place = f"{caller_of(self.node)}" + (f", at {':'.join(lines[-1])}" if lines else "")
        if isinstance(self.reason, BatchAxisError):
            return BadValueError(f"In {place}, {self.reason}. {BATCH_FIRST}")
        detail = f" {self.reason}" if str(self.reason) else ""
        if not isinstance(self.reason, UnsupportedError):
            detail = f" ({type(self.reason).__name__}: {self.reason})"
        return BadValueError(
            f"Cannot import the operation {operator_name(self.node)!r}{detail}, in {place}. Write "
            "that module with other operations, or import the parts around it and join them in nnkit."
        )


def _leaves(value: object) -> list[Any]:
    return jax.tree.leaves(value)


def _is_fixed(value: object) -> bool:
    return not any(isinstance(leaf, Tensor) or is_batched(leaf) for leaf in _leaves(value))


def _is_random(node: FxNode) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _substituted(value: Any, values: Mapping[FxNode, object]) -> Any:
    """Arguments in plain containers, with a value in place of each node."""
    if isinstance(value, Mapping):
        return {key: _substituted(part, values) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [_substituted(part, values) for part in value]
    return values[value] if isinstance(value, torch.fx.Node) else value


def _stand_in(traced: Any) -> object:
    """A traced value with `BATCH` for the batch size, which a decomposition would otherwise fix."""
    if not torch.is_tensor(traced):
        return sizes_of(traced)
    return torch.empty(sizes_of(traced.shape), dtype=traced.dtype)


def _decomposed(node: FxNode) -> FxGraphModule:
    """The operation as a graph of simpler ones, which takes the node's inputs."""
    sources = node.all_input_nodes

    def apply(*arguments: object) -> object:
        values = dict(zip(sources, arguments, strict=True))
        return node.target(*_substituted(node.args, values), **_substituted(node.kwargs, values))

    table = torch._decomp.decomposition_table
    known = {node.target: table[node.target]} if node.target in table else {}
    try:
        with silenced(), torch._subclasses.FakeTensorMode(), torch.no_grad():
            fakes = [_stand_in(source.meta["val"]) for source in sources]
            parts = torch.fx.experimental.proxy_tensor.make_fx(apply, known)(*fakes)
    except Exception as error:  # a decomposition may refuse in any way
        raise UnsupportedError from error
    if any(part.target is node.target for part in parts.graph.nodes):
        raise UnsupportedError
    return parts


def guarded(value: Any, guard: Guard | None) -> Any:
    """A value, with a guard after each of its tensors that no layer is yet to hold as a weight."""

    def one(x: object) -> object:
        if guard is None or not isinstance(x, Tensor) or x.parameter:
            return x
        with helping():
            layer = training_guard(**guard._asdict(), name="training_guard")
            return replace(x.holding(layer(x.node)), exact=x.exact)

    return jax.tree.map(one, value) if guard else value


def _straight_through(x: object, original: object) -> object:
    """`x`, whose gradient goes to `original`, or nowhere."""
    if not isinstance(x, Tensor):
        return x
    if isinstance(original, Tensor):
        return x.holding(computed("straight_through", x.node, original.ordered(x.order)))
    return replace(x.holding(stop_gradient()(x.node)), exact=x.exact)


class Interpreter:
    """Runs one graph: the program, a block within it, or the decomposition of an operation."""

    def __init__(
        self,
        shared: Shared,
        training: Training,
        within: Caller | None = None,
        depth: int = 0,
    ) -> None:
        self._shared = shared
        self._training = training
        self._within = within
        self._depth = depth
        self._values: dict[FxNode, Any] = {}
        self._aliases = Aliases(self._values, self._value, self._unviewed)

    def run(self, graph_module: FxGraphModule, arguments: Sequence[object]) -> Any:
        *nodes, output = graph_module.graph.nodes
        placeholders = [node for node in nodes if node.op == "placeholder"]
        self._values.update(
            zip(placeholders, map(self._guarded, placeholders, arguments), strict=True)
        )
        for node in nodes:
            if node.op == "get_attr":
                self._values[node] = getattr(graph_module, node.target)
            elif node.op == "call_function":
                self._aliases.note(node)
                self._values[node] = self._guarded(node, self._value(node))
                if is_in_place(node):
                    self._write(node)
        return _substituted(output.args[0], self._values)

    def _guarded(self, node: FxNode, value: object) -> object:
        with self._marked(node):
            return guarded(value, self._training.guards.get(node))

    def _write(self, node: FxNode) -> None:
        owner = self._aliases.lineage(node)[-1]
        value = self._values[owner]
        is_held = id(value) in self._shared.buffers or getattr(value, "parameter", None)
        if is_held and owner.op == "placeholder":
            reason = UnsupportedError("that changes a parameter or a buffer in eval mode")
            raise Failure(reason, node).error()
        if node.kwargs.get("out") is not None:
            raise Failure(UnsupportedError("with out="), node).error()
        if not torch.is_tensor(self._values[node]):  # PyTorch has written a fixed tensor itself
            with self._marked(node):
                self._aliases.spread(node)

    def _marked(self, node: FxNode) -> Any:
        caller = self._within or caller_of(node)
        return only_within(Mark(path=caller.path, call=caller.call))

    def _failure(self, sources: Sequence[FxNode]) -> Failure | None:
        values = _leaves([self._values[source] for source in sources])
        return next((value for value in values if isinstance(value, Failure)), None)

    def _value(self, node: FxNode) -> object:
        if failure := self._failure(node.all_input_nodes):
            return failure
        try:
            with self._marked(node):
                return self._translated(node)
        except Exception as reason:  # a rule may also meet arguments that it was not written for
            return Failure(reason, node)

    def _unviewed(self, node: FxNode) -> object:
        if failure := self._failure([node, node.args[0]]):
            return failure
        try:
            return unviewed(node, self._values[node], *_substituted(node.args, self._values))
        except UnsupportedError as reason:
            return Failure(reason, node)

    def _translated(self, node: FxNode) -> object:
        args = _substituted(node.args, self._values)
        traced = node.meta.get("val")
        if node.target is operator.getitem:
            if args[0][args[1]] is None:  # a result that its rule found no need for
                raise UnsupportedError
            return args[0][args[1]]
        if operator_name(node).startswith("wrap_with_"):
            return self._block(node, args)
        if not any(map(torch.is_tensor, _leaves(traced))):
            return sizes_of(traced)
        if not hasattr(node.target, "_schema"):
            raise UnsupportedError("(control flow)")
        named = _substituted(node.kwargs, self._values)
        if _is_fixed([args, named]) and not _is_random(node) and node.target.namespace == "aten":
            return node.target(*args, **named)
        name = operator_name(node).strip("_")
        if name not in RULES and _is_random(node):
            raise UnsupportedError("that draws random numbers in eval mode")
        arguments = _substituted(named_arguments(node), self._values)
        call = Call(node, self._values, self._training.settings.get(node), self._shared)
        return in_64_bits(call, arguments, partial(self._by_rule, call))

    def _by_rule(self, call: Call, arguments: Settings) -> object:
        node, name = call.node, call.name
        try:
            if name not in RULES:
                raise UnsupportedError
            return RULES[name](call, arguments)
        except BatchAxisError:
            raise
        except UnsupportedError as reason:
            # A decomposition would take the batch's stand-in for a plain number.
            if (
                self._depth == _DEEPEST
                or _is_random(node)
                or any(map(is_batched, arguments.values()))
            ):
                raise
            try:
                parts = _decomposed(node)
            except UnsupportedError:
                raise reason from None
            inner = Interpreter(
                self._shared, Training(), self._within or caller_of(node), self._depth + 1
            )
            result = inner.run(parts, [self._values[source] for source in node.all_input_nodes])
            if any(isinstance(leaf, Failure) for leaf in _leaves(result)):
                raise
            return result

    def _block(self, node: FxNode, args: list[Any]) -> object:
        """What ran under `torch.no_grad` or `torch.autocast`."""
        start = next(at for at, part in enumerate(args) if isinstance(part, torch.nn.Module))
        inner = Interpreter(self._shared, self._training, self._within, self._depth)
        graph = args[start].graph
        results = inner.run(args[start], args[start + 1 :])
        is_stopped = operator_name(node) == "wrap_with_set_grad_enabled" and not args[0]
        sources = dict(zip(graph.nodes, node.args[start + 1 :], strict=False))
        for given, source in sources.items():
            old, new = self._values[source], inner._values[given]
            if new is not old:  # it was written to, and keeps its gradient
                self._values[source] = _straight_through(new, old) if is_stopped else new
                self._aliases.spread(source)

        def result(end: FxNode, x: object) -> object:
            if (given := inner._aliases.original(end)) in sources:
                return self._values[sources[given]]
            return _straight_through(x, None) if is_stopped else x

        return list(map(result, graph.output_node().args[0] or (), results or ()))

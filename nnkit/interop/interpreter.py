"""Running a traced graph on proxies, which builds the model's nodes.

PyTorch itself computes what depends on no input and no parameter. Every other operation goes to its
rule, or else through PyTorch's decomposition. One that still fails matters only if an output needs it.
"""

import operator
import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from typing import Any

import jax

from nnkit.errors import BadValueError
from nnkit.graph.scopes import in_scope
from nnkit.interop import fx_nodes
from nnkit.interop.assembly import Origin, auxiliary
from nnkit.interop.example import BATCH_FIRST
from nnkit.interop.fx_nodes import TranslationError, is_batched, is_in_place, operator_name
from nnkit.interop.isolation import silenced
from nnkit.interop.operations import training_guard
from nnkit.interop.proxies import Proxy, op
from nnkit.interop.rules.call import RULES, BatchAxisError, Call, Translation
from nnkit.interop.rules.integers import translate_in_64_bits
from nnkit.interop.rules.shapes import write_back
from nnkit.interop.torch_api import FxGraphModule, FxNode, schema, torch, trace_decomposed
from nnkit.interop.training_mode import TrainingGuard
from nnkit.layers.shapes import stop_gradient

_MAX_DEPTH = 8  # of decompositions within each other
_MAY_RETURN_SELF = ("contiguous", "to", "type_as")


@dataclass(frozen=True)
class Failure:
    """The value of an operation that has no translation, and of all that depends on it."""

    reason: Exception
    node: FxNode

    def error(self) -> BadValueError:
        frames = re.findall(r'File "(.*?)", line (\d+)', self.node.meta.get("stack_trace") or "")
        lines = [f", at {file}:{number}" for file, number in frames if fx_nodes.is_user_file(file)]
        place = f"{fx_nodes.caller_of(self.node)}{lines[-1] if lines else ''}"
        if isinstance(self.reason, BatchAxisError):
            return BadValueError(f"In {place}, {self.reason}. {BATCH_FIRST}")
        detail = f" {self.reason}".rstrip()
        if not isinstance(self.reason, TranslationError):
            detail = f" ({type(self.reason).__name__}: {self.reason})"
        return BadValueError(
            f"Cannot import the operation {operator_name(self.node)!r}{detail}, in {place}. Write "
            "that module with other operations, or import the parts around it and join them in nnkit."
        )


def _failure_in(values: object) -> Failure | None:
    return next((leaf for leaf in jax.tree.leaves(values) if isinstance(leaf, Failure)), None)


def _is_random(node: FxNode) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _storages(node: FxNode) -> set[Hashable]:
    tensors = filter(torch.is_tensor, jax.tree.leaves(node.meta.get("val")))
    return {torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage()) for x in tensors}


def _substitute(value: Any, values: Mapping[FxNode, object]) -> Any:
    """Arguments in plain containers, with a value in place of each node."""
    if isinstance(value, Mapping):
        return {key: _substitute(part, values) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [_substitute(part, values) for part in value]
    return values[value] if isinstance(value, torch.fx.Node) else value


def _decompose(node: FxNode) -> FxGraphModule | None:
    """The operation as a graph of simpler ones that takes the node's inputs, if PyTorch has one."""

    def fake(source: FxNode) -> object:
        """With `BATCH` for the batch size, which a decomposition would otherwise fix."""
        if torch.is_tensor(traced := source.meta["val"]):
            return torch.empty(fx_nodes.sizes_of(traced.shape), dtype=traced.dtype)
        return fx_nodes.sizes_of(traced)

    def run(*arguments: object) -> object:
        values = dict(zip(node.all_input_nodes, arguments, strict=True))
        return node.target(*_substitute(node.args, values), **_substitute(node.kwargs, values))

    with suppress(Exception), silenced():  # a decomposition may refuse in any way
        parts = trace_decomposed(node.target, run, lambda: [*map(fake, node.all_input_nodes)])
        return None if any(part.target is node.target for part in parts.graph.nodes) else parts
    return None


def guarded(value: Any, guard: TrainingGuard | None) -> Any:
    """A value with a `training_guard` after each proxy, but for parameters: layers hold those."""

    def one(x: object) -> object:
        if guard is None or not isinstance(x, Proxy) or x.parameter:
            return x
        with auxiliary():
            layer = training_guard(**guard._asdict(), name="training_guard")
            return replace(x.map(layer), int64=x.int64)

    return jax.tree.map(one, value) if guard else value


def _with_gradient_to(original: object, x: object) -> object:
    """`x`, whose gradient goes to `original` if that is a proxy, and otherwise nowhere."""
    if not isinstance(x, Proxy):
        return x
    if isinstance(original, Proxy):
        return x.with_node(op("straight_through", x.node, original.to_node(x.order)))
    return replace(x.map(stop_gradient()), int64=x.int64)


class Interpreter:
    """Runs one graph: the program, a block within it, or the decomposition of an operation."""

    def __init__(self, translation: Translation, decomposed: Sequence[FxNode] = ()) -> None:
        self._translation = translation
        self._decomposed = decomposed  # the operations that this graph is part of, outermost first
        self.values: dict[FxNode, Any] = {}
        self._bases: dict[FxNode, FxNode] = {}  # from a view to the tensor whose memory it shares
        self._views: dict[FxNode, list[FxNode]] = {}  # from the owner of memory to all its views

    def run(self, graph_module: FxGraphModule, arguments: Sequence[object]) -> Any:
        *nodes, output = graph_module.graph.nodes
        inputs = iter(arguments)
        for node in nodes:
            if node.op == "get_attr":
                self.values[node] = getattr(graph_module, node.target)
                continue
            self._note_view(node)
            value = next(inputs) if node.op == "placeholder" else self._value(node)
            with self._origin(node):
                self.values[node] = guarded(value, self._translation.training.guards.get(node))
                if is_in_place(node):
                    self._write(node)
        return _substitute(output.args[0], self.values)

    def _origin(self, node: FxNode) -> AbstractContextManager[None]:
        caller = fx_nodes.caller_of([*self._decomposed, node][0])
        return in_scope(Origin(path=caller.path, call=caller.call))

    def _value(self, node: FxNode) -> object:
        if failure := _failure_in([self.values[source] for source in node.all_input_nodes]):
            return failure
        try:
            with self._origin(node):
                return self._translate(node)
        except Exception as reason:  # a rule may also meet arguments that it was not written for
            return Failure(reason, node)

    def _translate(self, node: FxNode) -> object:
        args, named = _substitute((node.args, node.kwargs), self.values)
        if node.target is operator.getitem:
            if args[0][args[1]] is None:  # a result that its rule found no need for
                raise TranslationError
            return args[0][args[1]]
        if operator_name(node).startswith("wrap_with_"):
            return self._run_block(node, args)
        if not any(map(torch.is_tensor, jax.tree.leaves(node.meta.get("val")))):
            return fx_nodes.sizes_of(node.meta.get("val"))
        if not schema(node):
            raise TranslationError("(control flow)")
        varies = any(isinstance(x, Proxy) or is_batched(x) for x in jax.tree.leaves([args, named]))
        if not varies and not _is_random(node) and node.target.namespace == "aten":
            return node.target(*args, **named)
        if operator_name(node) not in RULES and _is_random(node):
            raise TranslationError("that draws random numbers in eval mode")
        arguments = _substitute(fx_nodes.named_arguments(node), self.values)
        call = Call(node, arguments, self.values, self._translation)
        return translate_in_64_bits(call, self._by_rule)

    def _by_rule(self, call: Call) -> object:
        """The result of the call's rule, or else that of its decomposition."""
        node = call.node
        try:
            if call.name not in RULES:
                raise TranslationError
            return RULES[call.name](call)
        except BatchAxisError:
            raise
        except TranslationError:
            # A decomposition would take `BATCH` for a plain number.
            is_unfit = _is_random(node) or any(map(is_batched, call.arguments.values()))
            if is_unfit or len(self._decomposed) == _MAX_DEPTH or not (parts := _decompose(node)):
                raise
            inner = Interpreter(self._translation, [*self._decomposed, node])
            result = inner.run(parts, [self.values[source] for source in node.all_input_nodes])
            if _failure_in(result):
                raise
            return result

    def _run_block(self, node: FxNode, args: list[Any]) -> object:
        """Run the subgraph of a `torch.no_grad` or `torch.autocast` block."""
        start = next(at for at, part in enumerate(args) if isinstance(part, torch.nn.Module))
        block, inner = args[start], Interpreter(self._translation, self._decomposed)
        results = inner.run(block, args[start + 1 :])
        is_no_grad = operator_name(node) == "wrap_with_set_grad_enabled" and not args[0]
        sources = dict(zip(block.graph.nodes, node.args[start + 1 :], strict=False))
        for given, source in sources.items():
            old, new = self.values[source], inner.values[given]
            if new is not old:  # it was written to, and keeps its gradient
                self.values[source] = _with_gradient_to(old, new) if is_no_grad else new
                self._update_aliases(source)

        def result(end: FxNode, x: object) -> object:
            for link in inner.base_chain(end):  # back to the first name of the same tensor
                if not is_in_place(link) and operator_name(link) not in _MAY_RETURN_SELF:
                    break
            if link in sources:
                return self.values[sources[link]]
            return _with_gradient_to(None, x) if is_no_grad else x

        return list(map(result, block.graph.output_node().args[0] or (), results or ()))

    def base_chain(self, node: FxNode) -> list[FxNode]:
        """The node, its base, and so on to the one that owns the memory."""
        chain = [node]
        while chain[-1] in self._bases:
            chain.append(self._bases[chain[-1]])
        return chain

    def _note_view(self, node: FxNode) -> None:
        base = node.args[0] if node.args else None
        is_copy = operator_name(node) == "lift_fresh_copy"  # though its trace shares memory
        if isinstance(base, torch.fx.Node) and not is_copy and _storages(node) & _storages(base):
            self._bases[node] = base
            self._views.setdefault(self.base_chain(node)[-1], []).append(node)

    def _write(self, node: FxNode) -> None:
        """Follow an operation in place."""
        owner = self.base_chain(node)[-1]
        value = self.values[owner]
        is_state = id(value) in self._translation.buffers or getattr(value, "parameter", None)
        if is_state and owner.op == "placeholder":
            reason = TranslationError("that changes a parameter or a buffer in eval mode")
            raise Failure(reason, node).error()
        if node.kwargs.get("out") is not None:
            raise Failure(TranslationError("with out="), node).error()
        if not torch.is_tensor(self.values[node]):  # PyTorch has written to a constant itself
            self._update_aliases(node)

    def _update_aliases(self, written: FxNode) -> None:
        """A write to a view changes its base, and so every other view of that."""
        chain = self.base_chain(written)
        for view in chain[:-1]:
            self.values[self._bases[view]] = self._new_base(view)
        for view in self._views.get(chain[-1], ()):
            if view not in chain:
                base = self.values[self._bases[view]]
                self.values[view] = base if is_in_place(view) else self._value(view)

    def _new_base(self, view: FxNode) -> object:
        value, args = self.values[view], _substitute(view.args, self.values)
        if is_in_place(view):
            return value
        try:
            return _failure_in([value, args[0]]) or write_back(view, value, *args)
        except TranslationError as reason:
            return Failure(reason, view)

"""What a module does in training, found by matching its traces in the two modes.

The model is the trace in eval mode. It takes dropout rates and the like from the trace in training
mode. Any other difference becomes a `training_guard` layer, which raises when the model trains.
"""

import hashlib
import operator
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from nnkit.errors import BadValueError
from nnkit.graph.traversal import postorder
from nnkit.interop import fx_nodes, torch_api
from nnkit.interop.example import Example
from nnkit.interop.fx_nodes import Arguments, Caller, is_in_place, named_arguments, operator_name
from nnkit.interop.isolation import Copies
from nnkit.interop.proxies import to_numpy
from nnkit.interop.torch_api import ExportedProgram, FxGraphModule, FxNode, torch
from nnkit.interop.tracing import Trace, trace

_MAY_DIFFER = ("train", "training", "dropout_p", "momentum")  # the rules follow these arguments
_REWRITE = "Take that code out of the module, and import it again."


class TrainingGuard(NamedTuple):
    """The options of a `training_guard` layer."""

    reason: str
    of_gradient: bool = False


class TrainingMode(NamedTuple):
    """How the nodes of the trace in eval mode train."""

    arguments: dict[FxNode, Arguments]  # each operation's arguments in training
    guards: dict[FxNode | None, TrainingGuard]  # each goes after its node; None is for the outputs


def hook_guard(subject: str) -> TrainingGuard:
    return TrainingGuard(
        f"a hook changes the gradient of {subject}. Remove the hook before the import, and change "
        "gradients with an optax transformation or nk.elementwise.",
        of_gradient=True,
    )


def _other_operations(caller: Caller) -> TrainingGuard:
    return TrainingGuard(
        f"in training, {caller} runs other operations than in eval mode, beside dropout and batch "
        "statistics. Put that module alone in eval mode, or take the operations out of it."
    )


def _is_dropout(node: FxNode) -> bool:
    return operator_name(node).endswith("dropout")


def _gives_tensors(node: FxNode) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor | tuple | list)


def _is_write(node: FxNode) -> bool:
    """Whether it works in place, other than by adding to a counter like `num_batches_tracked`."""
    if not is_in_place(node) or operator_name(node) != "add":
        return is_in_place(node)
    return bool(node.meta["val"].ndim) or node.meta["val"].is_floating_point()


def _operands(node: FxNode) -> list[FxNode]:
    """The nodes among its arguments, with repeats, unlike `all_input_nodes`."""
    found: list[FxNode] = []
    torch.fx.node.map_arg((node.args, node.kwargs), found.append)
    return found


class _Key(NamedTuple):
    """What identifies an operation in the traces of both modes."""

    caller: Caller
    signature: Hashable  # the operator, whether it has gradients, and its fixed arguments
    number: int  # among the caller's operations with that signature


class Dataflow:
    """A program's operations that reach an output or write to a tensor, each with its key."""

    def __init__(self, program: ExportedProgram) -> None:
        self._forwards: dict[FxNode, FxNode] = {}  # from what only passes a value on, to its source
        self._has_gradients: dict[FxNode, bool] = {}  # for all other nodes, in the order they run
        self.end = program.graph.output_node()
        self.outputs = self._read(program.graph_module, True)
        specs = program.graph_signature.input_specs
        self._inputs: dict[str, Hashable] = {spec.arg.name: spec.target for spec in specs}
        for spec in specs:
            if "lifted_tensor" in (spec.target or ""):  # made in `forward`, and only numbered
                array = to_numpy(program.constants[spec.target])
                self._inputs[spec.arg.name] = array.shape, hashlib.sha256(array.tobytes()).digest()
        self.writes = list(filter(_is_write, self._has_gradients))
        live = set(postorder(map(self.source, [*self.outputs, *self.writes]), self.sources))
        self.keys: dict[FxNode, _Key] = {}
        counts: Counter[Hashable] = Counter()
        for node, has_gradients in self._has_gradients.items():
            if node in live and torch_api.schema(node) and _gives_tensors(node):
                arguments = {} if _is_dropout(node) else named_arguments(node)
                fixed = [value for name, value in arguments.items() if name not in _MAY_DIFFER]
                options = repr(torch.fx.node.map_arg(fixed, lambda operand: None))
                signature = node.target, has_gradients, options
                caller = fx_nodes.caller_of(node)._replace(call="")
                counts[caller, signature] += 1
                self.keys[node] = _Key(caller, signature, counts[caller, signature])
        self.operations: dict[Hashable, FxNode] = {key: node for node, key in self.keys.items()}

    def _read(self, graph_module: FxGraphModule, has_gradients: bool) -> list[FxNode]:
        """Note a graph's nodes, with those of its blocks such as `no_grad`. Return its results."""
        *nodes, output = graph_module.graph.nodes
        for node in nodes:
            name = operator_name(node)
            if name in ("alias", "contiguous"):
                self._forwards[node] = node.args[0]
            elif name.startswith("wrap_with_"):
                start = [getattr(part, "op", "") for part in node.args].index("get_attr")
                block = getattr(graph_module, node.args[start].target)
                given = block.graph.find_nodes(op="placeholder")
                self._forwards.update(zip(given, node.args[start + 1 :], strict=True))
                results = self._read(block, node.args[0] if "grad" in name else has_gradients)
                self._forwards.update({pick: results[pick.args[1]] for pick in node.users})
            else:
                self._has_gradients[node] = has_gradients
        return list(output.args[0] or ())

    def source(self, node: FxNode) -> FxNode:
        """The node that made this one's value."""
        while node in self._forwards:
            node = self._forwards[node]
        return node

    def sources(self, node: FxNode) -> list[FxNode]:
        """The nodes whose values it reads. A size is the same whichever tensor tells it."""
        return [self.source(part) for part in _operands(node) if _gives_tensors(part)]

    def identity(self, node: FxNode) -> Hashable:
        """Equal for the nodes of two traces that stand for one value."""
        node = self.source(node)
        if node in self.keys:
            return self.keys[node]
        if node.target is operator.getitem:
            return self.identity(node.args[0]), node.args[1]
        if node.op == "placeholder":
            return self._inputs[node.name] or node.name
        if (expression := torch_api.sympy_expression(node.meta.get("val"))) is None:
            return node.target
        return expression.subs(dict.fromkeys(expression.free_symbols, fx_nodes.BATCH))


def _match(in_eval: Dataflow, in_training: Dataflow) -> TrainingMode:
    """Pair the operations of the two modes. Dropout that only training has joins the eval trace."""
    mode = TrainingMode({}, {})
    added: dict[FxNode, FxNode] = {}  # for such dropout, its node in the eval trace

    def is_same(reader: FxNode, ours: FxNode, theirs: FxNode) -> bool:
        """Whether an operand in eval mode is the one in training, or becomes so with dropout."""
        if in_eval.identity(ours) == in_training.identity(theirs):
            return True
        theirs = in_training.source(theirs)
        if (
            not _is_dropout(theirs)
            or theirs in in_training.writes
            or in_training.keys[theirs] in in_eval.operations
            or _operands(reader).count(ours) > 1
            or in_eval.identity(ours) != in_training.identity(theirs.args[0])
        ):
            return False
        if theirs not in added:
            with reader.graph.inserting_before(reader):
                added[theirs] = reader.graph.call_function(theirs.target, (ours, 0.0, False))
            added[theirs].meta = theirs.meta
            mode.arguments[added[theirs]] = named_arguments(theirs)
        if added[theirs].graph is not reader.graph:
            return False
        reader.replace_input_with(ours, added[theirs])
        return True

    def reads_the_same(node: FxNode, twin: FxNode) -> bool:
        ours, theirs = _operands(node), _operands(twin)
        pairs = zip(ours, theirs, strict=True)
        return len(ours) == len(theirs) and all(is_same(node, *pair) for pair in pairs)

    def blame(twin: FxNode | None, default: Caller) -> TrainingGuard:
        """Name the caller of an operation that `twin` reads in training only, if there is one."""
        keys = map(in_training.keys.get, in_training.sources(twin) if twin else ())
        extra = (key.caller for key in keys if key and key not in in_eval.operations)
        return _other_operations(next(extra, default))

    for node, key in in_eval.keys.items():
        if (twin := in_training.operations.get(key)) is not None:
            mode.arguments[node] = named_arguments(twin)
        if twin is None or not reads_the_same(node, twin):
            mode.guards[node] = blame(twin, key.caller)
    for node, key in in_training.keys.items():
        if node in in_training.writes and key not in in_eval.operations:
            mode.guards.setdefault(_last_in(key.caller, in_eval), _other_operations(key.caller))
    if len(in_eval.outputs) != len(in_training.outputs):
        reason = "in training it has other outputs, such as those of an auxiliary head."
        mode.guards[None] = TrainingGuard(f"{reason} {_REWRITE}")
    elif not reads_the_same(in_eval.end, in_training.end):
        mode.guards[None] = blame(in_training.end, Caller())
    return mode


def _last_in(caller: Caller, flow: Dataflow) -> FxNode | None:
    """The last operation of a module or of its submodules."""
    size = len(caller.path)
    inside = [node for node, key in flow.keys.items() if key.caller.path[:size] == caller.path]
    return inside[-1] if inside else None


def training_mode(example: Example, copies: Copies, in_eval: Trace) -> TrainingMode:
    """Trace the module in training mode, and compare. This may add dropout to `in_eval`."""

    def on_inputs(reason: str) -> dict[FxNode | None, TrainingGuard]:
        """Guards for what may concern any layer."""
        inputs = in_eval.program.graph.find_nodes(op="placeholder")[-len(example.tensors) :]
        return dict.fromkeys(inputs, TrainingGuard(f"{reason} {_REWRITE}"))

    try:
        traced = trace(example, copies, training=True)
    except (BadValueError, TypeError) as error:
        return TrainingMode({}, on_inputs(f"its training mode cannot be traced. {error}"))
    eval_flow, training_flow = Dataflow(in_eval.program), Dataflow(traced.program)
    arguments, guards = _match(eval_flow, training_flow)
    for (caller, name), old in traced.changed.items():
        if (caller, name) not in in_eval.changed or not torch.is_tensor(old):
            reason = f"in training, {caller} changes its attribute {name!r}. {_REWRITE}"
            guards.setdefault(_last_in(caller, eval_flow), TrainingGuard(reason))
    guards = {
        eval_flow.operations.get(training_flow.identity(node)): hook_guard(f"a value in {caller}")
        for node, caller in traced.hooked.items()
    } | guards
    if traced.draws:
        guards |= on_inputs(
            "it draws random numbers from Python's or NumPy's generator, unless another thread "
            "did so during the import."
        )
    if sizes := sorted(traced.branch_sizes - in_eval.branch_sizes):
        guards |= on_inputs(f"in training it has a branch for a batch of {sizes[0]}.")
    return TrainingMode(arguments, guards)

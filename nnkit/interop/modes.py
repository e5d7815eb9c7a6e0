"""What a module does in training. The model is its trace in eval mode, with these differences."""

from dataclasses import dataclass, field
from typing import NamedTuple

from nnkit.errors import BadValueError
from nnkit.interop.dataflow import Dataflow, Settings, is_dropout, named_arguments
from nnkit.interop.examples import Example
from nnkit.interop.torch_api import FxNode, Module, torch
from nnkit.interop.tracing import Caller, Trace, trace

_REWRITE = "Take that code out of the module, and import it again."


class Guard(NamedTuple):
    """The options of a `training_guard`."""

    reason: str
    of_gradient: bool = False


@dataclass
class Training:
    settings: dict[FxNode, Settings] = field(default_factory=dict)  # each operation's arguments
    guards: dict[FxNode | None, Guard] = field(default_factory=dict)  # None is for the outputs


def hook_guard(subject: str) -> Guard:
    return Guard(
        f"a hook changes the gradient of {subject}. Remove the hook before the import, and change "
        "gradients with an optax transformation or nk.elementwise.",
        of_gradient=True,
    )


def _other_operations(caller: Caller) -> Guard:
    return Guard(
        f"in training, {caller} runs other operations than in eval mode, beside dropout and batch "
        "statistics. Put that module alone in eval mode, or take the operations out of it."
    )


class _Comparison:
    """Pairs the operations of the two modes. Dropout that only training has joins the eval trace."""

    def __init__(self, in_eval: Dataflow, in_training: Dataflow) -> None:
        self._eval = in_eval
        self._train = in_training
        self._dropouts: dict[FxNode, FxNode] = {}
        self.training = Training()

    def _is_same(self, reader: FxNode, ours: FxNode, theirs: FxNode) -> bool:
        """Whether a node's argument in eval mode is, or can be made, the one in training."""
        if self._eval.identity(ours) == self._train.identity(theirs):
            return True
        theirs = self._train.source(theirs)
        if not self._is_extra_dropout(theirs) or self._eval.arguments(reader).count(ours) > 1:
            return False
        if self._eval.identity(ours) != self._train.identity(theirs.args[0]):
            return False
        if theirs not in self._dropouts:
            with reader.graph.inserting_before(reader):
                added = reader.graph.call_function(theirs.target, (ours, 0.0, False))
            added.meta = theirs.meta
            self._dropouts[theirs] = added
            self.training.settings[added] = named_arguments(theirs)
        if self._dropouts[theirs].graph is not reader.graph:
            return False
        reader.replace_input_with(ours, self._dropouts[theirs])
        return True

    def _is_extra_dropout(self, node: FxNode) -> bool:
        is_pure = is_dropout(node) and node not in self._train.writes
        return is_pure and self._train.keys[node] not in self._eval.operations

    def _reads_the_same(self, ours: FxNode, theirs: FxNode) -> bool:
        arguments = self._eval.arguments(ours), self._train.arguments(theirs)
        pairs = zip(*arguments, strict=True)
        return len(arguments[0]) == len(arguments[1]) and all(
            self._is_same(ours, *p) for p in pairs
        )

    def guard_module(self, caller: Caller, guard: Guard) -> None:
        """Put a guard after the last operation of a module."""
        size = len(caller.path)
        inside = [
            node for node, key in self._eval.keys.items() if key.caller.path[:size] == caller.path
        ]
        self.training.guards.setdefault(inside[-1] if inside else None, guard)

    def run(self, ends: tuple[FxNode, FxNode]) -> None:
        for key, node in self._eval.operations.items():
            twin = self._train.operations.get(key)
            if twin is not None:
                self.training.settings[node] = named_arguments(twin)
            if twin is None or not self._reads_the_same(node, twin):
                self.training.guards[node] = _other_operations(self._culprit(twin) or key.caller)
        for node, key in self._train.keys.items():
            if node in self._train.writes and key not in self._eval.operations:
                self.guard_module(key.caller, _other_operations(key.caller))
        if len(self._eval.outputs) != len(self._train.outputs):
            reason = "in training it has other outputs, such as those of an auxiliary head."
            self.training.guards[None] = Guard(f"{reason} {_REWRITE}")
        elif not self._reads_the_same(*ends):
            root = Caller((), "", "Module")
            self.training.guards[None] = _other_operations(self._culprit(ends[1]) or root)

    def _culprit(self, reader: FxNode | None) -> Caller | None:
        """The caller of an operation that a node reads in training only."""
        keys = map(self._train.keys.get, self._train.sources(reader) if reader else ())
        return next((key.caller for key in keys if key and key not in self._eval.operations), None)


def _everywhere(in_eval: Trace, reason: str) -> dict[FxNode | None, Guard]:
    """Guards on the inputs, for what may concern any layer."""
    names = in_eval.program.graph_signature.user_inputs
    inputs = in_eval.program.graph.find_nodes(op="placeholder")
    return {node: Guard(f"{reason} {_REWRITE}") for node in inputs if node.name in names}


def _hook_guards(traced: Trace, flow: Dataflow, in_eval: Dataflow) -> dict[FxNode | None, Guard]:
    """Each on the value of the eval trace that the hook is on, if it has that value."""
    return {
        in_eval.operations.get(flow.identity(node)): hook_guard(f"a value in {caller}")  # type: ignore[call-overload]
        for node, caller in traced.hooked.items()
    }


def in_training(module: Module, example: Example, in_eval: Trace) -> Training:
    """How the trace in eval mode is to train. This may add dropout to it."""
    try:
        traced = trace(module, example, training=True)
    except (BadValueError, TypeError) as error:
        return Training({}, _everywhere(in_eval, f"its training mode cannot be traced. {error}"))
    flows = Dataflow(in_eval.program), Dataflow(traced.program)
    comparison = _Comparison(*flows)
    comparison.run((in_eval.program.graph.output_node(), traced.program.graph.output_node()))
    for caller, name in traced.changed:
        reason = f"in training, {caller} changes its attribute {name!r}. {_REWRITE}"
        if (caller, name) not in in_eval.changed or not torch.is_tensor(
            traced.changed[caller, name]
        ):
            comparison.guard_module(caller, Guard(reason))
    guards = _hook_guards(traced, flows[1], flows[0]) | comparison.training.guards
    if traced.draws:
        guards |= _everywhere(
            in_eval, "it draws random numbers from Python's or NumPy's generator."
        )
    if sizes := sorted(traced.odd_sizes - in_eval.odd_sizes):
        guards |= _everywhere(in_eval, f"in training it has a branch for a batch of {sizes[0]}.")
    return Training(comparison.training.settings, guards)

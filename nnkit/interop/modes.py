"""What a module does in training. The model is its trace in eval mode, with these settings added."""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

from nnkit.errors import BadValueError, warn
from nnkit.interop.examples import Example
from nnkit.interop.torch_api import FxGraphModule, FxNode, Module, torch
from nnkit.interop.tracing import Caller, Trace, caller_of, trace

Settings = dict[str, Any]

_MODAL = ("train", "training", "dropout_p", "momentum")  # the arguments that the rules follow


def operator_name(node: FxNode) -> str:
    """`add` for `aten.add.Tensor`."""
    return str(node.target.__name__).partition(".")[0]


def named_arguments(node: FxNode) -> Settings:
    """Those of an operation of PyTorch's, with their defaults, in the order of its schema."""
    declared = node.target._schema.arguments
    defaults = {argument.name: argument.default_value for argument in declared}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def _is_bookkeeping(node: FxNode) -> bool:
    """Whether it only moves memory, gives no tensor, or counts a batch norm's batches."""
    if operator_name(node) == "contiguous":
        return True
    traced = node.meta.get("val")
    if torch.is_tensor(traced):
        return operator_name(node) == "add_" and not (traced.ndim or traced.is_floating_point())
    return not isinstance(traced, tuple | list)


def _operations(root: FxGraphModule) -> Iterator[FxNode]:
    for graph_module in root.modules():
        for node in graph_module.graph.nodes if hasattr(graph_module, "graph") else ():
            if hasattr(node.target, "_schema") and not _is_bookkeeping(node):
                yield node


def _by_identity(traced: Trace) -> dict[tuple[Caller, Hashable, int], FxNode]:
    """Each operation under what it has in common with itself in the other mode."""
    counts: Counter[Hashable] = Counter()
    nodes: dict[tuple[Caller, Hashable, int], FxNode] = {}
    for node in _operations(traced.program.graph_module):
        arguments = named_arguments(node)
        is_dropout = "dropout" in operator_name(node)
        fixed = [arguments[name] for name in arguments if name not in _MODAL and not is_dropout]
        what = node.target, repr(torch.fx.node.map_arg(fixed, lambda _: None))
        caller = caller_of(node)._replace(call="")
        counts[caller, what] += 1
        nodes[caller, what, counts[caller, what]] = node
    return nodes


def training_settings(module: Module, example: Example, in_eval: Trace) -> dict[FxNode, Settings]:
    """The arguments that each operation has in training. Warns of any other difference."""
    try:
        training = _by_identity(trace(module, example, training=True))
    except (BadValueError, TypeError) as error:
        warn(
            "The module cannot be traced in training mode, so the model may lack what it does only "
            f"there, such as dropout of attention weights. {error}"
        )
        return {}
    evaluating = _by_identity(in_eval)
    differing = [key for key in training | evaluating if (key in training) != (key in evaluating)]
    if differing:
        callers = list(dict.fromkeys(str(caller) for caller, *_ in differing))
        more = f" and {len(callers) - 1} more" if callers[1:] else ""
        warn(
            f"In training, {callers[0]}{more} would run other operations than in eval mode. The "
            "model runs those of eval mode, with dropout and batch statistics added in training."
        )
    shared = evaluating.keys() & training.keys()
    return {evaluating[key]: named_arguments(training[key]) for key in shared}

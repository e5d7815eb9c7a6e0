"""`from_torch`: a PyTorch module as a model and its state.

It traces the module in both modes (`tracing`, `training_mode`), runs the trace on proxies to build
nodes (`interpreter`, `rules/`), names them (`assembly`), and checks the result (`comparison`).
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax

from nnkit.compiler.state import ModelState
from nnkit.errors import BadTypeError, BadValueError, import_extra
from nnkit.graph.nodes import Model, Node
from nnkit.graph.primitives import input
from nnkit.graph.scopes import in_scope
from nnkit.graph.traversal import postorder
from nnkit.interop import torch_api
from nnkit.interop.assembly import Origin, TorchParameter, assemble
from nnkit.interop.comparison import compare
from nnkit.interop.custom_ops import hook_factors
from nnkit.interop.example import BATCH_FIRST, Example
from nnkit.interop.fx_nodes import BATCH, Path, operator_name, path_of
from nnkit.interop.interpreter import Failure, Interpreter, guarded
from nnkit.interop.isolation import IMPORT_LOCK, private_attributes
from nnkit.interop.operations import FLOAT
from nnkit.interop.proxies import Proxy, as_proxy, dtype_of, op, to_numpy
from nnkit.interop.rules.call import Translation
from nnkit.interop.rules.integers import TOO_WIDE, may_overflow
from nnkit.interop.torch_api import ExportedProgram, FxNode, TorchTensor, torch
from nnkit.interop.tracing import Trace, trace
from nnkit.interop.training_mode import TrainingGuard, TrainingMode, hook_guard, training_mode
from nnkit.layers.linear import parameter

_NEED_PARAMETERS = ("bilinear", "multi_head_attention", "recurrent")  # they take no computed weight


def _input(name: str, example: TorchTensor) -> Proxy:
    dtype = dtype_of(example)
    node = input(name, (None, *example.shape[1:]), None if dtype == FLOAT else dtype)
    return Proxy(node, tuple(range(example.ndim)), (BATCH, *example.shape[1:]), dtype)


def _parameter(tensor: TorchTensor, uses: Mapping[Path, FxNode], training: TrainingMode) -> Proxy:
    """A parameter. A hook that scales or masks its gradient is followed; any other gets a guard."""
    source = TorchParameter(tuple(uses), to_numpy(tensor), tensor.requires_grad)
    path, order = source.paths[0], tuple(range(tensor.ndim))
    leaves = {"value": source.leaf(order)}
    with in_scope(Origin(path=path[:-1], is_parameter=True, leaves=leaves)):
        node = parameter(source.value.shape, name=path[-1])
    x = Proxy(node, order, source.value.shape, FLOAT, source)
    hooks, has_late_hooks = torch_api.parameter_hooks(tensor)
    if not (hooks or has_late_hooks):
        return x
    factors = None if has_late_hooks else hook_factors(hooks, torch.ones_like(tensor))
    if factors is not None and (factors == 1).all():
        return x
    readers = [reader for use in uses.values() for reader in use.users]
    if factors is None or any(operator_name(reader) in _NEED_PARAMETERS for reader in readers):
        training.guards.update(dict.fromkeys(readers, hook_guard(repr(".".join(path)))))
        return x
    with in_scope(Origin(path=path[:-1], is_auxiliary=True)):
        return x.with_node(op("scale_gradient", x.node, as_proxy(factors).node))


def _state_arguments(program: ExportedProgram, training: TrainingMode) -> list[object]:
    """The parameters, buffers and constants that the program takes before its inputs."""
    tensors: Mapping[str, TorchTensor] = {**program.state_dict, **program.constants}
    names = [spec.target for spec in program.graph_signature.input_specs if spec.target]
    uses: dict[int, dict[Path, FxNode]] = defaultdict(dict)
    for name, node in zip(names, program.graph.nodes, strict=False):
        uses[id(tensors[name])][path_of(name)] = node
    values: dict[int, object] = {}
    for key, x in {id(tensors[name]): tensors[name] for name in names}.items():
        is_weight = isinstance(x, torch.nn.Parameter) and x.is_floating_point() and x.numel()
        values[key] = _parameter(x, uses[key], training) if is_weight else x.detach()
    return [values[id(tensors[name])] for name in names]


def _with_every_guard(results: list[Any], training: TrainingMode) -> list[Any]:
    """The outputs get each guard that no layer on the way to them has."""
    ends = [x.node for x in results if isinstance(x, Proxy)]
    options = [node.layer.options for node in postorder(ends, lambda node: node.sources)]
    placed = {
        TrainingGuard(**each) for each in options if each.keys() == set(TrainingGuard._fields)
    }
    for guard in dict.fromkeys(training.guards.values()):
        results = results if guard in placed else guarded(results, guard)
    return results


def _output(path: tuple[object, ...], value: Any) -> Node:
    if isinstance(value, Failure):
        raise value.error() from value.reason
    if not isinstance(value, Proxy) or value.shape[:1] != (BATCH,):
        sizes = [str(size) if size % BATCH else f"{size // BATCH} * batch" for size in value.shape]
        shape = ", ".join(sizes).replace("1 * batch", "batch")
        raise BadValueError(
            f"The module's output{jax.tree_util.keystr(path)} has the shape ({shape}). {BATCH_FIRST} "
            "A recurrent layer's final state has the batch on axis 1 even so: return h[-1]."
        )
    if may_overflow(value):
        raise BadValueError(f"The module's output{jax.tree_util.keystr(path)} is {TOO_WIDE}.")
    return value.to_node()


def _translate(example: Example, traced: Trace, training: TrainingMode) -> Model:
    inputs = [_input(name, tensor) for name, tensor in example.tensors.items()]
    state = _state_arguments(traced.program, training)
    buffers = {id(x) for x in state if torch.is_tensor(x)}
    interpreter = Interpreter(Translation(inputs[0].node, buffers, training))
    with in_scope(Origin()):
        results = interpreter.run(traced.program.graph_module, state + inputs)
        results = _with_every_guard(results, training)
        return jax.tree.map_with_path(_output, jax.tree.unflatten(traced.outputs, results))


def from_torch(module: object, example: object) -> tuple[Model, ModelState]:
    """A PyTorch module as `(model, state)`, which need no PyTorch from then on.

    `example` is a batch that the module takes: a tensor, a tuple of arguments, or a dict of them by
    name. The model's inputs have the names of those arguments, and their shapes with a free batch
    size. Inputs and outputs keep the module's layout, and have the batch on axis 0.

    Layers are named after their modules, as in `layer1/0/conv1`. The model computes what the module
    does in eval mode, and in training has its dropout and batch statistics. It is compared with the
    module on the example. An unknown operation, or control flow that depends on data, raises. If the
    module trains in a way that the model cannot follow, inference works and training raises.
    The module is left as it is, and other threads may run it meanwhile.
    """
    import_extra("torch", "torch")
    for part in module.modules() if isinstance(module, torch.nn.Module) else [module]:
        if not isinstance(part, torch.nn.Module) or isinstance(part, torch.jit.ScriptModule):
            raise BadTypeError(
                f"from_torch takes a torch.nn.Module that is not scripted, got {type(part).__name__}. "
                "For a state dict, make the module and call its load_state_dict first."
            )
    given = Example(torch_api.uncompiled(module), example)
    if any(weight.is_meta for weight in given.module.parameters()):
        raise BadValueError("The module's weights are on the meta device. Load them first.")
    tensors = [*given.module.parameters(), *given.module.buffers()]
    with IMPORT_LOCK:
        if any(map(torch.nn.parameter.is_lazy, tensors)):
            given.outputs(given.tensors)  # a lazy module makes its weights in its first call
        with private_attributes(given.module) as copies:
            expected = given.outputs(given.tensors)
            traced = trace(given, copies, training=False)
            training = training_mode(given, copies, traced)
            model, state = assemble(_translate(given, traced, training))
            compare(model, state, given, expected, traced)
    return model, state

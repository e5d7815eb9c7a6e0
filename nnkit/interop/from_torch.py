"""`from_torch`: a PyTorch module as a model and its state."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax

from nnkit.compiler.state import ModelState
from nnkit.errors import BadTypeError, BadValueError, import_extra
from nnkit.graph.nodes import Model, Node
from nnkit.graph.primitives import input
from nnkit.graph.scopes import only_within
from nnkit.graph.traversal import postorder
from nnkit.interop.assembly import assembled
from nnkit.interop.comparison import compare, reference_outputs
from nnkit.interop.dataflow import operator_name
from nnkit.interop.examples import BATCH_FIRST, Example
from nnkit.interop.gradients import hook_factors
from nnkit.interop.integers import TOO_WIDE, may_overflow
from nnkit.interop.interpreter import Failure, Interpreter, guarded
from nnkit.interop.marks import Leaf, Mark, Parameter, Path
from nnkit.interop.modes import Guard, Training, hook_guard, in_training
from nnkit.interop.operations import FLOAT
from nnkit.interop.rules.calls import Shared
from nnkit.interop.tensors import BATCH, Tensor, as_tensor, computed, dtype_name, to_numpy
from nnkit.interop.torch_api import ExportedProgram, FxNode, TorchTensor, torch
from nnkit.interop.tracing import path_of, trace
from nnkit.layers.parameters import parameter

_NEED_PARAMETERS = ("bilinear", "multi_head_attention", "recurrent")  # and take no computed weight


def _input(name: str, example: TorchTensor) -> Tensor:
    dtype = dtype_name(example.dtype)
    node = input(name, (None, *example.shape[1:]), None if dtype == FLOAT else dtype)
    return Tensor(node, tuple(range(example.ndim)), (BATCH, *example.shape[1:]), dtype)


def _parameter(tensor: TorchTensor, paths: list[Path]) -> Tensor:
    source = Parameter(tuple(paths), to_numpy(tensor), tensor.requires_grad)
    with only_within(Mark(path=paths[0][:-1], is_bare=True, leaves={"value": Leaf.of(source)})):
        node = parameter(source.value.shape, name=paths[0][-1])
    return Tensor(node, tuple(range(tensor.ndim)), source.value.shape, FLOAT, source)


def _hooked(
    x: Tensor, original: TorchTensor, uses: Mapping[Path, FxNode], training: Training
) -> Tensor:
    """A parameter with its hooks. Those that scale or mask its gradient are followed."""
    factors = hook_factors(
        list((original._backward_hooks or {}).values()), torch.ones_like(original)
    )
    factors = None if original._post_accumulate_grad_hooks else factors
    if factors is not None and (factors == 1).all():
        return x
    path = next(iter(uses))
    readers = [reader for use in uses.values() for reader in use.users]
    if factors is None or any(operator_name(reader) in _NEED_PARAMETERS for reader in readers):
        training.guards |= dict.fromkeys(readers, hook_guard(repr(".".join(path))))
        return x
    with only_within(Mark(path=path[:-1], is_helper=True)):
        return x.holding(computed("scale_gradient", x.node, as_tensor(factors).node))


def _held(program: ExportedProgram, training: Training) -> list[object]:
    """The parameters, buffers and constants that the program takes before its inputs."""
    tensors: Mapping[str, TorchTensor] = {**program.state_dict, **program.constants}
    names = [spec.target for spec in program.graph_signature.input_specs if spec.target]
    uses: dict[int, dict[Path, FxNode]] = defaultdict(dict)
    for name, node in zip(names, program.graph.nodes, strict=False):
        uses[id(tensors[name])][path_of(name)] = node
    values: dict[int, object] = {}
    for key, tensor in {id(tensors[name]): tensors[name] for name in names}.items():
        values[key] = tensor.detach()
        if isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point() and tensor.numel():
            values[key] = x = _parameter(tensor, list(uses[key]))
            if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
                values[key] = _hooked(x, tensor, uses[key], training)
    return [values[id(tensors[name])] for name in names]


def _with_every_guard(results: list[Any], training: Training) -> list[Any]:
    """The outputs get each guard that no layer on the way to them has."""
    ends = [x.node for x in results if isinstance(x, Tensor)]
    options = [node.layer.options for node in postorder(ends, lambda node: node.sources)]
    placed = {Guard(**given) for given in options if given.keys() == set(Guard._fields)}
    for guard in dict.fromkeys(training.guards.values()):
        results = results if guard in placed else guarded(results, guard)
    return results


def _output(path: tuple[object, ...], value: Any) -> Node:
    if isinstance(value, Failure):
        raise value.error() from value.reason
    if not isinstance(value, Tensor) or value.shape[:1] != (BATCH,):
        sizes = [str(size) if size % BATCH else f"{size // BATCH} * batch" for size in value.shape]
        shape = ", ".join(sizes).replace("1 * batch", "batch")
        raise BadValueError(
            f"The module's output{jax.tree_util.keystr(path)} has the shape ({shape}). {BATCH_FIRST} "
            "A recurrent layer's final state has the batch on axis 1 even so: return h[-1]."
        )
    if may_overflow(value):
        raise BadValueError(f"The module's output{jax.tree_util.keystr(path)} is {TOO_WIDE}.")
    return value.plain()


def from_torch(module: object, example: object) -> tuple[Model, ModelState]:
    """A PyTorch module as `(model, state)`, which need no PyTorch from then on.

    `example` is a batch that the module takes: a tensor, a tuple of arguments, or a dict of them by
    name. The model's inputs have the names of those arguments, and their shapes with a free batch
    size. Inputs and outputs keep the module's layout, and have the batch on axis 0.

    Layers are named after their modules, as in `layer1/0/conv1`. The model computes what the module
    does in eval mode, and in training has its dropout and batch statistics. It is compared with the
    module on the example. An unknown operation, or control flow that depends on data, raises. If the
    module trains in a way that the model cannot follow, inference works and training raises.
    """
    import_extra("torch", "torch")
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise BadTypeError(
            f"from_torch takes a torch.nn.Module that is not scripted, got {type(module).__name__}. "
            "For a state dict, make the module and call its load_state_dict first."
        )
    if any(weight.is_meta for weight in module.parameters()):
        raise BadValueError("The module's weights are on the meta device. Load them first.")
    module = getattr(module, "_orig_mod", module)  # inside what `torch.compile` gives
    arguments = Example(module, example)
    expected = reference_outputs(module, arguments, arguments.tensors)
    traced = trace(module, arguments, training=False)
    training = in_training(module, arguments, traced)

    inputs = [_input(name, tensor) for name, tensor in arguments.tensors.items()]
    held = _held(traced.program, training)
    shared = Shared(inputs[0].node, {id(value) for value in held if torch.is_tensor(value)})
    with only_within(Mark()):
        results = Interpreter(shared, training).run(traced.program.graph_module, held + inputs)
        results = _with_every_guard(results, training)
        outputs = jax.tree.map_with_path(_output, jax.tree.unflatten(traced.outputs, results))
    model, state = assembled(outputs)
    compare(model, state, module, arguments, expected, traced)
    return model, state

"""Calling a PyTorch module on the user's example, or on other tensors in its place."""

import inspect
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np

from nnkit.errors import BadTypeError, BadValueError, NNKitError
from nnkit.interop.fx_nodes import Caller, is_user_file
from nnkit.interop.isolation import patched
from nnkit.interop.torch_api import Module, TorchTensor, torch

Batch = dict[str, TorchTensor]  # by the names of the model's inputs

BATCH_FIRST = (
    "Axis 0 of each input and output must be the batch. Make recurrent, attention and transformer "
    "layers with batch_first=True, or wrap the module in one that moves the axes."
)


def fixed_batch_error(reason: str) -> BadValueError:
    return BadValueError(f"The module's batch size is not free: {reason}. {BATCH_FIRST}")


def _as_torch(value: Any, weight: TorchTensor | None) -> Any:
    """An array as a tensor that suits a module with this weight. Anything else stays as it is."""
    if isinstance(value, np.ndarray | jax.Array):
        value = torch.from_numpy(np.array(value))
    if torch.is_tensor(value) and weight is not None:
        value = value.to(weight.device, weight.dtype if value.is_floating_point() else None)
    return value.detach() if torch.is_tensor(value) else value


def _plain_outputs(outputs: Any) -> object:
    """A module's result as tuples and dicts of tensors, without the entries that are None."""
    if torch.is_tensor(outputs):
        return outputs
    if isinstance(outputs, Mapping):
        return {key: _plain_outputs(part) for key, part in outputs.items() if part is not None}
    if isinstance(outputs, tuple | list):
        return tuple(_plain_outputs(part) for part in outputs if part is not None)
    raise BadTypeError(
        f"The module returns a {type(outputs).__name__}, and a model gives only tensors, in tuples "
        'and dicts. To leave out a cache, use an example such as {"input_ids": ids, "use_cache": False}.'
    )


class Example:
    """A module with its arguments. The tensors become the model's inputs, and the rest are fixed."""

    def __init__(self, module: Module, given: object) -> None:
        self.module = module
        signature = inspect.signature(module.forward)
        try:
            if isinstance(given, Mapping):
                self._bound = signature.bind(**given)
            else:
                self._bound = signature.bind(*given if isinstance(given, tuple) else [given])
        except TypeError as error:
            raise BadTypeError(
                f"The example does not fit {type(module).__name__}.forward{signature}: {error}. "
                "Give a tensor, a tuple of its arguments, or a dict of them by name, and not its shape."
            ) from None
        self._by_keyword = isinstance(given, Mapping)
        arguments = dict(given if isinstance(given, Mapping) else self._bound.arguments)
        self._keys = list(arguments)
        weight = next((p for p in module.parameters() if p.is_floating_point()), None)
        leaves, self._structure = jax.tree.flatten_with_path(arguments)
        self._leaves = [
            (jax.tree_util.keystr(path, simple=True, separator="_"), _as_torch(leaf, weight))
            for path, leaf in leaves
        ]
        self.tensors: Batch = {name: x for name, x in self._leaves if torch.is_tensor(x)}
        if not self.tensors:
            raise BadTypeError(
                "The example holds no tensor. Give a batch such as torch.randn(2, 3, 224, 224), "
                "and not its shape."
            )
        shapes = {name: tuple(x.shape) for name, x in self.tensors.items()}
        batch_sizes = {shape[0] if shape else 0 for shape in shapes.values()}
        if len(batch_sizes) > 1 or 0 in batch_sizes:
            raise BadValueError(f"The example's shapes {shapes} share no batch size. {BATCH_FIRST}")
        self.rows = batch_sizes.pop()

    def batch(self, size: int) -> Batch:
        """The rows repeated to this size, with noise if they are constant: zeros hide faults."""
        batch = {name: x[torch.arange(size) % len(x)] for name, x in self.tensors.items()}
        if all(x.numel() and x.min() == x.max() for x in batch.values()):
            generator = torch.Generator().manual_seed(0)
            for x in filter(torch.is_floating_point, batch.values()):
                x += torch.rand(x.shape, generator=generator).to(x)
        return batch

    def describe(self, batch: Batch) -> str:
        rows = len(next(iter(batch.values())))
        return "the example" if batch is self.tensors else f"a batch of {rows} rows of the example"

    def call(self, module: Module, tensors: Sequence[TorchTensor]) -> object:
        """Call the module, or the tracer's proxy of it, with these tensors for the example's."""
        given = dict(zip(self.tensors, tensors, strict=True))
        leaves = [given.get(name, leaf) for name, leaf in self._leaves]
        unordered = jax.tree.unflatten(self._structure, leaves)
        arguments = {key: unordered[key] for key in self._keys}
        if self._by_keyword:
            return _plain_outputs(module(**arguments))
        self._bound.arguments.update(arguments)
        return _plain_outputs(module(*self._bound.args))

    @contextmanager
    def in_mode(self, training: bool) -> Iterator[None]:
        """Switch the module's mode. One that is training already keeps its parts in eval mode."""
        with ExitStack() as stack:
            # Attention's fast path gives zeros at padded positions.
            stack.enter_context(patched(torch.backends.mha, "get_fastpath_enabled", lambda: False))
            for part in self.module.modules():
                stack.callback(setattr, part, "training", part.training)
            if not (training and self.module.training):
                self.module.train(training)
            yield

    def outputs(self, batch: Batch) -> Any:
        """The module's own result in eval mode."""
        try:
            with self.in_mode(training=False), torch.no_grad():
                outputs = self.call(self.module, [x.clone() for x in batch.values()])
        except NNKitError:
            raise
        except Exception as error:  # the module's own code may raise anything
            raise BadValueError(
                f"The module fails on {self.describe(batch)}, in {self.locate(error)}: {error}\n"
                f"Give the example in the module's own layout. {BATCH_FIRST}"
            ) from error
        if not jax.tree.leaves(outputs):
            raise BadValueError("The module returns no tensor.")
        return outputs

    def locate(self, error: Exception) -> str:
        """The innermost module in an error's traceback, and the last line outside PyTorch."""
        # The tracer's proxy of a module shares the module's `vars`.
        names = {id(vars(module)): name for name, module in self.module.named_modules()}
        caller, line = Caller((), type(self.module).__name__), ""
        for frame, number in traceback.walk_tb(error.__traceback__):
            module = frame.f_locals.get("self")
            if isinstance(module, torch.nn.Module) and (name := names.get(id(vars(module)))):
                caller = Caller(tuple(name.split(".")), type(module).__name__)
            if is_user_file(frame.f_code.co_filename):
                line = f", at {frame.f_code.co_filename}:{number}"
        return f"{caller}{line}"

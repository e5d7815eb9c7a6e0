"""The example that a module is traced on, and the form of what the module returns."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from nnkit.errors import BadTypeError, BadValueError
from nnkit.interop.torch_api import Module, TorchTensor, torch

BATCH_FIRST = (
    "Axis 0 of each input and output must be the batch. Make recurrent, attention and transformer "
    "layers with batch_first=True, or wrap the module in one that moves the axes."
)


def _label(path: tuple[object, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="_")


def _as_torch(value: object, like: TorchTensor | None) -> Any:
    """An array as a tensor for a module with the weight `like`. Anything else stays as it is."""
    if isinstance(value, np.ndarray | jax.Array):
        value = torch.from_numpy(np.array(value))
    if not torch.is_tensor(value):
        return value
    tensor: TorchTensor = value
    if like is not None:
        tensor = tensor.to(like.device, like.dtype if tensor.is_floating_point() else None)
    return tensor.detach()


class Example:
    """The arguments of a module. Its tensors become the model's inputs, and the rest are fixed."""

    def __init__(self, module: Module, example: object) -> None:
        self._signature = inspect.signature(module.forward)
        try:
            if isinstance(example, Mapping):
                bound = self._signature.bind(**example)
            else:
                bound = self._signature.bind(*example if isinstance(example, tuple) else [example])
        except TypeError as error:
            raise BadTypeError(
                f"The example does not fit {type(module).__name__}.forward{self._signature}: "
                f"{error}. Give a tensor, a tuple of its arguments, or a dict of them by name, "
                "and not its shape."
            ) from None
        self._by_keyword = isinstance(example, Mapping)
        arguments = dict(example) if isinstance(example, Mapping) else dict(bound.arguments)
        self._keys = list(arguments)
        weight = next((p for p in module.parameters() if p.is_floating_point()), None)
        leaves, self._structure = jax.tree.flatten_with_path(arguments)
        self._leaves = [(_label(path), _as_torch(leaf, weight)) for path, leaf in leaves]
        self.tensors = {name: leaf for name, leaf in self._leaves if torch.is_tensor(leaf)}
        self._check_batch()
        self.rows = len(next(iter(self.tensors.values())))

    def _check_batch(self) -> None:
        if not self.tensors:
            raise BadTypeError(
                "The example holds no tensor. Give a batch such as torch.randn(2, 3, 224, 224), "
                "and not its shape."
            )
        shapes = {name: tuple(tensor.shape) for name, tensor in self.tensors.items()}
        batches = {shape[:1] for shape in shapes.values()}
        if len(batches) > 1 or batches & {(), (0,)}:
            raise BadValueError(f"The example's shapes {shapes} share no batch size. {BATCH_FIRST}")

    def batch(self, size: int) -> dict[str, TorchTensor]:
        """The example's rows, repeated to this number. Zeros or ones alone would hide a fault."""
        batch = {name: x[torch.arange(size) % len(x)] for name, x in self.tensors.items()}
        if all(x.numel() and x.min() == x.max() for x in batch.values()):
            generator = torch.Generator().manual_seed(0)
            for x in filter(torch.is_floating_point, batch.values()):
                x += torch.rand(x.shape, generator=generator).to(x)
        return batch

    def call(self, module: Module, tensors: Sequence[TorchTensor]) -> object:
        """The module's result with these tensors in place of the example's."""
        given = dict(zip(self.tensors, tensors, strict=True))
        leaves = [given.get(name, leaf) for name, leaf in self._leaves]
        unordered = jax.tree.unflatten(self._structure, leaves)
        arguments = {key: unordered[key] for key in self._keys}
        if self._by_keyword:
            return plain_outputs(module(**arguments))
        bound = self._signature.bind_partial()
        bound.arguments.update(arguments)
        return plain_outputs(module(*bound.args))


def plain_outputs(outputs: Any) -> object:
    """A module's result as tuples and dicts of tensors, without the entries that are None."""
    if torch.is_tensor(outputs):
        return outputs
    if isinstance(outputs, Mapping):
        return {key: plain_outputs(part) for key, part in outputs.items() if part is not None}
    if isinstance(outputs, tuple | list):
        return tuple(plain_outputs(part) for part in outputs if part is not None)
    raise BadTypeError(
        f"The module returns a {type(outputs).__name__}, and a model gives only tensors, in tuples "
        'and dicts. To leave out a cache, use an example such as {"input_ids": ids, "use_cache": False}.'
    )

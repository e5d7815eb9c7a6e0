"""What changes a module's gradients and would not show in its trace, such as a hook."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import jax

from nnkit.interop.torch_api import Module, TorchTensor, torch

Hook = Callable[[TorchTensor], Any]  # gives a new gradient, or changes its own and gives None

_SCALES = (1e-6, 1.0, 1e6)  # of the gradients that a hook is tried on: so that any clipping shows


def _applied(hooks: Sequence[Hook], gradient: TorchTensor) -> TorchTensor:
    gradient = gradient.clone()
    for hook in hooks:
        gradient = gradient if (result := hook(gradient)) is None else result
    return gradient


def hook_factors(hooks: Sequence[Hook], ones: TorchTensor) -> TorchTensor | None:
    """What hooks multiply a gradient like `ones` by, or None if they do something else."""
    noise = torch.randn(ones.shape, generator=torch.Generator().manual_seed(0)).to(ones.device)
    try:
        factors = _applied(hooks, ones.float())
        for scale in _SCALES:
            if not torch.allclose(_applied(hooks, scale * noise), scale * noise * factors, atol=0):
                return None
    except Exception:  # a hook may raise anything on a gradient that it did not expect
        return None
    return factors


def _module_hook(
    module: Module, hook: Callable[..., Any], count: int, gradient: TorchTensor
) -> Any:
    result = hook(module, *[(gradient,)] * count)
    return result[0] if isinstance(result, tuple) else result


def _floats(value: object) -> list[TorchTensor]:
    return [x for x in jax.tree.leaves(value) if torch.is_tensor(x) and x.is_floating_point()]


def _marked_apply(function: Any, /, *args: Any, **named: object) -> object:
    """`Function.apply`, with an operation after it that stands for its `backward`."""
    if function.__name__ == "CheckpointFunction" and function.__module__.startswith("torch."):
        return args[0](*args[2:])  # it only saves memory
    is_differentiated = torch.is_grad_enabled()
    with torch.no_grad():  # which the trace would not otherwise show
        results = super(torch.autograd.Function.__base__, function).apply(*args, **named)

    def marked(y: object) -> object:
        if not (is_differentiated and _floats(y)):
            return y
        return torch.ops.nnkit.own_backward(y, _floats(args), function.__name__)

    return jax.tree.map(marked, results)


def _enter_as_no_grad(context: Any) -> None:
    context.stand_in = torch.set_grad_enabled(not context.mode and torch.is_grad_enabled())


def _exit_as_no_grad(context: Any, *error: object) -> None:
    context.stand_in.__exit__(*error)


class Hooks(list[Hook]):
    """The hooks on values in one trace. Each leaves the operation `hook`, with its number here."""

    def note(self, x: TorchTensor, hook: Hook) -> None:
        torch.ops.nnkit.hook(x, len(self))
        self.append(hook)

    def _note_outputs(self, hooks: list[Hook], *call: object) -> None:
        outputs = call[-1]
        for y in _floats(dict(outputs) if isinstance(outputs, dict) else outputs):
            self.note(y, partial(_applied, hooks))

    @contextmanager
    def noting(self, root: Module) -> Iterator[None]:
        """Meanwhile a trace shows backward hooks, `autograd.Function`s and `inference_mode`."""
        with ExitStack() as stack:
            for module in root.modules():
                tables = {1: module._backward_pre_hooks, 2: module._backward_hooks}
                hooks: list[Hook] = [
                    partial(_module_hook, module, hook, count)
                    for count, table in tables.items()
                    for hook in table.values()
                ]
                if hooks:
                    for table in tables.values():
                        stack.enter_context(mock.patch.dict(table, clear=True))
                    noter = partial(self._note_outputs, hooks)
                    stack.enter_context(module.register_forward_hook(noter))
            # On the base class, since `f = Function.apply` may have been looked up long ago.
            base = torch.autograd.Function.__base__
            stack.enter_context(mock.patch.object(base, "apply", classmethod(_marked_apply)))
            as_no_grad: dict[str, Any] = {
                "__enter__": _enter_as_no_grad,
                "__exit__": _exit_as_no_grad,
            }
            stack.enter_context(mock.patch.multiple(torch.inference_mode, **as_no_grad))
            yield

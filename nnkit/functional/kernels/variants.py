"""A kernel is a function's readable definition together with its tuned variants.

The definition and its variants all take `(options, *arrays)`, where `options` is static. They agree,
beyond rounding, in values and in derivatives: `tests/functional/test_kernels.py` has a row for each.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import jax

R = TypeVar("R")

# A user context is part of jit's cache key, so functions that are already traced follow it.
_interceptor = jax.make_user_context(default_value=None)


@dataclass(frozen=True)
class KernelVariant(Generic[R]):
    """A tuned implementation. `applies` takes the arguments of `run`, and reads no array's values."""

    run: Callable[..., R]
    applies: Callable[..., bool] = lambda *_: True


@dataclass(eq=False)
class Kernel(Generic[R]):
    """Runs the first variant that applies: the platform's, else one of `default`, else `reference`.

    The platform is chosen when the program is lowered, so a platform's variant is traced beside the
    default one. Where that costs too much, make a kernel of the part that differs. A kernel without
    variants is there for the ONNX export, which has an operator for it.
    """

    reference: Callable[..., R]
    cpu: Sequence[KernelVariant[R]] = ()
    cuda: Sequence[KernelVariant[R]] = ()
    default: Sequence[KernelVariant[R]] = ()

    def __call__(self, options: object, *arrays: object) -> R:
        if _interceptor.value is not None:
            return _interceptor.value(self, options, *arrays)

        def first(variants: Sequence[KernelVariant[R]]) -> Callable[..., R] | None:
            return next((each.run for each in variants if each.applies(options, *arrays)), None)

        default = first(self.default) or self.reference
        chosen = {"cpu": first(self.cpu) or default, "cuda": first(self.cuda) or default}
        special = {name: partial(run, options) for name, run in chosen.items() if run != default}
        if not special:
            return default(options, *arrays)
        return jax.lax.platform_dependent(*arrays, default=partial(default, options), **special)


@contextmanager
def intercept_kernels(interceptor: Callable[..., object]) -> Iterator[None]:
    """Trace each call of a kernel in this thread as `interceptor(kernel, options, *arrays)`."""
    with _interceptor(interceptor):
        yield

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
        cpu = None if is_explicitly_sharded(arrays) else first(self.cpu)
        variants = default, cpu or default, first(self.cuda) or default
        run = run_traced_once if _can_reuse_trace(options, arrays) else _run
        return run(variants, options, *arrays)


def is_explicitly_sharded(arrays: object) -> bool:
    """Whether an array's type holds a sharding. JAX then refuses most reshapes of its batch."""
    leaves = [leaf for leaf in jax.tree.leaves(arrays) if isinstance(leaf, jax.Array)]
    return any(any(jax.typeof(leaf).sharding.spec) for leaf in leaves)


def _run(variants: Sequence[Callable[..., R]], options: object, *arrays: object) -> R:
    default, cpu, cuda = variants
    chosen = {"cpu": cpu, "cuda": cuda}
    special = {name: partial(run, options) for name, run in chosen.items() if run != default}
    if not special:
        return default(options, *arrays)
    return jax.lax.platform_dependent(*arrays, default=partial(default, options), **special)


# JAX traces, differentiates and lowers this once for all layers of one shape. XLA inlines it.
run_traced_once = jax.jit(_run, static_argnums=(0, 1))


def _can_reuse_trace(options: object, arrays: object) -> bool:
    """Whether this call is traced, and its options hold no function, which may read anything."""
    is_plain = all(isinstance(leaf, int | float | str) for leaf in jax.tree.leaves(options))
    return is_plain and any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arrays))


@contextmanager
def intercept_kernels(interceptor: Callable[..., object]) -> Iterator[None]:
    """Trace each call of a kernel in this thread as `interceptor(kernel, options, *arrays)`."""
    with _interceptor(interceptor):
        yield

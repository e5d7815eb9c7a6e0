"""Derivative rules: the one door to `jax.custom_vjp`, and scalar functions with their own slope."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import describe, floating

R = TypeVar("R")
T = TypeVar("T")

# A user context is part of jit's cache key, so functions that are already compiled follow it.
_forward_mode = jax.make_user_context(default_value=False)


@contextmanager
def forward_mode() -> Iterator[None]:
    """Allow `jax.jvp` and `jax.jacfwd`, by setting nnkit's reverse-mode rules aside.

    >>> with nk.forward_mode():
    ...     jax.jacfwd(F.softmax)(jnp.zeros(2)).tolist()
    [[0.25, -0.25], [-0.25, 0.25]]
    """
    with _forward_mode(True):
        yield


def in_forward_mode() -> bool:
    """Whether the caller is inside `forward_mode`."""
    return bool(_forward_mode.value)


def with_reverse_rule(
    plain: Callable[..., R],
    forward: Callable[..., tuple[R, object]],
    backward: Callable[..., tuple[object, ...]],
    alone: Callable[..., R] | None = None,
) -> Callable[..., R]:
    """Give `plain(options, *arrays)` a reverse-mode rule, which must be its true derivative.

    `options` is static. `forward` must call plain functions only, never the result of this
    helper: second derivatives differentiate it in forward mode. `alone` is a faster `plain` for
    where no derivative is taken.
    """

    # JAX traces the rules later, outside any `default_matmul_precision` around the call.
    def at_precision(function: Callable[..., T]) -> Callable[..., T]:
        def call(static: tuple[str | None, object], *args: object) -> T:
            precision, options = static
            with jax.default_matmul_precision(precision):
                return function(options, *args)

        return call

    ruled = jax.custom_vjp(at_precision(alone or plain), nondiff_argnums=(0,))
    ruled.defvjp(at_precision(forward), at_precision(backward))

    def call(options: object, *arrays: object) -> R:
        if _forward_mode.value:
            return plain(options, *arrays)
        result: R = ruled((jax.default_matmul_precision.value, options), *arrays)
        return result

    return call


def elementwise(
    function: Callable[[Array], ArrayLike], derivative: Callable[[Array], ArrayLike]
) -> Callable[[ArrayLike], Array]:
    """Make an array function from a scalar function and the derivative it shall have.

    The derivative need not be the true one. It holds in forward and in reverse mode.

    >>> straight_through = F.elementwise(jnp.round, lambda x: 1.0)
    >>> float(straight_through(2.3)), float(jax.grad(straight_through)(2.3))
    (2.0, 1.0)
    """
    if not (callable(function) and callable(derivative)):
        raise BadTypeError(f"elementwise takes two functions, got {function!r}, {derivative!r}.")

    def over(scalar_function: Callable[[Array], ArrayLike], x: Array) -> Array:
        def one(value: Array) -> Array:
            result = jnp.asarray(scalar_function(value))
            if result.ndim:
                raise BadValueError(
                    f"The functions of elementwise must return a scalar, got {describe(result)}."
                )
            return result.astype(x.dtype)

        return jax.vmap(one)(x.ravel()).reshape(x.shape)

    @jax.custom_jvp
    def ruled(x: Array) -> Array:
        return over(function, x)

    ruled.defjvps(lambda tangent, _, x: tangent * over(derivative, x))
    return lambda x: ruled(floating(x))

"""Derivative rules: the one door to `jax.custom_vjp`, and scalar functions with their own slope."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit.errors import BadTypeError, BadValueError
from nnkit.functional.arrays import describe, floating, is_floating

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


def _varying_alike(arrays: T) -> T:
    """Inside `jax.shard_map`, weights made to vary with the data, as a rule's gradients of them do."""

    def axes_of(array: object) -> frozenset[str]:
        return jax.typeof(array).manual_axis_type.varying

    axes = frozenset().union(*map(axes_of, jax.tree.leaves(arrays)))
    if not axes:
        return arrays
    return jax.tree.map(lambda a: jax.lax.pcast(a, tuple(axes - axes_of(a)), to="varying"), arrays)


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
        result: R = ruled((jax.default_matmul_precision.value, options), *_varying_alike(arrays))
        return result

    return call


def with_two_way_rule(
    plain: Callable[..., R],
    forward: Callable[..., tuple[R, object]],
    backward: Callable[..., tuple[object, ...]],
) -> Callable[..., R]:
    """`with_reverse_rule` for what must also work under a bare `jax.jvp`, and has no product.

    The tangent is the transpose of `backward`, so reverse mode, which transposes that, runs
    `backward` itself. That must be linear in its cotangent by operations that JAX can transpose.
    """
    ruled = jax.custom_jvp(lambda *args: forward(*args)[0], nondiff_argnums=(0,))

    @ruled.defjvp
    def rule(options: object, arrays: Sequence[Array], tangents: Sequence[Array]) -> tuple[R, R]:
        result, saved = forward(options, *arrays)
        moving = [place for place, array in enumerate(arrays) if is_floating(array.dtype)]
        like = jax.tree.map(jax.typeof, result)

        # Without the checkpoint, its parts would be kept in place of `saved`.
        @partial(jax.checkpoint, prevent_cse=False)
        def push(saved: object, tangents: list[Array]) -> R:
            def pull(cotangent: R) -> list[object]:
                gradients = backward(options, saved, cotangent)
                return [gradients[place] for place in moving]

            return jax.linear_transpose(pull, like)(tangents)[0]

        return result, push(saved, [tangents[place] for place in moving])

    def call(options: object, *arrays: Array) -> R:
        if _forward_mode.value:
            return plain(options, *arrays)
        result: R = ruled(options, *_varying_alike(arrays))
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

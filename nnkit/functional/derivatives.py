"""Custom derivative rules. Every `jax.custom_vjp` of nnkit goes through `with_reverse_rule`."""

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


def _vary_alike(arrays: T) -> T:
    """Inside `jax.shard_map`, cast all arrays to vary over the same mesh axes.

    A custom rule gives gradients that vary with the data, so the weights must be typed as varying.
    """

    def axes_of(array: object) -> frozenset[str]:
        return jax.typeof(array).manual_axis_type.varying

    axes = frozenset().union(*map(axes_of, jax.tree.leaves(arrays)))
    if not axes:
        return arrays
    return jax.tree.map(lambda a: jax.lax.pcast(a, tuple(axes - axes_of(a)), to="varying"), arrays)


def saving_inputs(plain: Callable[..., R]) -> Callable[..., tuple[R, object]]:
    """A forward pass for `with_reverse_rule` whose residuals are the arrays that it was given."""
    return lambda options, *arrays: (plain(options, *arrays), arrays)


def primal(forward: Callable[..., tuple[R, object]]) -> Callable[..., R]:
    """The plain function of a forward pass: its result without its residuals."""
    return lambda *args: forward(*args)[0]


def with_reverse_rule(
    plain: Callable[..., R],
    forward: Callable[..., tuple[R, object]],
    backward: Callable[..., tuple[object, ...]],
    alone: Callable[..., R] | None = None,
) -> Callable[..., R]:
    """`jax.custom_vjp` for `plain(options, *arrays)`, which gives way under `forward_mode`.

    `options` is static, and the rule must be the true derivative. `forward` returns the result and
    the residuals. It must never call the function returned here, since second derivatives
    differentiate it in forward mode. `alone` is a faster `plain` for where no derivative is taken.
    """

    # JAX traces the rules later, outside any `default_matmul_precision` around the call.
    def at_precision(function: Callable[..., T]) -> Callable[..., T]:
        def call(static: tuple[str | None, object], *args: object) -> T:
            precision, options = static
            with jax.default_matmul_precision(precision):
                return function(options, *args)

        return call

    custom = jax.custom_vjp(at_precision(alone or plain), nondiff_argnums=(0,))
    custom.defvjp(at_precision(forward), at_precision(backward))

    def call(options: object, *arrays: object) -> R:
        if in_forward_mode():
            return plain(options, *arrays)
        return custom((jax.default_matmul_precision.value, options), *_vary_alike(arrays))

    return call


def with_two_way_rule(
    plain: Callable[..., R],
    forward: Callable[..., tuple[R, object]],
    backward: Callable[..., tuple[object, ...]],
) -> Callable[..., R]:
    """Like `with_reverse_rule`, but a bare `jax.jvp` works too. Not for matrix products.

    The JVP is the transpose of `backward`, so reverse mode, which transposes the JVP, runs
    `backward` itself. That must be linear in its cotangent by operations that JAX can transpose.
    """
    custom = jax.custom_jvp(primal(forward), nondiff_argnums=(0,))

    @custom.defjvp
    def rule(options: object, arrays: Sequence[Array], tangents: Sequence[Array]) -> tuple[R, R]:
        result, residuals = forward(options, *arrays)
        floats = [index for index, array in enumerate(arrays) if is_floating(array.dtype)]
        result_type = jax.tree.map(jax.typeof, result)

        # Without the checkpoint, JAX would keep the intermediate values in place of `residuals`.
        @partial(jax.checkpoint, prevent_cse=False)
        def jvp(residuals: object, tangents: list[Array]) -> R:
            def vjp(cotangent: R) -> list[object]:
                gradients = backward(options, residuals, cotangent)
                return [gradients[index] for index in floats]

            return jax.linear_transpose(vjp, result_type)(tangents)[0]

        return result, jvp(residuals, [tangents[index] for index in floats])

    def call(options: object, *arrays: Array) -> R:
        if in_forward_mode():
            return plain(options, *arrays)
        return custom(options, *_vary_alike(arrays))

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

    def vectorized(scalar_function: Callable[[Array], ArrayLike], x: Array) -> Array:
        def one(value: Array) -> Array:
            result = jnp.asarray(scalar_function(value))
            if result.ndim:
                raise BadValueError(
                    f"The functions of elementwise must return a scalar, got {describe(result)}."
                )
            return result.astype(x.dtype)

        return jax.vmap(one)(x.ravel()).reshape(x.shape)

    @jax.custom_jvp
    def custom(x: Array) -> Array:
        return vectorized(function, x)

    custom.defjvps(lambda tangent, _, x: tangent * vectorized(derivative, x))
    return lambda x: custom(floating(x))

"""A scan that takes carries as people write them."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import describe

Carry = TypeVar("Carry")


def _check_length(xs: object, length: int | None) -> None:
    sizes = {leaf.shape[:1] for leaf in jax.tree.leaves(xs)}
    if length is not None:
        sizes.add((checks.integer("length", length, minimum=0),))
    if len(sizes) != 1 or () in sizes:
        raise BadValueError(
            "scan needs one length, from length= or the first axis of every array in xs; "
            f"got length={length} and xs={describe(xs)}."
        )


def _shapes(tree: object) -> object:
    return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _widened(old: Array, new: jax.ShapeDtypeStruct) -> Array:
    return old if old.dtype == new.dtype else old.astype(jnp.result_type(old, new))


def _settled(step: Callable[..., tuple[object, object]], carry: Carry, x: object) -> Carry:
    """`carry` in the dtypes that `step` keeps. One widened leaf can widen the next."""
    with jax.numpy_dtype_promotion("standard"):
        while True:
            before = [leaf.dtype for leaf in jax.tree.leaves(carry)]
            carry = jax.tree.map(_widened, carry, jax.eval_shape(step, carry, x)[0])
            if before == [leaf.dtype for leaf in jax.tree.leaves(carry)]:
                return carry


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: object,
    xs: object = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Loop `carry, y = step(carry, x)` over the first axis of `xs`; return `(carry, ys)`.

    Unlike in `jax.lax.scan`, the carry may start in a narrower dtype than `step` returns.

    >>> total, _ = F.scan(lambda total, _: (total + 1.0, None), 5, length=5)
    >>> float(total)
    10.0
    """
    carry, xs = jax.tree.map(jnp.asarray, (carry, xs))
    _check_length(xs, length)
    item = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, shape=leaf.shape[1:]), xs)

    def checked(carry: object, x: object) -> tuple[object, object]:
        result = step(carry, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise BadValueError(f"step must return a pair (carry, y), got {describe(result)}.")
        if _shapes(result[0]) != _shapes(carry):
            before = jax.tree.map(jnp.shape, carry)
            after = jax.tree.map(jnp.shape, result[0])
            raise BadValueError(f"step must keep the carry's shape: {before} became {after}.")
        return result[0], result[1]

    def body(carry: object, x: object) -> tuple[object, object]:
        new, y = checked(carry, x)
        return jax.tree.map(lambda old, leaf: jnp.asarray(leaf, old.dtype), carry, new), y

    return jax.lax.scan(body, _settled(checked, carry, item), xs, length=length, reverse=reverse)

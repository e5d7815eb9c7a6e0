"""A scan that takes carries as people write them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.functional.arrays import describe


def _steps(xs: Any, length: int | None) -> int:
    sizes = {leaf.shape[:1] for leaf in jax.tree.leaves(xs)}
    if length is not None:
        sizes.add((checks.integer("length", length, minimum=0),))
    if len(sizes) != 1 or () in sizes:
        raise BadValueError(
            "scan needs one length, from length= or the first axis of every array in xs; "
            f"got length={length} and xs={describe(xs)}."
        )
    return int(sizes.pop()[0])


def _shapes(tree: Any) -> Any:
    return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any = None,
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
    length = _steps(xs, length)
    item = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, shape=leaf.shape[1:]), xs)

    def checked(carry: Any, x: Any) -> tuple[Any, Any]:
        result = step(carry, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise BadValueError(f"step must return a pair (carry, y), got {describe(result)}.")
        if _shapes(result[0]) != _shapes(carry):
            before, after = (jax.tree.map(jnp.shape, tree) for tree in (carry, result[0]))
            raise BadValueError(f"step must keep the carry's shape: {before} became {after}.")
        return result[0], result[1]

    def widened(old: Any, new: Any) -> Any:
        if old.dtype == new.dtype:
            return old
        with jax.numpy_dtype_promotion("standard"):
            return old.astype(jnp.result_type(old, new))

    def body(carry: Any, x: Any) -> tuple[Any, Any]:
        new, y = checked(carry, x)
        return jax.tree.map(lambda old, leaf: jnp.asarray(leaf, old.dtype), carry, new), y

    # One widened leaf can widen the next, so repeat until the dtypes have settled.
    with jax.numpy_dtype_promotion("standard"):
        before = None
        while before != (before := [leaf.dtype for leaf in jax.tree.leaves(carry)]):
            carry = jax.tree.map(widened, carry, jax.eval_shape(checked, carry, item)[0])
    return jax.lax.scan(body, carry, xs, length=length, reverse=reverse)

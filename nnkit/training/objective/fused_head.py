"""A large output layer fused with its loss, so that the logits are never held whole.

The layer's product is put off until the loss is known. Then a loop takes a few tokens at a time,
and works out their share of the gradient at once, while their logits are still at hand.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit import functional as F
from nnkit.functional.arrays import is_floating, wide, wide_dtype
from nnkit.functional.derivatives import with_reverse_rule
from nnkit.losses.reduction import element_weights
from nnkit.training.sums import sum_over_first_axis
from nnkit.weights.low_rank import LowRank
from nnkit.weights.plain import Deferred, Plain

CHUNK_LOGITS = {"cpu": 1 << 22, "accelerator": 1 << 28}
_ALIGNMENT = 64  # half-precision products are several times slower on other widths

HeadSums = list[Any]  # of each measure. The first is the loss's total and count.
Score = Callable[[Array, Array, Array], HeadSums]  # from logits, ids and weights
Factors = tuple[Array, Array, Array | None]  # the input in chunks, the kernel and the bias
Chunk = tuple[Array, Array, Array]  # of the input, the ids and the weights


def _scan_chunks(
    with_gradient: bool, score: Score, factors: Factors, ids: Array, weights: Array
) -> tuple[HeadSums, Factors | None]:
    """The sums over all chunks and, if asked for, the gradient of the loss's total."""
    inputs, kernel, bias = factors
    classes = kernel.shape[1]
    extra = -classes % _ALIGNMENT if kernel.dtype.itemsize == 2 else 0
    kernel = jnp.pad(kernel, ((0, 0), (0, extra)))
    bias = None if bias is None else jnp.pad(bias, (0, extra))
    dtype = wide_dtype(kernel.dtype)

    def total(logits: Array, ids: Array, weights: Array) -> tuple[Array, HeadSums]:
        sums = score(logits[:, :classes], ids, weights)
        return sums[0][0], sums

    def add(before: Any, chunk: Chunk) -> tuple[Any, tuple[HeadSums, Array | None]]:
        x, ids, weights = chunk
        logits = F.dense(x, kernel, bias)
        if not with_gradient:
            return before, (total(logits, ids, weights)[1], None)
        d_logits, sums = jax.grad(total, has_aux=True)(logits, ids, weights)
        d_kernel = before[0] + jnp.matmul(x.T, d_logits, preferred_element_type=dtype)
        d_bias = None if bias is None else before[1] + wide(d_logits).sum(0)
        return (d_kernel, d_bias), (sums, d_logits @ kernel.T)

    zeros = jax.tree.map(
        lambda a: jnp.zeros(a.shape, dtype), (kernel, bias) if with_gradient else None
    )
    looped: tuple[Any, tuple[HeadSums, Any]] = jax.lax.scan(add, zeros, (inputs, ids, weights))
    d_params, (sums, d_inputs) = looped
    sums = sum_over_first_axis(sums)
    if not with_gradient:
        return sums, None
    return sums, (d_inputs, *jax.tree.map(lambda a: a[..., :classes], d_params))


def _backward(_: Score, gradient: Factors, cotangents: HeadSums) -> tuple[Factors, None, None]:
    dtype = gradient[0].dtype
    return jax.tree.map(lambda a: (wide(a) * cotangents[0][0]).astype(dtype), gradient), None, None


_fused = with_reverse_rule(
    lambda *args: _scan_chunks(False, *args)[0], partial(_scan_chunks, True), _backward
)


def chunk_size(head: Deferred, ids: Any, platform: str) -> int | None:
    """How many tokens to take at a time. None if the logits are few, or the targets no ids."""
    # A chunk's logits must outweigh the kernel, whose gradient each chunk reads and writes.
    most = CHUNK_LOGITS["cpu" if platform == "cpu" else "accelerator"] // head.kernel.shape[1]
    size = max(most, head.x.shape[-1])
    shape = head.x.shape[:-1]
    are_ids = isinstance(ids, Array | np.ndarray) and not is_floating(ids.dtype)
    return size if are_ids and ids.shape == shape and math.prod(shape) > size else None


def chunked_sums(
    score: Score, head: Deferred, ids: Any, weights: Array | None, size: int
) -> HeadSums:
    """What `score` gives on all the logits, from chunks of up to `size` tokens."""
    shape = head.x.shape[:-1]
    tokens = math.prod(shape)
    count = -(-tokens // size)
    size = -(-tokens // count)

    def chunks(a: Array) -> Array:
        a = jax.lax.collapse(a, 0, len(shape))
        widths = [(0, count * size - tokens)] + [(0, 0)] * (a.ndim - 1)
        return jnp.pad(a, widths).reshape(count, size, *a.shape[1:])

    weights = jax.lax.stop_gradient(element_weights(wide(head.x[..., 0]), None, weights))
    if isinstance(head.kernel, Plain):
        kernel = head.kernel.array
        factors = chunks(head.x.astype(kernel.dtype)), kernel, head.bias
        return _fused(score, factors, chunks(ids), chunks(weights))

    # An adapter's dropout draws by row, so its first product is taken before the rows are cut up.
    adapter = head.kernel if isinstance(head.kernel, LowRank) else None

    @jax.checkpoint  # other weight formats have small gradients or none, so they just compute twice
    def sums(chunk: tuple[Array, ...]) -> HeadSums:
        x, ids, weights, *thin = chunk
        logits = (adapter.base if adapter else head.kernel).matmul(x, head.bias)
        return score(logits + adapter.update(*thin) if adapter else logits, ids, weights)

    thin = [adapter.thin(head.x)] if adapter else []
    each = jax.lax.map(sums, tuple(map(chunks, [head.x, ids, weights, *thin])))
    return sum_over_first_axis(each)

"""A large output layer fused with its loss, so that the logits are never held whole.

The layer's product is put off until the loss is known. Then a loop takes a few tokens at a time,
and works out their share of the gradient at once, while their logits are still at hand.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from nnkit import functional as F
from nnkit.compiler.passes import on_cpu
from nnkit.compiler.rows import DEFERRED
from nnkit.functional.arrays import is_floating, wide, wide_dtype
from nnkit.functional.derivatives import with_reverse_rule
from nnkit.graph.context import Context
from nnkit.graph.nodes import Node
from nnkit.layers.common import channels
from nnkit.losses.targets import element_weights

FEWEST_CLASSES = 2048
CHUNK_LOGITS = {"cpu": 1 << 22, "accelerator": 1 << 28}
_ALIGNMENT = 64  # half-precision products are several times slower on other widths

Score = Callable[[Array, Array, Array], Any]  # from logits, ids and weights to a list of sums


class Deferred(NamedTuple):
    x: Array
    kernel: Array
    bias: Array | None

    def logits(self) -> Array:
        return F.dense(*self)


def deferred(node: Node) -> Node | None:
    """A node that gives a `Deferred` in place of this one's output, if it is a large dense layer."""
    options = node.layer.options
    if node.layer.kind != "nnkit.dense" or options["activation"] is not None:
        return None
    if (units := options["units"]) < FEWEST_CLASSES:
        return None

    def forward(ctx: Context, x: Array) -> Deferred:
        kernel = ctx.param("kernel", (channels(x), units), options["kernel_init"])
        bias = ctx.param("bias", (units,), options["bias_init"]) if options["use_bias"] else None
        return Deferred(x, kernel, bias)

    definition = replace(node.layer.definition, kind=DEFERRED)
    return replace(node, layer=replace(node.layer, definition=definition, forward=forward))


def _loop(pull: bool, score: Score, head: Deferred, ids: Array, weights: Array) -> tuple[Any, Any]:
    """The sums over all chunks and, with `pull`, the gradient of the first: the loss's total."""
    classes = head.kernel.shape[1]
    extra = -classes % _ALIGNMENT if head.kernel.dtype.itemsize == 2 else 0
    kernel = jnp.pad(head.kernel, ((0, 0), (0, extra)))
    bias = None if head.bias is None else jnp.pad(head.bias, (0, extra))
    dtype = wide_dtype(kernel.dtype)

    def total(logits: Array, ids: Array, weights: Array) -> tuple[Array, Any]:
        sums = score(logits[:, :classes], ids, weights)
        return sums[0][0], sums

    def chunk(before: Any, item: tuple[Array, ...]) -> tuple[Any, Any]:
        x, logits = item[0], F.dense(item[0], kernel, bias)
        if not pull:
            return before, (total(logits, *item[1:])[1], None)
        to_logits, sums = jax.grad(total, has_aux=True)(logits, *item[1:])
        to_kernel = before[0] + jnp.matmul(x.T, to_logits, preferred_element_type=dtype)
        to_bias = None if bias is None else before[1] + wide(to_logits).sum(0)
        return (to_kernel, to_bias), (sums, to_logits @ kernel.T)

    zeros = jax.tree.map(lambda a: jnp.zeros(a.shape, dtype), (kernel, bias)) if pull else None
    to_weights, (sums, to_x) = jax.lax.scan(chunk, zeros, (head.x, ids, weights))
    to_weights = jax.tree.map(lambda a: a[..., :classes], to_weights)
    return jax.tree.map(lambda a: a.sum(0), sums), pull and Deferred(to_x, *to_weights)


def _backward(_: Score, gradient: Deferred, cotangents: Any) -> tuple[Deferred, None, None]:
    scaled = jax.tree.map(lambda a: (wide(a) * cotangents[0][0]).astype(gradient.x.dtype), gradient)
    return scaled, None, None


_ruled = with_reverse_rule(lambda *args: _loop(False, *args)[0], partial(_loop, True), _backward)


def chunked_sums(score: Score, head: Deferred, ids: Any, weights: Array | None) -> Any:
    """What `score` gives on all the logits, or None where they are few or the targets not ids."""
    shape, width = head.x.shape[:-1], head.x.shape[-1]
    tokens, classes = head.x.size // width, head.kernel.shape[1]
    # A chunk's logits must outweigh the kernel, whose gradient each chunk reads and writes.
    size = max(CHUNK_LOGITS["cpu" if on_cpu() else "accelerator"] // classes, width)
    if tokens <= size or is_floating(ids.dtype) or ids.shape != shape:
        return None
    count = -(-tokens // size)
    size = -(-tokens // count)

    def chunks(a: Array) -> Array:
        a = jax.lax.collapse(a, 0, len(shape))
        widths = [(0, count * size - tokens)] + [(0, 0)] * (a.ndim - 1)
        return jnp.pad(a, widths).reshape(count, size, *a.shape[1:])

    weights = element_weights(wide(head.x[..., 0]), None, weights)
    x = chunks(head.x.astype(head.kernel.dtype))
    return _ruled(score, head._replace(x=x), chunks(ids), chunks(jax.lax.stop_gradient(weights)))

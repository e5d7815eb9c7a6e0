"""cuDNN's fused attention, which is faster and never holds the weights.

cuDNN raises on whatever it cannot do. It has only a first derivative, in reverse mode; `vmap` must
map all its arrays at once; and all must be sharded alike. Blockwise attention does the rest.

In place of a mask, it takes how many of a row's first keys are real, so those are moved to the
front. A mask as a bias would take memory quadratic in the length.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from nnkit.functional.arrays import Arrays, is_static
from nnkit.functional.derivatives import with_reverse_rule
from nnkit.functional.kernels.attention import (
    BLOCKWISE,
    SLIDING_WINDOW,
    AttentionOptions,
    ScoreModifiers,
)
from nnkit.functional.kernels.variants import KernelVariant

Keep = Array | None  # the real keys, as `(batch, keys)`
Attend = Callable[[Array, Array, Array, Keep], Array]


def has_device() -> bool:
    """Whether the default device is an NVIDIA GPU of the Ampere generation or later."""
    return (
        jax.default_backend() == "gpu"
        and "cuda" in jax.devices()[0].client.platform_version
        and float(jax.devices()[0].compute_capability) >= 8
    )


def _mesh(*arrays: Array) -> AbstractMesh:
    meshes: list[AbstractMesh] = [jax.typeof(array).sharding.mesh for array in arrays]
    return max(meshes, key=lambda mesh: mesh.size)


def _shards_by_rows(query: Array, key: Array, value: Array) -> bool:
    """Whether each device of the arrays' mesh, if they have one, can take an equal share of rows."""
    mesh = _mesh(query, key, value)
    shards = math.prod(mesh.shape[name] for name in (*mesh.auto_axes, *mesh.explicit_axes))
    grouped = query.shape[2] != key.shape[2]
    return shards == 1 or not (query.shape[0] % shards or grouped or mesh.explicit_axes)


def _reads_positions(options: AttentionOptions) -> bool:
    return options.causal or options.window is not None


def _applies(
    options: AttentionOptions, query: Array, key: Array, value: Array, mods: ScoreModifiers
) -> bool:
    _, queries, _, size = query.shape
    keys = key.shape[1]
    return (
        (mods.mask is None or mods.mask.shape[1:3] == (1, 1))
        and mods.dropout_key is None
        and mods.bias is None
        and options.softcap is None
        and query.dtype in (jnp.bfloat16, jnp.float16)
        and is_static(*query.shape, keys)
        and min(*query.shape, keys) > 0
        and size == value.shape[3] <= 128
        and size % 8 == 0
        and (queries == keys or not _reads_positions(options))
        and has_device()
        and _shards_by_rows(query, key, value)
    )


def _blockwise(
    options: AttentionOptions, query: Array, key: Array, value: Array, keep: Keep
) -> Array:
    mods = ScoreModifiers(None if keep is None else keep[:, None, None])
    tuned = (
        SLIDING_WINDOW if SLIDING_WINDOW.applies(options, query, key, value, mods) else BLOCKWISE
    )
    return tuned.run(options, query, key, value, mods)


def _call(options: AttentionOptions, *arrays: Array) -> Array:
    """cuDNN on a query, key and value, and optionally on the lengths of queries and of keys."""
    mesh = _mesh(*arrays)
    if mesh.auto_axes:
        by_rows = NamedSharding(mesh, PartitionSpec(mesh.auto_axes))
        arrays = jax.lax.with_sharding_constraint(arrays, by_rows)
    query, key, value, *lengths = arrays
    return jax.nn.dot_product_attention(
        query,
        key,
        value,
        query_seq_lengths=lengths[0] if lengths else None,
        key_value_seq_lengths=lengths[1] if lengths else None,
        is_causal=options.causal,
        local_window_size=None if options.window is None else (options.window - 1, 0),
        scale=options.scale,
        implementation="cudnn",
    )


def _take(x: Array, places: Array, valid: Array) -> Array:
    """Each row of `x` at its own places in time, and zeros where those are not valid."""
    taken = jnp.take_along_axis(x, places[:, :, None, None], 1, mode="clip")
    return jnp.where(valid[:, :, None, None], taken, 0)


def _with_lengths(
    options: AttentionOptions, query: Array, key: Array, value: Array, keep: Array
) -> Array:
    """cuDNN with the real keys first. If positions matter, those must have no gap between them.

    The queries then move as far as the keys. cuDNN's window only looks back, so for one that also
    looks ahead they move on by that much. Its lengths leave out every query that sees no key.
    """
    batch, queries = query.shape[:2]
    count = keep.sum(1, dtype=jnp.int32, keepdims=True)
    lengths = jnp.maximum(count, 1)  # a row without keys gets one, whose value is zero
    shift = jnp.zeros((batch, 1), jnp.int32)
    ahead = 0
    if options.window is not None and not options.causal:
        ahead = options.window - 1
        options = options._replace(causal=True, window=options.window + ahead)
    if options.causal:
        shift = ahead - jnp.argmax(keep, 1, keepdims=True).astype(jnp.int32)
    seeing = queries + shift
    if options.window is not None:
        seeing = jnp.minimum(seeing, lengths + options.window - 1)

    def slots(size: int) -> Array:
        return jnp.arange(size + ahead + (size + ahead) % 2, dtype=jnp.int32)[None]

    order = jnp.argsort(~keep, 1, stable=True)
    order = jnp.pad(order, ((0, 0), (0, slots(keep.shape[1]).size - keep.shape[1])))
    key, value = (_take(x, order, slots(keep.shape[1]) < count) for x in (key, value))
    query = _take(query, slots(queries) - shift, slots(queries) < seeing)
    output = _call(options, query, key, value, seeing[:, 0], lengths[:, 0])
    places = slots(queries)[:, :queries] + shift
    return _take(output, places, (places >= 0) & (places < seeing))


def _cudnn(options: AttentionOptions, query: Array, key: Array, value: Array, keep: Keep) -> Array:
    if options.window is not None and options.window >= key.shape[1]:
        options = options._replace(window=None)
    is_even = query.shape[1] % 2 == key.shape[1] % 2 == 0
    if keep is None and is_even and (options.causal or options.window is None):
        return _call(options, query, key, value)
    fused = partial(_with_lengths, options)
    if keep is None:
        return fused(query, key, value, jnp.ones(key.shape[:2], bool))
    if not _reads_positions(options):
        return fused(query, key, value, keep)
    runs = (keep & ~jnp.pad(keep, ((0, 0), (1, 0)))[:, :-1]).sum(1)
    return jax.lax.cond(
        (runs <= 1).all(), fused, partial(_blockwise, options), query, key, value, keep
    )


def _with_fallback(use: Callable[..., Arrays], options: AttentionOptions, *arrays: Keep) -> Arrays:
    """`use(attend, *arrays)`, where `attend` is cuDNN's or, under a transform that it lacks, ours."""
    fallback = partial(use, partial(_blockwise, options))

    @custom_vmap
    def fused(*arrays: Array) -> Arrays:
        return use(partial(_cudnn, options), *arrays)

    @fused.def_vmap
    def mapped(size: int, batched: Sequence[bool], *arrays: Array) -> tuple[Arrays, object]:
        if all(batched[:3]):  # query, key and value; a cotangent may be the same for all

            def merge(array: Array, flag: bool) -> Array:
                return jax.lax.collapse(array if flag else jax.lax.broadcast(array, (size,)), 0, 2)

            merged = fused(*jax.tree.map(merge, list(arrays), list(batched)))
            results = tuple(array.reshape(size, -1, *array.shape[1:]) for array in merged)
        else:
            results = jax.vmap(fallback, [0 if flag else None for flag in batched])(*arrays)
        return results, (True,) * len(results)

    custom = jax.custom_jvp(lambda *arrays: fused(*arrays))
    custom.defjvp(lambda primals, tangents: jax.jvp(fallback, primals, tangents))
    return custom(*arrays)


def _output(attend: Attend, query: Array, key: Array, value: Array, keep: Keep) -> Arrays:
    return (attend(query, key, value, keep),)


def _vjp(
    attend: Attend, query: Array, key: Array, value: Array, keep: Keep
) -> tuple[Array, Callable[[Array], Arrays]]:
    return jax.vjp(lambda q, k, v: attend(q, k, v, keep), query, key, value)


def _output_in_training(attend: Attend, *arrays: Array) -> Arrays:
    """The same forward call as in `_gradients`, so that XLA runs it once for both."""
    return (_vjp(attend, *arrays)[0],)


def _gradients(attend: Attend, *arrays: Array) -> Arrays:
    query, key, value, keep, cotangent = arrays
    return tuple(_vjp(attend, query, key, value, keep)[1](cotangent))


_attend = with_reverse_rule(
    _blockwise,
    lambda options, *arrays: (_with_fallback(_output_in_training, options, *arrays)[0], arrays),
    lambda options, arrays, d_y: (*_with_fallback(_gradients, options, *arrays, d_y), None),
    alone=lambda options, *arrays: _with_fallback(_output, options, *arrays)[0],
)


def _run(
    options: AttentionOptions, query: Array, key: Array, value: Array, mods: ScoreModifiers
) -> Array:
    keep = None if mods.mask is None else jnp.broadcast_to(mods.mask[:, 0, 0], key.shape[:2])
    return _attend(options, query, key, value, keep)


CUDNN = KernelVariant(_run, _applies)

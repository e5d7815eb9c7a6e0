"""cuDNN's fused attention, which is faster and never holds the weights.

cuDNN raises on whatever it cannot do. It has only a first derivative, in reverse mode; `vmap` must
map all its arrays at once; and all must be sharded alike. Blockwise attention does the rest.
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
from nnkit.functional.kernels.attention import BLOCKWISE, AttentionOptions, ScoreModifiers
from nnkit.functional.kernels.variants import KernelVariant

Attend = Callable[[Array, Array, Array], Array]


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


def _applies(
    options: AttentionOptions, query: Array, key: Array, value: Array, mods: ScoreModifiers
) -> bool:
    _, queries, _, size = query.shape
    keys = key.shape[1]
    return (
        mods.mask is None
        and mods.dropout_key is None
        and mods.bias is None
        and options.window is None
        and options.softcap is None
        and query.dtype in (jnp.bfloat16, jnp.float16)
        and is_static(*query.shape, keys)
        and min(*query.shape, keys) > 0
        and size == value.shape[3] <= 128
        and size % 8 == 0
        and queries % 2 == keys % 2 == 0
        and (queries == keys or not options.causal)
        and has_device()
        and _shards_by_rows(query, key, value)
    )


def _blockwise(options: AttentionOptions, query: Array, key: Array, value: Array) -> Array:
    return BLOCKWISE.run(options, query, key, value, ScoreModifiers())


def _cudnn(options: AttentionOptions, query: Array, key: Array, value: Array) -> Array:
    mesh = _mesh(query, key, value)
    if mesh.auto_axes:
        by_rows = NamedSharding(mesh, PartitionSpec(mesh.auto_axes))
        query, key, value = jax.lax.with_sharding_constraint((query, key, value), by_rows)
    return jax.nn.dot_product_attention(
        query, key, value, is_causal=options.causal, scale=options.scale, implementation="cudnn"
    )


def _with_fallback(use: Callable[..., Arrays], options: AttentionOptions, *arrays: Array) -> Arrays:
    """`use(attend, *arrays)`, where `attend` is cuDNN's or, under a transform that it lacks, ours."""
    fallback = partial(use, partial(_blockwise, options))

    @custom_vmap
    def fused(*arrays: Array) -> Arrays:
        return use(partial(_cudnn, options), *arrays)

    @fused.def_vmap
    def mapped(size: int, batched: Sequence[bool], *arrays: Array) -> tuple[Arrays, object]:
        if all(batched[:3]):  # query, key and value; a cotangent may be the same for all
            stacks = (
                array if flag else jax.lax.broadcast(array, (size,))
                for array, flag in zip(arrays, batched, strict=True)
            )
            merged = fused(*(jax.lax.collapse(stack, 0, 2) for stack in stacks))
            results = tuple(array.reshape(size, -1, *array.shape[1:]) for array in merged)
        else:
            results = jax.vmap(fallback, [0 if flag else None for flag in batched])(*arrays)
        return results, (True,) * len(results)

    custom = jax.custom_jvp(lambda *arrays: fused(*arrays))
    custom.defjvp(lambda primals, tangents: jax.jvp(fallback, primals, tangents))
    return custom(*arrays)


def _output(attend: Attend, *arrays: Array) -> Arrays:
    return (attend(*arrays),)


def _output_in_training(attend: Attend, *arrays: Array) -> Arrays:
    """The same forward call as in `_gradients`, so that XLA runs it once for both."""
    return (jax.vjp(attend, *arrays)[0],)


def _gradients(attend: Attend, query: Array, key: Array, value: Array, cotangent: Array) -> Arrays:
    return tuple(jax.vjp(attend, query, key, value)[1](cotangent))


_attend = with_reverse_rule(
    _blockwise,
    lambda options, *arrays: (_with_fallback(_output_in_training, options, *arrays)[0], arrays),
    lambda options, arrays, cotangent: _with_fallback(_gradients, options, *arrays, cotangent),
    alone=lambda options, *arrays: _with_fallback(_output, options, *arrays)[0],
)

CUDNN = KernelVariant(
    lambda options, query, key, value, _: _attend(options, query, key, value), _applies
)

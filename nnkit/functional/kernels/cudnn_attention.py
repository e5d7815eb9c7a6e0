"""cuDNN's fused attention, which is faster and never holds the weights.

It raises on whatever it cannot do. It has no derivative but its first, in reverse mode, maps only
over all its arrays at once, and wants them all sharded alike. Attention in blocks does the rest.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from nnkit.functional.derivatives import with_reverse_rule
from nnkit.functional.kernels.blocked_attention import IN_BLOCKS, Hiding, Scoring
from nnkit.functional.kernels.forms import Form, fixed

Arrays = tuple[Array, ...]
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


def _applies(scoring: Scoring, query: Array, key: Array, value: Array, hiding: Hiding) -> bool:
    _, queries, _, size = query.shape
    keys = key.shape[1]
    return (
        hiding.mask is None
        and hiding.dropout_key is None
        and hiding.bias is None
        and scoring.window is None
        and scoring.softcap is None
        and query.dtype in (jnp.bfloat16, jnp.float16)
        and fixed(*query.shape, keys)
        and min(*query.shape, keys) > 0
        and size == value.shape[3] <= 128
        and size % 8 == 0
        and queries % 2 == keys % 2 == 0
        and (queries == keys or not scoring.causal)
        and has_device()
        and _shards_by_rows(query, key, value)
    )


def _plain(scoring: Scoring, query: Array, key: Array, value: Array) -> Array:
    return IN_BLOCKS.run(scoring, query, key, value, Hiding())


def _fused(scoring: Scoring, query: Array, key: Array, value: Array) -> Array:
    mesh = _mesh(query, key, value)
    if mesh.auto_axes:
        by_rows = NamedSharding(mesh, PartitionSpec(mesh.auto_axes))
        query, key, value = jax.lax.with_sharding_constraint((query, key, value), by_rows)
    return jax.nn.dot_product_attention(
        query, key, value, is_causal=scoring.causal, scale=scoring.scale, implementation="cudnn"
    )


def _guarded(use: Callable[..., Arrays], scoring: Scoring, *arrays: Array) -> Arrays:
    """`use(attend, *arrays)` with cuDNN's `attend`, or under a transform that it lacks, the plain one."""
    plain = partial(use, partial(_plain, scoring))

    @custom_vmap
    def fused(*arrays: Array) -> Arrays:
        return use(partial(_fused, scoring), *arrays)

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
            results = jax.vmap(plain, [0 if flag else None for flag in batched])(*arrays)
        return results, (True,) * len(results)

    guarded = jax.custom_jvp(lambda *arrays: fused(*arrays))
    guarded.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    results: Arrays = guarded(*arrays)
    return results


def _output(attend: Attend, *arrays: Array) -> Arrays:
    return (attend(*arrays),)


def _output_in_training(attend: Attend, *arrays: Array) -> Arrays:
    """The very call that `_gradients` spells again for its statistics, so that XLA runs it once."""
    return (jax.vjp(attend, *arrays)[0],)


def _gradients(attend: Attend, query: Array, key: Array, value: Array, cotangent: Array) -> Arrays:
    return tuple(jax.vjp(attend, query, key, value)[1](cotangent))


_ruled = with_reverse_rule(
    _plain,
    lambda scoring, *arrays: (_guarded(_output_in_training, scoring, *arrays)[0], arrays),
    lambda scoring, arrays, cotangent: _guarded(_gradients, scoring, *arrays, cotangent),
    alone=lambda scoring, *arrays: _guarded(_output, scoring, *arrays)[0],
)

CUDNN = Form(lambda scoring, query, key, value, _: _ruled(scoring, query, key, value), _applies)

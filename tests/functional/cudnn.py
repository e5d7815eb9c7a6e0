"""A stand-in for cuDNN's attention that refuses what the real one does, for machines without it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from nnkit.functional.kernels import cudnn_attention

_attention = jax.nn.dot_product_attention


def _all_or_nothing(function):
    """`function`, for a `vmap` over all its arrays but not over some."""
    mappable = custom_vmap(function)

    @mappable.def_vmap
    def mapped(size, batched, *arrays):
        assert all(batched)
        results = jax.vmap(function)(*arrays)
        return results, jax.tree.map(lambda _: True, results)

    return mappable


def simulate(monkeypatch):
    """Take the CUDA branches on any machine. Returns a list that gets the operands' shardings."""
    shardings = []

    def attention(query, key, value, *, is_causal, scale, implementation):
        assert implementation == "cudnn"
        assert query.dtype in (jnp.bfloat16, jnp.float16)
        assert query.shape[3] % 8 == 0
        assert query.shape[3] == value.shape[3] <= 128
        for array in (query, key, value):
            jax.debug.inspect_array_sharding(array, callback=shardings.append)

        def exact(*arrays):  # aligns `is_causal` at the start, as cuDNN does
            widened = (array.astype(np.float32) for array in arrays)
            return _attention(*widened, is_causal=is_causal, scale=scale).astype(query.dtype)

        forward = _all_or_nothing(exact)
        backward = _all_or_nothing(lambda y, *arrays: jax.vjp(exact, *arrays)[1](y))
        once = partial(_without_derivative, backward)
        reverse_only = jax.custom_vjp(lambda *arrays: forward(*arrays))
        reverse_only.defvjp(lambda *arrays: (forward(*arrays), arrays), lambda a, y: once(y, *a))
        return reverse_only(query, key, value)

    def on_cuda(*arrays, default, cuda=None, **_):
        return (cuda or default)(*arrays)

    monkeypatch.setattr(cudnn_attention, "has_device", lambda: True)
    monkeypatch.setattr(jax.nn, "dot_product_attention", attention)
    monkeypatch.setattr(jax.lax, "platform_dependent", on_cuda)
    return shardings


def _without_derivative(function, *arrays):
    def refuse(*_):
        raise NotImplementedError("cuDNN's attention has no second derivative.")

    wrapped = jax.custom_jvp(lambda *arrays: function(*arrays))
    wrapped.defjvp(refuse)
    return wrapped(*arrays)

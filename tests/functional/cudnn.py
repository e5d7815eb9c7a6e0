"""A stand-in for cuDNN's attention that refuses what the real one does, for machines without it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from nnkit.functional.kernels import cudnn_attention
from nnkit.functional.kernels.variants import run_traced_once

_attention = jax.nn.dot_product_attention


def _all_or_nothing(function):
    """`function`, for a `vmap` over all its arrays but not over some."""
    mappable = custom_vmap(function)

    @mappable.def_vmap
    def mapped(size, batched, *arrays):
        assert all(jax.tree.leaves(batched))
        results = jax.vmap(function)(*arrays)
        return results, jax.tree.map(lambda _: True, results)

    return mappable


def _undefined_from(lengths, x):
    """What lies past a row's length may be anything."""
    if lengths is None:
        return x
    return jnp.where(
        (np.arange(x.shape[1], dtype=np.int32)[None] < lengths[:, None])[..., None, None],
        x,
        jnp.nan,
    )


def simulate(monkeypatch):
    """Take the CUDA branches on any machine. Returns a list that gets the operands' shardings."""
    shardings = []

    def attention(query, key, value, *, implementation, **options):
        lengths = [options.pop(f"{name}_seq_lengths") for name in ("query", "key_value")]
        assert implementation == "cudnn"
        assert query.shape[1] % 2 == key.shape[1] % 2 == 0
        if options["local_window_size"] is not None:
            assert options["is_causal"] and options["local_window_size"][1] == 0
        assert query.dtype in (jnp.bfloat16, jnp.float16)
        assert query.shape[3] % 8 == 0
        assert query.shape[3] == value.shape[3] <= 128
        for array in (query, key, value):
            jax.debug.inspect_array_sharding(array, callback=shardings.append)

        def exact(lengths, *arrays):  # aligns `is_causal` at the start, as cuDNN does
            widened = (array.astype(np.float32) for array in arrays)
            sizes = {"query_seq_lengths": lengths[0], "key_value_seq_lengths": lengths[1]}
            with jax.numpy_dtype_promotion("standard"):
                return _attention(*widened, **sizes, **options).astype(query.dtype)

        def output(lengths, *arrays):
            return _undefined_from(lengths[0], exact(lengths, *arrays))

        def gradients(y, lengths, *arrays):
            results = jax.vjp(partial(exact, lengths), *arrays)[1](y)
            return tuple(map(_undefined_from, [*lengths, lengths[1]], results))

        forward = _all_or_nothing(output)
        once = partial(_without_derivative, _all_or_nothing(gradients))
        reverse_only = jax.custom_vjp(lambda *arrays: forward(*arrays))
        reverse_only.defvjp(
            lambda *arrays: (forward(*arrays), arrays), lambda a, y: (None, *once(y, *a))
        )
        return reverse_only(lengths, query, key, value)

    def on_cuda(*arrays, default, cuda=None, **_):
        return (cuda or default)(*arrays)

    run_traced_once.clear_cache()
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

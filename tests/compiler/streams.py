"""Feeding a model random chunks through `nk.stream`, to compare with `predict`."""

import jax
import numpy as np

import nnkit as nk


def streamed(model, state, x, widths=(3, 1), seed=0, precision=None, **options):
    """The outputs for `x`, which goes in chunks of these widths in turn, with random `lengths`.

    Padding holds NaN, or an id out of range.
    """
    init_cache, extend = nk.stream(model, precision)
    batch, total = jax.tree.leaves(x)[0].shape[:2]
    cache = init_cache(state, batch, **options)
    rng, done, parts = np.random.default_rng(seed), np.zeros(batch, int), []
    while done.min() < total:
        width = widths[len(parts) % len(widths)]
        lengths = np.minimum(rng.integers(width + 1, size=batch), total - done)
        is_real = np.arange(width) < lengths[:, None]
        places = np.minimum(done[:, None] + np.arange(width), total - 1)

        def cut(a, places=places, is_real=is_real):
            chunk = a[np.arange(batch)[:, None], places]
            chunk[~is_real] = {"f": np.nan, "b": True}.get(a.dtype.kind, -7)
            return chunk

        y, cache = extend(state, cache, jax.tree.map(cut, x), lengths)
        parts.append((jax.device_get(y), is_real))
        done += lengths
    assert cache.position.tolist() == [total] * batch
    outputs, masks = zip(*parts, strict=True)
    is_real = np.hstack(masks)

    def joined(*chunks):
        y = np.concatenate(chunks, axis=1)
        assert not y[~is_real].any()
        return y[is_real].reshape(batch, total, *y.shape[2:])

    return jax.tree.map(joined, *outputs)

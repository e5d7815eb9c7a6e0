"""Attention on small inputs whose results are known."""

import jax
import jax.numpy as jnp
import numpy as np

from nnkit import functional as F
from tests.functional.inputs import line
from tests.support import close, normal, refused, same


def test_attention_with_every_key_hidden_gives_zero(call):
    def attend(value):
        zeros = jnp.zeros((1, 2, 1, 1))
        return F.attention(zeros[:, :1], zeros, value, mask=np.zeros((1, 2), bool)).sum()

    same(call(jax.value_and_grad(attend), line(10, 30)[..., None]), (0, np.zeros((1, 2, 1, 1))))


def test_causal_attention_aligns_the_last_query_with_the_last_key(call):
    zeros = jnp.zeros((1, 3, 1, 1))
    y = call(
        lambda v: F.attention(zeros[:, :1], zeros, v, causal=True), line(10, 20, 30)[..., None]
    )
    close(y.item(), 20)


def test_attention_ignores_whatever_padding_holds():
    q, k, v = (normal(1, 3, 2, 4, seed=i) for i in range(3))
    padded = [np.concatenate([a, np.full_like(a, np.nan)], 1) for a in (k, v)]
    attend = jax.jit(F.attention)
    close(attend(q, *padded, mask=np.arange(6)[None] < 3), attend(q, k, v))
    with refused(r"\(batch, keys\)"):
        F.attention(q, k, v, mask=np.ones((1, 3, 3), bool))

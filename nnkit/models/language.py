"""Language models. Each takes "ids" of any length, and an optional "mask" of the real tokens."""

import numpy as np

import nnkit as nk
from nnkit import checks
from nnkit.errors import BadValueError
from nnkit.layers.activations import Activation

EXACT_GELU = nk.gelu(approximate=False)
_SMALL = nk.initializers.normal(0.02)


def _inputs() -> tuple[nk.Node, nk.Node]:
    return nk.input("ids", (None, None)), nk.input("mask", (None, None), optional=True)


def _logits(x: nk.Node, vocab_size: int, tied: bool, use_bias: bool = False) -> nk.Node:
    model = x >> nk.dense(vocab_size, use_bias=use_bias, kernel_init=_SMALL, name="head")
    return nk.tie(model, "head/kernel", "tokens/table", transpose=True) if tied else model


def feed_forward(width: int, hidden: int, activation: Activation) -> nk.Fragment:
    up = nk.dense(hidden, activation=activation, kernel_init=_SMALL, name="up")
    return up >> nk.dense(width, kernel_init=_SMALL, name="down")


def pre_norm_block(
    attend: nk.Fragment, mlp: nk.Fragment, epsilon: float, rate: float
) -> nk.Fragment:
    """The block of GPT-2 and ViT."""
    norms = [nk.layer_norm(epsilon=epsilon, name=name) for name in ("attention_norm", "mlp_norm")]
    drop = nk.dropout(rate)
    return nk.residual(norms[0] >> attend >> drop) >> nk.residual(norms[1] >> mlp >> drop)


def gpt2(
    *,
    vocab_size: int = 50257,
    max_length: int = 1024,
    width: int = 768,
    depth: int = 12,
    heads: int = 12,
    hidden: int | None = None,
    activation: Activation = "gelu",
    dropout: float = 0.1,
    attention_dropout: float = 0.1,
    embedding_dropout: float = 0.1,
    epsilon: float = 1e-5,
    tied: bool = True,
) -> nk.Node:
    """GPT-2, by default the small one. It gives each token's logits for the next."""
    ids, mask = _inputs()
    attend = nk.attention(
        heads, causal=True, dropout=attention_dropout, kernel_init=_SMALL, name="attention"
    )
    mlp = feed_forward(width, hidden or 4 * width, activation)
    x = (
        ids
        >> nk.embedding(vocab_size, width, name="tokens")
        >> nk.learned_positions(max_length, name="positions")
        >> nk.dropout(embedding_dropout)
        >> nk.repeat(
            depth, pre_norm_block(attend.using(mask=mask), mlp, epsilon, dropout), name="blocks"
        )
        >> nk.layer_norm(epsilon=epsilon, name="norm")
    )
    return _logits(x, vocab_size, tied)


def llama(
    *,
    vocab_size: int = 32000,
    max_length: int = 2048,
    width: int = 4096,
    depth: int = 32,
    heads: int = 32,
    kv_heads: int | None = None,
    head_size: int | None = None,
    hidden: int = 11008,
    rope: float = 10_000.0,
    attention_bias: bool = False,
    attention_dropout: float = 0.0,
    epsilon: float = 1e-6,
    tied: bool = False,
) -> nk.Node:
    """Llama, by default of seven billion parameters. It gives each token's logits for the next."""
    ids, mask = _inputs()
    attend = nk.attention(
        heads,
        causal=True,
        kv_heads=kv_heads,
        head_size=head_size,
        rope=rope,
        max_length=max_length,
        dropout=attention_dropout,
        use_bias=attention_bias,
        kernel_init=_SMALL,
        name="attention",
    )
    first, second, last = (
        nk.rms_norm(epsilon=epsilon, name=name) for name in ("attention_norm", "mlp_norm", "norm")
    )
    mlp = nk.swiglu(hidden, kernel_init=_SMALL, name="mlp")
    block = nk.residual(first >> attend.using(mask=mask)) >> nk.residual(second >> mlp)
    x = (
        ids
        >> nk.embedding(vocab_size, width, name="tokens")
        >> nk.repeat(depth, block, name="blocks")
    )
    return _logits(x >> last, vocab_size, tied)


def bert(
    *,
    vocab_size: int = 30522,
    max_length: int = 512,
    types: int = 2,
    width: int = 768,
    depth: int = 12,
    heads: int = 12,
    hidden: int = 3072,
    activation: Activation = EXACT_GELU,
    dropout: float = 0.1,
    attention_dropout: float = 0.1,
    epsilon: float = 1e-12,
    classes: int | None = None,
    head: str = "pooled",
) -> nk.Node | dict[str, nk.Node]:
    """BERT, by default the base model. It takes segment ids as the optional input "types".

    Without `classes` it gives `{"hidden": ..., "pooled": ...}`, and with them their logits.
    With `head="tokens"` nothing is pooled, and logits are for each token; with
    `head="vocabulary"` they are for the token at each place.
    """
    checks.choice("head", head, ("pooled", "tokens", "vocabulary"))
    ids, mask = _inputs()
    segments = nk.fallback(
        nk.input("types", (None, None), optional=True), nk.constant(np.zeros((1, 1), np.int32))
    )

    def norm(name: str) -> nk.Layer:
        return nk.layer_norm(epsilon=epsilon, name=name)

    drop = nk.dropout(dropout)
    attend = nk.attention(heads, dropout=attention_dropout, kernel_init=_SMALL, name="attention")
    block = (
        nk.residual(attend.using(mask=mask) >> drop)
        >> norm("attention_norm")
        >> nk.residual(feed_forward(width, hidden, activation) >> drop)
        >> norm("mlp_norm")
    )
    x = (
        nk.add(
            ids >> nk.embedding(vocab_size, width, name="tokens"),
            segments >> nk.embedding(types, width, name="segments"),
        )
        >> nk.learned_positions(max_length, name="positions")
        >> norm("norm")
        >> drop
        >> nk.repeat(depth, block, name="blocks")
    )
    if head == "vocabulary":
        if classes is not None:
            raise BadValueError('head="vocabulary" takes no classes.')
        x = x >> nk.dense(width, activation=activation, name="transform") >> norm("head_norm")
        return _logits(x, vocab_size, tied=True, use_bias=True)
    outputs = {"hidden": x}
    if head == "pooled":
        x = outputs["pooled"] = x[:, 0] >> nk.dense(width, activation="tanh", name="pooler")
    return outputs if classes is None else x >> drop >> nk.dense(classes, name="classifier")

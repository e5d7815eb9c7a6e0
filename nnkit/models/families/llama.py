"""Llama: a causal transformer with rotary positions, RMS norms and SwiGLU."""

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import decoders
from nnkit.models.families.blocks import Outputs, token_inputs
from nnkit.models.families.config import Config
from nnkit.models.families.family import Head
from nnkit.models.families.rope import Rope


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
    rope: Rope = 10_000.0,
    attention_bias: bool = False,
    attention_dropout: float = 0.0,
    epsilon: float = 1e-6,
    tied: bool = False,
    activation: Activation = "silu",
    mlp_bias: bool = False,
    classes: int | None = None,
    head: str | None = None,
    padding_id: int | None = None,
    classifier_dropout: float = 0.1,
) -> Outputs:
    """Llama, by default of seven billion parameters. It gives each token's logits for the next.

    Llama 3 is the same with `rope` as a dict of `nk.attention`'s. `classes` and `head` are those of
    `bert`, but "pooled" is a row's last token that is neither masked nor `padding_id`.
    `classifier_dropout` is that of a classifier of tokens.
    """
    ids, mask = token_inputs()

    def attend(window: int | None) -> nk.Fragment:
        return decoders.attention(
            heads,
            mask,
            kv_heads=kv_heads,
            head_size=head_size,
            rope=rope,
            max_length=max_length,
            window=window,
            dropout=attention_dropout,
            use_bias=attention_bias,
        )

    mlp = decoders.mlp(width, hidden, activation, mlp_bias)
    x = ids >> nk.embedding(vocab_size, width, name="tokens")
    x = x >> decoders.body(attend, mlp, decoders.windows(None, None, depth), epsilon)
    return decoders.outputs(
        x, (ids, mask), vocab_size, head, classes, tied, padding_id, classifier_dropout
    )


OPTIONS = {"attention_bias": "attention_bias", "mlp_bias": "mlp_bias"}


def _configured(config: Config, head: Head) -> Outputs:
    return llama(**decoders.options(config, head, 10_000.0, 2048), **config.options(OPTIONS))


LLAMA = decoders.family(_configured, decoders.architectures("Llama", "transformer."))

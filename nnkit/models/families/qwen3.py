"""Qwen3: Llama with an RMS norm of each head's query and key."""

from collections.abc import Sequence

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import decoders
from nnkit.models.families.blocks import Outputs, token_inputs
from nnkit.models.families.config import Config
from nnkit.models.families.family import Head
from nnkit.models.families.qwen2 import qwen_options
from nnkit.models.families.rope import Rope


def qwen3(
    *,
    vocab_size: int = 151936,
    max_length: int = 32768,
    width: int = 4096,
    depth: int = 32,
    heads: int = 32,
    kv_heads: int | None = None,
    head_size: int | None = 128,
    hidden: int = 22016,
    rope: Rope = 10_000.0,
    window: int | None = None,
    windowed: Sequence[bool] | None = None,
    attention_bias: bool = False,
    attention_dropout: float = 0.0,
    epsilon: float = 1e-6,
    tied: bool = False,
    activation: Activation = "silu",
    classes: int | None = None,
    head: str | None = None,
    padding_id: int | None = None,
    classifier_dropout: float = 0.1,
) -> Outputs:
    """Qwen3, with the options of `qwen2` and `llama`."""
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
            qk_norm=epsilon,
            use_bias=attention_bias,
        )

    mlp = decoders.mlp(width, hidden, activation)
    x = ids >> nk.embedding(vocab_size, width, name="tokens")
    x = x >> decoders.body(attend, mlp, decoders.windows(window, windowed, depth), epsilon)
    return decoders.outputs(
        x, (ids, mask), vocab_size, head, classes, tied, padding_id, classifier_dropout
    )


def _configured(config: Config, head: Head) -> Outputs:
    return qwen3(attention_bias=config.get("attention_bias", False), **qwen_options(config, head))


QWEN3 = decoders.family(_configured, decoders.architectures("Qwen3", "transformer."))

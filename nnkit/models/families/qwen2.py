"""Qwen2: Llama with biases on its queries, keys and values."""

from collections.abc import Sequence
from typing import Any

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import decoders
from nnkit.models.families.blocks import Outputs, token_inputs
from nnkit.models.families.config import Config
from nnkit.models.families.family import Head
from nnkit.models.families.rope import Rope, windowed_blocks


def qwen2(
    *,
    vocab_size: int = 151936,
    max_length: int = 32768,
    width: int = 4096,
    depth: int = 32,
    heads: int = 32,
    kv_heads: int | None = None,
    head_size: int | None = None,
    hidden: int = 22016,
    rope: Rope = 10_000.0,
    window: int | None = None,
    windowed: Sequence[bool] | None = None,
    attention_dropout: float = 0.0,
    epsilon: float = 1e-6,
    tied: bool = False,
    activation: Activation = "silu",
    classes: int | None = None,
    head: str | None = None,
    padding_id: int | None = None,
    classifier_dropout: float = 0.1,
) -> Outputs:
    """Qwen2 and Qwen2.5, with the options of `llama`. `windowed` says which blocks have the `window`."""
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
            use_bias=("query", "key", "value"),
        )

    mlp = decoders.mlp(width, hidden, activation)
    x = ids >> nk.embedding(vocab_size, width, name="tokens")
    x = x >> decoders.body(attend, mlp, decoders.windows(window, windowed, depth), epsilon)
    return decoders.outputs(
        x, (ids, mask), vocab_size, head, classes, tied, padding_id, classifier_dropout
    )


def qwen_options(config: Config, head: Head) -> dict[str, Any]:
    options = decoders.options(config, head, 10_000.0, 32768)
    window = config.nullable("sliding_window", 4096)
    first = config.get("max_window_layers", 28)
    windowed = [index >= first for index in range(options.get("depth", 32))]
    options["windowed"] = windowed_blocks(config, windowed)
    options["window"] = window if config.get("use_sliding_window") else None
    return options


def _configured(config: Config, head: Head) -> Outputs:
    config.require({"use_mrope": False})
    return qwen2(**qwen_options(config, head))


QWEN2 = decoders.family(_configured, decoders.architectures("Qwen2", "transformer."))

"""Mistral: Llama with a sliding window."""

from collections.abc import Sequence

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import decoders
from nnkit.models.families.blocks import Outputs, token_inputs
from nnkit.models.families.config import Config
from nnkit.models.families.family import Head
from nnkit.models.families.rope import Rope, windowed_blocks


def mistral(
    *,
    vocab_size: int = 32000,
    max_length: int = 131072,
    width: int = 4096,
    depth: int = 32,
    heads: int = 32,
    kv_heads: int | None = 8,
    head_size: int | None = None,
    hidden: int = 14336,
    rope: Rope = 10_000.0,
    window: int | None = 4096,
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
    """Mistral, by default of seven billion parameters: `llama` with a `window`.

    `windowed` says which blocks have it. By default all do.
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
            use_bias=False,
        )

    mlp = decoders.mlp(width, hidden, activation)
    x = ids >> nk.embedding(vocab_size, width, name="tokens")
    x = x >> decoders.body(attend, mlp, decoders.windows(window, windowed, depth), epsilon)
    return decoders.outputs(
        x, (ids, mask), vocab_size, head, classes, tied, padding_id, classifier_dropout
    )


def _configured(config: Config, head: Head) -> Outputs:
    options = decoders.options(config, head, 10_000.0, 131072)
    windowed = windowed_blocks(config, [True] * options.get("depth", 32))
    return mistral(window=config.nullable("sliding_window", 4096), windowed=windowed, **options)


MISTRAL = decoders.family(_configured, decoders.architectures("Mistral"))

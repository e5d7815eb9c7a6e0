"""Mistral: Llama with a sliding window."""

from collections.abc import Sequence

from nnkit.layers.activations import Activation
from nnkit.models.families import decoders
from nnkit.models.families.config import Config, Options, read_windowed
from nnkit.models.families.family import FAMILIES, HeadSpec
from nnkit.models.families.parts import Outputs, Rope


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
    return decoders.llama_like(**locals())


def _derive(config: Config, head: HeadSpec, options: Options) -> Options:
    return decoders.derive(config, head, options) | {
        "windowed": read_windowed(config, options["depth"], lambda index: True),
        "window": config.nullable("sliding_window", options["window"]),
    }


FAMILIES["mistral"] = decoders.family(
    mistral, decoders.LLAMA_OPTIONS, decoders.architectures("Mistral"), derive=_derive
)

"""Qwen2: Llama with biases on its queries, keys and values."""

from collections.abc import Sequence

from nnkit.layers.activations import Activation
from nnkit.models.families import decoders
from nnkit.models.families.config import Config, Options, read_windowed
from nnkit.models.families.family import FAMILIES, HeadSpec
from nnkit.models.families.parts import Outputs, Rope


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
    return decoders.llama_like(**locals(), attention_bias=("query", "key", "value"))


def derive(config: Config, head: HeadSpec, options: Options) -> Options:
    """Llama's derived options, and a window for the blocks from `max_window_layers` on."""
    window = config.nullable("sliding_window", 4096)
    first = config.get("max_window_layers", 28)
    return decoders.derive(config, head, options) | {
        "windowed": read_windowed(config, options["depth"], lambda index: index >= first),
        "window": window if config.get("use_sliding_window") else None,
    }


ARCHITECTURES = decoders.architectures("Qwen2", "transformer.")
FIXED = decoders.FIXED | {"use_mrope": False}
FAMILIES["qwen2"] = decoders.family(
    qwen2, decoders.LLAMA_OPTIONS, ARCHITECTURES, fixed=FIXED, derive=derive
)

"""Qwen3: Llama with an RMS norm of each head's query and key."""

from collections.abc import Sequence

from nnkit.layers.activations import Activation
from nnkit.models.families import decoders, qwen2
from nnkit.models.families.family import FAMILIES
from nnkit.models.families.parts import Outputs, Rope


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
    return decoders.llama_like(**locals(), qk_norm=epsilon)


OPTIONS = decoders.LLAMA_OPTIONS | {"attention_bias": "attention_bias"}
ARCHITECTURES = decoders.architectures("Qwen3", "transformer.")
FAMILIES["qwen3"] = decoders.family(qwen3, OPTIONS, ARCHITECTURES, derive=qwen2.derive)

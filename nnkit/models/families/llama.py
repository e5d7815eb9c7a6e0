"""Llama: a causal transformer with rotary positions, RMS norms and SwiGLU."""

from nnkit.layers.activations import Activation
from nnkit.models.families import decoders
from nnkit.models.families.config import same_names
from nnkit.models.families.family import FAMILIES
from nnkit.models.families.parts import Outputs, Rope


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
    return decoders.llama_like(**locals())


OPTIONS = decoders.LLAMA_OPTIONS | same_names("attention_bias mlp_bias")
FAMILIES["llama"] = decoders.family(llama, OPTIONS, decoders.architectures("Llama", "transformer."))

"""MPNet: RoBERTa without segments, and with T5's bias for relative positions."""

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import encoders, links, parts, roberta
from nnkit.models.families.family import FAMILIES
from nnkit.models.families.parts import EXACT_GELU, Outputs
from nnkit.models.families.quirks import counted_positions


def mpnet(
    *,
    vocab_size: int = 30527,
    max_length: int = 512,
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
) -> Outputs:
    """MPNet, with the options of `bert`. Tokens of id 1 are padding, and take no position."""
    ids, mask = parts.token_inputs()
    x = ids >> nk.embedding(vocab_size, width, name="tokens")
    x = x >> counted_positions(max_length, padding_id=1, name="positions").using(ids=ids)
    mlp = parts.mlp(width, hidden, activation)
    bias = nk.relative_position_bias(heads, name="distances")
    x = encoders.body(x, mask, depth, heads, mlp, dropout, attention_dropout, epsilon, bias)
    return roberta.outputs(x, head, classes, vocab_size, width, epsilon, dropout)


# transformers uses 32 buckets, whatever the size of the table.
FIXED = encoders.FIXED | {"relative_attention_num_buckets": 32}
TENSORS = encoders.TENSORS | {"encoder.relative_attention_bias": links.embedding("distances")}
BLOCK = {
    "attention": links.attention("attn.q attn.k attn.v attn.o"),
    "attention.LayerNorm": links.norm("attention_norm"),
}
TENSORS |= links.blocks("encoder.layer", BLOCK)
ARCHITECTURES = roberta.architectures("MPNet", "mpnet.")
FAMILIES["mpnet"] = encoders.family(
    mpnet, encoders.OPTIONS, ARCHITECTURES, tensors=TENSORS, fixed=FIXED, derive=roberta.derive
)

"""MPNet: RoBERTa without segments, and with T5's bias for relative positions."""

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import encoders, links
from nnkit.models.families.blocks import (
    EXACT_GELU,
    SMALL_NORMAL,
    Outputs,
    feed_forward,
    post_norm_block,
    token_inputs,
)
from nnkit.models.families.config import Config
from nnkit.models.families.family import Family, Head
from nnkit.models.families.quirks import counted_positions
from nnkit.models.families.roberta import architectures, roberta_outputs

PADDING_ID = 1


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
    ids, mask = token_inputs()
    x = (
        ids
        >> nk.embedding(vocab_size, width, name="tokens")
        >> counted_positions(max_length, PADDING_ID, name="positions").using(ids=ids)
        >> nk.layer_norm(epsilon=epsilon, name="norm")
        >> nk.dropout(dropout)
    )
    bias = x >> nk.relative_position_bias(heads, name="distances")
    attend = nk.attention(
        heads, dropout=attention_dropout, kernel_init=SMALL_NORMAL, name="attention"
    )
    mlp = feed_forward(width, hidden, activation)
    block = post_norm_block(attend.using(mask=mask, bias=bias), mlp, epsilon, dropout)
    x = x >> nk.repeat(depth, block, name="blocks")
    return roberta_outputs(x, head, classes, vocab_size, width, epsilon, dropout)


# transformers uses 32 buckets, whatever the size of the table.
FIXED = encoders.FIXED | {"relative_attention_num_buckets": 32}
TENSORS = encoders.TENSORS | {
    "encoder.relative_attention_bias": links.table("distances"),
    "encoder.layer.{}.attention": links.attention(
        "blocks/{}/attention", "attn.q attn.k attn.v attn.o"
    ),
    "encoder.layer.{}.attention.LayerNorm": links.norm("blocks/{}/attention_norm"),
}


def _configured(config: Config, head: Head) -> Outputs:
    options = config.options(encoders.OPTIONS)
    options["max_length"] = options.get("max_length", 512) - PADDING_ID - 1
    return mpnet(head=encoders.head_option(config, head), classes=head.classes, **options)


MPNET = Family(_configured, architectures("MPNet", "mpnet."), TENSORS, FIXED, encoders.SPARE)

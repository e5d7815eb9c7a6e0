"""GPT-2: a causal transformer with learned positions."""

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import decoders, links
from nnkit.models.families.blocks import (
    SMALL_NORMAL,
    Outputs,
    feed_forward,
    pre_norm_block,
    token_inputs,
)
from nnkit.models.families.config import Config
from nnkit.models.families.family import Architecture, Family, Head
from nnkit.models.families.heads import ANSWERS, CLASSIFIER, LM_HEAD


def gpt2(
    *,
    vocab_size: int = 50257,
    max_length: int = 1024,
    width: int = 768,
    depth: int = 12,
    heads: int = 12,
    hidden: int | None = None,
    activation: Activation = "gelu",
    dropout: float = 0.1,
    attention_dropout: float = 0.1,
    embedding_dropout: float = 0.1,
    epsilon: float = 1e-5,
    tied: bool = True,
    classes: int | None = None,
    head: str | None = None,
    padding_id: int | None = None,
    classifier_dropout: float = 0.1,
) -> Outputs:
    """GPT-2, by default the small one. It gives each token's logits for the next.

    `classes`, `head` and `padding_id` are those of `llama`.
    """
    ids, mask = token_inputs()
    attend = nk.attention(
        heads, causal=True, dropout=attention_dropout, kernel_init=SMALL_NORMAL, name="attention"
    )
    mlp = feed_forward(width, hidden or 4 * width, activation)
    x = (
        ids
        >> nk.embedding(vocab_size, width, name="tokens")
        >> nk.learned_positions(max_length, name="positions")
        >> nk.dropout(embedding_dropout)
        >> nk.repeat(
            depth, pre_norm_block(attend.using(mask=mask), mlp, epsilon, dropout), name="blocks"
        )
        >> nk.layer_norm(epsilon=epsilon, name="norm")
    )
    return decoders.outputs(
        x, (ids, mask), vocab_size, head, classes, tied, padding_id, classifier_dropout
    )


OPTIONS = {
    "vocab_size": "vocab_size",
    "n_positions": "max_length",
    "n_embd": "width",
    "n_layer": "depth",
    "n_head": "heads",
    "n_inner": "hidden",
    "activation_function": "activation",
    "resid_pdrop": "dropout",
    "attn_pdrop": "attention_dropout",
    "embd_pdrop": "embedding_dropout",
    "layer_norm_epsilon": "epsilon",
    # Other spellings. They come last, as they win in transformers.
    "max_position_embeddings": "max_length",
    "hidden_size": "width",
    "num_hidden_layers": "depth",
    "num_attention_heads": "heads",
}
FIXED = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "is_causal": True,
}

# GPT-2's blocks store their kernels as nnkit does, `(inputs, outputs)`.
TENSORS = {
    "wte": links.table("tokens"),
    "wpe": links.table("positions"),
    "h.{}.ln_1": links.norm("blocks/{}/attention_norm"),
    "h.{}.attn.c_attn": links.fused(
        *(f"blocks/{{}}/attention/{part}_" for part in ("query", "key", "value")),
        kernel=links.UNCHANGED,
    ),
    "h.{}.attn.c_proj": links.weights("blocks/{}/attention/output_", links.UNCHANGED),
    "h.{}.ln_2": links.norm("blocks/{}/mlp_norm"),
    "h.{}.mlp.c_fc": links.weights("blocks/{}/up/", links.UNCHANGED),
    "h.{}.mlp.c_proj": links.weights("blocks/{}/down/", links.UNCHANGED),
    "ln_f": links.norm("norm"),
}
BODY = "transformer."
ARCHITECTURES = {
    "GPT2LMHeadModel": Architecture("vocabulary", BODY, LM_HEAD, ("lm_head.weight", "wte.weight")),
    "GPT2Model": Architecture("tokens"),
    "GPT2ForSequenceClassification": Architecture("pooled", BODY, decoders.SCORE),
    "GPT2ForTokenClassification": Architecture("tokens", BODY, CLASSIFIER),
    "GPT2ForQuestionAnswering": Architecture("answers", BODY, ANSWERS),
}


def _configured(config: Config, head: Head) -> Outputs:
    return gpt2(**config.options(OPTIONS), **decoders.head_options(config, head))


SPARE = r"h\.\d+\.attn\.(masked_)?bias|lm_head\.weight"
GPT2 = Family(_configured, ARCHITECTURES, TENSORS, FIXED, SPARE)

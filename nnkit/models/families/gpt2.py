"""GPT-2: a causal transformer with learned positions."""

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import decoders, links, parts
from nnkit.models.families.config import SIZES, TEXT
from nnkit.models.families.family import FAMILIES, Architecture, Family
from nnkit.models.families.parts import Outputs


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
    ids, mask = parts.token_inputs()
    attend = parts.attention(heads, causal=True, dropout=attention_dropout).using(mask=mask)
    mlp = parts.mlp(width, hidden or 4 * width, activation)
    x = (
        ids
        >> nk.embedding(vocab_size, width, name="tokens")
        >> nk.learned_positions(max_length, name="positions")
        >> nk.dropout(embedding_dropout)
        >> parts.pre_norm_blocks(depth, attend, mlp, epsilon, dropout)
        >> nk.layer_norm(epsilon=epsilon, name="norm")
    )
    return decoders.outputs(
        x, ids, mask, vocab_size, head, classes, tied, padding_id, classifier_dropout
    )


OPTIONS = decoders.HEAD_OPTIONS | {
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
    **TEXT,
    **SIZES,
}
FIXED = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "is_causal": True,
}
# GPT-2's blocks store their kernels as nnkit does, `(inputs, outputs)`.
BLOCK = {
    "ln_1": links.norm("attention_norm"),
    "attn.c_attn": links.fused(*links.QKV, kernel=links.UNCHANGED),
    "attn.c_proj": links.linear("attention/output_", links.UNCHANGED),
    "ln_2": links.norm("mlp_norm"),
    "mlp.c_fc": links.linear("up/", links.UNCHANGED),
    "mlp.c_proj": links.linear("down/", links.UNCHANGED),
}
TENSORS = links.blocks("h", BLOCK) | {
    "wte": links.embedding("tokens"),
    "wpe": links.embedding("positions"),
    "ln_f": links.norm("norm"),
}
TIE = ("lm_head.weight", "wte.weight")
ARCHITECTURES = {
    "GPT2LMHeadModel": Architecture("vocabulary", "transformer.", links.LM_HEAD, TIE),
    "GPT2Model": Architecture("tokens"),
    "GPT2ForSequenceClassification": Architecture("pooled", "transformer.", decoders.SCORE),
    "GPT2ForTokenClassification": Architecture("tokens", "transformer.", links.CLASSIFIER),
    "GPT2ForQuestionAnswering": Architecture("answers", "transformer.", links.ANSWERS),
}
SPARE = r"h\.\d+\.attn\.(masked_)?bias|lm_head\.weight"
FAMILIES["gpt2"] = Family(gpt2, OPTIONS, ARCHITECTURES, TENSORS, FIXED, SPARE)

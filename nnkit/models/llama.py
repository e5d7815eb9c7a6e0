"""Llama: a causal transformer with rotary positions, RMS norms and SwiGLU."""

import nnkit as nk
from nnkit.models import links
from nnkit.models.blocks import SMALL_NORMAL, token_inputs, token_logits
from nnkit.models.config import Config
from nnkit.models.family import Family, Tensors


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
    rope: float = 10_000.0,
    attention_bias: bool = False,
    attention_dropout: float = 0.0,
    epsilon: float = 1e-6,
    tied: bool = False,
) -> nk.Node:
    """Llama, by default of seven billion parameters. It gives each token's logits for the next."""
    ids, mask = token_inputs()
    attend = nk.attention(
        heads,
        causal=True,
        kv_heads=kv_heads,
        head_size=head_size,
        rope=rope,
        max_length=max_length,
        dropout=attention_dropout,
        use_bias=attention_bias,
        kernel_init=SMALL_NORMAL,
        name="attention",
    )

    def norm(name: str) -> nk.Layer:
        return nk.rms_norm(epsilon=epsilon, name=name)

    mlp = nk.swiglu(hidden, kernel_init=SMALL_NORMAL, name="mlp")
    attention_half = nk.residual(norm("attention_norm") >> attend.using(mask=mask))
    mlp_half = nk.residual(norm("mlp_norm") >> mlp)
    x = (
        ids
        >> nk.embedding(vocab_size, width, name="tokens")
        >> nk.repeat(depth, attention_half >> mlp_half, name="blocks")
        >> norm("norm")
    )
    return token_logits(x, vocab_size, tied)


OPTIONS = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_length",
    "hidden_size": "width",
    "num_hidden_layers": "depth",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_size",
    "intermediate_size": "hidden",
    "rope_theta": "rope",
    "attention_bias": "attention_bias",
    "attention_dropout": "attention_dropout",
    "rms_norm_eps": "epsilon",
    "tie_word_embeddings": "tied",
}
PLAIN_ROPE = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1}
FIXED = {"hidden_act": "silu", "mlp_bias": False, "is_causal": True, **PLAIN_ROPE}
HARMLESS = "pretraining_tp is_llama_config rope_interleaved max_sequence_length".split()
TENSORS = {
    "embed_tokens": links.table("tokens"),
    "layers.{}.input_layernorm": links.norm("blocks/{}/attention_norm"),
    "layers.{}.self_attn.q_proj": links.weights("blocks/{}/attention/query_"),
    "layers.{}.self_attn.k_proj": links.weights("blocks/{}/attention/key_"),
    "layers.{}.self_attn.v_proj": links.weights("blocks/{}/attention/value_"),
    "layers.{}.self_attn.o_proj": links.weights("blocks/{}/attention/output_"),
    "layers.{}.post_attention_layernorm": links.norm("blocks/{}/mlp_norm"),
    "layers.{}.mlp.gate_proj": links.weights("blocks/{}/mlp/gate_"),
    "layers.{}.mlp.up_proj": links.weights("blocks/{}/mlp/up_"),
    "layers.{}.mlp.down_proj": links.weights("blocks/{}/mlp/down_"),
    "norm": links.norm("norm"),
    "lm_head": links.weights("head/"),
}


def _configured(config: Config, tensors: Tensors) -> nk.Node:
    config.architecture(["LlamaForCausalLM"])
    # As in transformers, the older spelling replaces the newer one whole.
    rope = config.section("rope_scaling", "rope_parameters")
    rope.require(PLAIN_ROPE)
    options = config.options(OPTIONS) | rope.options({"rope_theta": "rope"})
    if options.get("tied"):
        options["tied"] = tensors.can_tie("lm_head.weight", "embed_tokens.weight")
    return llama(**options)


LLAMA = Family(
    _configured,
    FIXED,
    HARMLESS,
    TENSORS,
    prefix="model.",
    spare=r".*rotary_emb\.inv_freq|lm_head\.weight",
)

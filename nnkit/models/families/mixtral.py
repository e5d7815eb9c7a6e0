"""Mixtral: Mistral with a mixture of experts in each block."""

import numpy as np

import nnkit as nk
from nnkit.models.families import decoders, links, quirks
from nnkit.models.families.blocks import Outputs, token_inputs
from nnkit.models.families.config import Config
from nnkit.models.families.family import Head
from nnkit.models.families.rope import Rope


def mixtral(
    *,
    vocab_size: int = 32000,
    max_length: int = 131072,
    width: int = 4096,
    depth: int = 32,
    heads: int = 32,
    kv_heads: int | None = 8,
    head_size: int | None = None,
    hidden: int = 14336,
    rope: Rope = 1_000_000.0,
    window: int | None = None,
    experts: int = 8,
    top_k: int = 2,
    balance: float = 0.001,
    jitter: float = 0.0,
    attention_dropout: float = 0.0,
    epsilon: float = 1e-5,
    tied: bool = False,
    classes: int | None = None,
    head: str | None = None,
    padding_id: int | None = None,
    classifier_dropout: float = 0.1,
) -> Outputs:
    """Mixtral, by default 8x7B: `mistral` with `nk.moe` for its feed-forward layers.

    `balance` weighs the mean of the blocks' balancing losses. In training, each input of the
    experts and their router is multiplied by a random factor within `jitter` of 1.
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

    moe = nk.moe(experts, hidden, top_k=top_k, balance=balance / max(depth, 1), name="mlp")
    mlp = moe.using(mask=mask)
    if jitter:
        mlp = quirks.jitter(jitter, name="jitter") >> mlp
    x = ids >> nk.embedding(vocab_size, width, name="tokens")
    x = x >> decoders.body(attend, mlp, decoders.windows(window, None, depth), epsilon)
    return decoders.outputs(
        x, (ids, mask), vocab_size, head, classes, tied, padding_id, classifier_dropout
    )


OPTIONS = {
    "sliding_window": "window",
    "num_local_experts": "experts",
    "num_experts": "experts",
    "router_jitter_noise": "jitter",
    "num_experts_per_tok": "top_k",
    "router_aux_loss_coef": "balance",
}
STACKED = links.Conversion(
    lambda *tensors: [np.stack(tensors).swapaxes(1, 2)], lambda leaf: list(leaf.swapaxes(1, 2))
)
TENSORS = decoders.TENSORS | {
    "layers.{}.block_sparse_moe.gate": links.weights("blocks/{}/mlp/router_"),
    "layers.{}.block_sparse_moe.experts.*.w1": links.weights("blocks/{}/mlp/gate_", STACKED),
    "layers.{}.block_sparse_moe.experts.*.w3": links.weights("blocks/{}/mlp/up_", STACKED),
    "layers.{}.block_sparse_moe.experts.*.w2": links.weights("blocks/{}/mlp/down_", STACKED),
}


def _configured(config: Config, head: Head) -> Outputs:
    config.require({"hidden_act": "silu"})
    options = decoders.options(config, head, 1_000_000.0, 131072)
    options.pop("activation", None)
    return mixtral(**options, **config.options(OPTIONS))


MIXTRAL = decoders.family(_configured, decoders.architectures("Mixtral"), TENSORS)

"""Mixtral: Mistral with a mixture of experts in each block."""

import numpy as np

import nnkit as nk
from nnkit.models.families import decoders, links, quirks
from nnkit.models.families.family import FAMILIES
from nnkit.models.families.parts import Outputs, Rope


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
    options = dict(locals())
    del options["experts"], options["top_k"], options["balance"], options["jitter"]
    layer = nk.moe(experts, hidden, top_k=top_k, balance=balance / max(depth, 1), name="mlp")

    def moe(mask: nk.Node) -> nk.Fragment:
        routed = layer.using(mask=mask)
        return quirks.jitter(jitter, name="jitter") >> routed if jitter else routed

    return decoders.llama_like(**options, moe=moe)


OPTIONS = decoders.OPTIONS | {
    "sliding_window": "window",
    "num_local_experts": "experts",
    "num_experts": "experts",
    "router_jitter_noise": "jitter",
    "num_experts_per_tok": "top_k",
    "router_aux_loss_coef": "balance",
}
FIXED = decoders.FIXED | {"hidden_act": "silu"}
STACKED = links.Conversion(
    lambda *tensors: [np.stack(tensors).swapaxes(1, 2)], lambda leaf: list(leaf.swapaxes(1, 2))
)
MOE = {
    "block_sparse_moe.gate": links.linear("mlp/router_"),
    "block_sparse_moe.experts.*.w1": links.linear("mlp/gate_", STACKED),
    "block_sparse_moe.experts.*.w3": links.linear("mlp/up_", STACKED),
    "block_sparse_moe.experts.*.w2": links.linear("mlp/down_", STACKED),
}
TENSORS = decoders.TENSORS | links.blocks("layers", MOE)
MODULES = decoders.TENSORS | links.blocks("layers", {"mlp.gate": links.linear("mlp/router_")})
# transformers 5 holds all the experts in two tensors, which are no modules.
MODULES = {name: rows for name, rows in MODULES.items() if not name.endswith("_proj")}
FAMILIES["mixtral"] = decoders.family(
    mixtral,
    OPTIONS,
    decoders.architectures("Mixtral"),
    tensors=TENSORS,
    fixed=FIXED,
    modules=MODULES,
)

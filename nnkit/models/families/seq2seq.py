"""What the encoder-decoders share. They take "source", its optional "source_mask", and "ids"."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import links
from nnkit.models.families.blocks import SMALL_NORMAL, feed_forward, token_inputs
from nnkit.models.families.quirks import layer_drop

HEADS = ("vocabulary", "decoder", "pooled", "answers")


def text_inputs(head: str, start_id: int) -> tuple[nk.Node, nk.Node, nk.Node]:
    """The encoder's ids and mask, and the decoder's ids.

    A head that reads one text takes it as "ids", and the decoder gets it too, one step late.
    """
    if head in ("vocabulary", "decoder"):
        return *token_inputs("source", "source_mask"), nk.input("ids", (None, None))
    ids, mask = token_inputs()
    start = nk.constant(np.full((1, 1), start_id, np.int32))
    return ids, mask, nk.concatenate(start, ids, axis=1)[:, :-1]


def _stack(depth: int, block: nk.Fragment, rate: float) -> nk.Fragment:
    """Blocks of which a step of training skips each with probability `rate`."""
    skip = layer_drop(rate, name="layer_drop")
    return nk.repeat(depth, (lambda x: skip(x, x >> block)) if rate else block, name="blocks")


class Blocks(NamedTuple):
    """The blocks of BART and Whisper, which differ in where their norms stand."""

    normed: Callable[[str, nk.Fragment, float, float], nk.Fragment]
    width: int
    activation: Activation
    dropout: float
    attention_dropout: float
    activation_dropout: float
    use_bias: bool | tuple[str, ...] = True

    def _attention(self, name: str, heads: int, causal: bool, **given: object) -> nk.Fragment:
        attend = nk.attention(
            heads,
            causal=causal,
            dropout=self.attention_dropout,
            use_bias=self.use_bias,
            kernel_init=SMALL_NORMAL,
            name=name,
        )
        present = {name: node for name, node in given.items() if node is not None}
        return self.normed(name, attend.using(**present), 1e-5, self.dropout)

    def _mlp(self, hidden: int) -> nk.Fragment:
        mlp = feed_forward(self.width, hidden, self.activation, self.activation_dropout)
        return self.normed("mlp", mlp, 1e-5, self.dropout)

    def encoder(
        self, depth: int, heads: int, hidden: int, rate: float, mask: nk.Node | None
    ) -> nk.Fragment:
        block = self._attention("attention", heads, False, mask=mask) >> self._mlp(hidden)
        return _stack(depth, block, rate)

    def decoder(
        self,
        depth: int,
        heads: int,
        hidden: int,
        rate: float,
        encoded: nk.Node,
        mask: nk.Node | None,
    ) -> nk.Fragment:
        cross = self._attention("cross_attention", heads, False, context=encoded, mask=mask)
        block = self._attention("attention", heads, True) >> cross >> self._mlp(hidden)
        return _stack(depth, block, rate)


OPTIONS = {
    "vocab_size": "vocab_size",
    "d_model": "width",
    "encoder_layers": "depth",
    "encoder_attention_heads": "heads",
    "encoder_ffn_dim": "hidden",
    "decoder_layers": "decoder_depth",
    "decoder_attention_heads": "decoder_heads",
    "decoder_ffn_dim": "decoder_hidden",
    "activation_function": "activation",
    "dropout": "dropout",
    "attention_dropout": "attention_dropout",
    "activation_dropout": "activation_dropout",
    "encoder_layerdrop": "layer_drop",
    "decoder_layerdrop": "decoder_layer_drop",
    # Other spellings. They come last, as they win in transformers.
    "hidden_size": "width",
    "num_hidden_layers": "depth",
    "num_attention_heads": "heads",
}
FIXED: dict[str, object] = {"is_causal": None}  # transformers would apply it to both sides
_PROJECTIONS = "q_proj k_proj v_proj out_proj"
BLOCK_TENSORS = {
    "layers.{}.self_attn": links.attention("blocks/{}/attention", _PROJECTIONS),
    "layers.{}.self_attn_layer_norm": links.norm("blocks/{}/attention_norm"),
    "layers.{}.encoder_attn": links.attention("blocks/{}/cross_attention", _PROJECTIONS),
    "layers.{}.encoder_attn_layer_norm": links.norm("blocks/{}/cross_attention_norm"),
    "layers.{}.fc1": links.weights("blocks/{}/up/"),
    "layers.{}.fc2": links.weights("blocks/{}/down/"),
    "layers.{}.final_layer_norm": links.norm("blocks/{}/mlp_norm"),
}
SHARED = "shared.weight"
COPIES = dict.fromkeys(["encoder.embed_tokens.weight", "decoder.embed_tokens.weight"], SHARED)
TIE = ("lm_head.weight", SHARED)


def both_sides(modules: links.LinksByModule) -> dict[str, list[links.Link]]:
    return links.within("encoder", "encoder", modules) | links.within("decoder", "decoder", modules)

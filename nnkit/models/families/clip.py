"""CLIP: a transformer of images and one of text, trained to agree."""

from typing import Any

import numpy as np

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import links
from nnkit.models.families.blocks import (
    SMALL_NORMAL,
    Outputs,
    feed_forward,
    pre_norm_block,
    token_inputs,
)
from nnkit.models.families.config import Config
from nnkit.models.families.family import Architecture, Family, Head
from nnkit.models.families.heads import CLASSIFIER, chosen
from nnkit.models.families.quirks import first_token, quick_gelu

QUICK_GELU = quick_gelu()


def clip(
    *,
    size: int = 224,
    channels: int = 3,
    patch: int = 32,
    width: int = 768,
    depth: int = 12,
    heads: int = 12,
    hidden: int = 3072,
    activation: Activation = QUICK_GELU,
    attention_dropout: float = 0.0,
    epsilon: float = 1e-5,
    vocab_size: int = 49408,
    max_length: int = 77,
    text_width: int = 512,
    text_depth: int = 12,
    text_heads: int = 8,
    text_hidden: int = 2048,
    text_activation: Activation = QUICK_GELU,
    text_attention_dropout: float = 0.0,
    text_epsilon: float = 1e-5,
    end_id: int | None = 49407,
    features: int | None = 512,
    classes: int | None = None,
    head: str | None = None,
) -> Outputs:
    """CLIP, by default with ViT-B/32. It takes "images", "ids" and the optional "mask".

    It gives `{"image_embeds": ..., "text_embeds": ..., "logits": ...}`: vectors of unit length with
    so many `features`, and a score for each image and each text. A text is read at its first
    `end_id` or, for None, its largest id. With `classes` it tells them from an image alone.

    `head="image"` or `"text"` is one tower, and gives "hidden", "pooled" and, unless `features` is
    None, that tower's vectors before they are normalized.
    """
    default = "similarity" if classes is None else "pooled"
    head = chosen(head or default, classes, ("similarity", "pooled", "image", "text"))

    def image_tower(images: nk.Node) -> dict[str, nk.Node]:
        attend = nk.attention(heads, dropout=attention_dropout, name="attention")
        block = pre_norm_block(attend, feed_forward(width, hidden, activation), epsilon, 0.0)
        patches = images >> nk.conv(width, patch, strides=patch, use_bias=False, name="patches")
        token = nk.parameter((1, 1, width), SMALL_NORMAL, name="class_token")
        x = (
            nk.concatenate(token, patches >> nk.reshape((-1, width)), axis=1)
            >> nk.learned_positions((size // patch) ** 2 + 1, name="positions")
            >> nk.layer_norm(epsilon=epsilon, name="embedding_norm")
            >> nk.repeat(depth, block, name="blocks")
        )
        return {"hidden": x, "pooled": x[:, 0] >> nk.layer_norm(epsilon=epsilon, name="norm")}

    def text_tower(ids: nk.Node, mask: nk.Node) -> dict[str, nk.Node]:
        attend = nk.attention(
            text_heads, causal=True, dropout=text_attention_dropout, name="attention"
        )
        mlp = feed_forward(text_width, text_hidden, text_activation)
        block = pre_norm_block(attend.using(mask=mask), mlp, text_epsilon, 0.0)
        x = (
            ids
            >> nk.embedding(vocab_size, text_width, name="tokens")
            >> nk.learned_positions(max_length, name="positions")
            >> nk.repeat(text_depth, block, name="blocks")
            >> nk.layer_norm(epsilon=text_epsilon, name="norm")
        )
        return {"hidden": x, "pooled": first_token(end_id, name="pooled")(x, ids)}

    images = nk.input("images", (None, size, size, channels))
    towers = {
        "image": nk.block(image_tower, name="image")(images),
        "text": nk.block(text_tower, name="text")(*token_inputs()),
    }
    if head == "pooled":
        mean = towers["image"]["hidden"][:, 1:] >> nk.mean(1, name="pooled")
        return mean if classes is None else mean >> nk.dense(classes, name="classifier")
    for name, tower in towers.items():
        if features is not None:
            projection = nk.dense(features, use_bias=False, name=f"{name}_projection")
            tower[f"{name}_embeds"] = tower["pooled"] >> projection
    if head in towers:
        return towers[head]
    image, text = (
        tower.get(f"{name}_embeds", tower["pooled"]) >> nk.l2_normalize(name=f"{name}_embeds")
        for name, tower in towers.items()
    )
    scale = nk.parameter((), nk.initializers.full(2.6592), name="logit_scale") >> nk.exp()
    logits = nk.matmul(nk.multiply(image, scale), text, transpose_b=True, name="logits")
    return {"image_embeds": image, "text_embeds": text, "logits": logits}


TOWER = {
    "hidden_size": "width",
    "num_hidden_layers": "depth",
    "num_attention_heads": "heads",
    "intermediate_size": "hidden",
    "hidden_act": "activation",
    "attention_dropout": "attention_dropout",
    "layer_norm_eps": "epsilon",
}
TEXT_OPTIONS = {key: f"text_{option}" for key, option in TOWER.items()} | {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_length",
}
FIXED = {"is_causal": None}
TOKEN = links.Conversion(lambda vector: [vector[None, None]], lambda leaf: [leaf[0, 0]])
TOWER_TENSORS = {
    "embeddings": links.single("class_embedding", "class_token/value", TOKEN),
    "embeddings.patch_embedding": links.weights("patches/"),
    "embeddings.token_embedding": links.table("tokens"),
    "embeddings.position_embedding": links.table("positions"),
    "pre_layrnorm": links.norm("embedding_norm"),
    "encoder.layers.{}.layer_norm1": links.norm("blocks/{}/attention_norm"),
    "encoder.layers.{}.self_attn": links.attention(
        "blocks/{}/attention", "q_proj k_proj v_proj out_proj"
    ),
    "encoder.layers.{}.layer_norm2": links.norm("blocks/{}/mlp_norm"),
    "encoder.layers.{}.mlp.fc1": links.weights("blocks/{}/up/"),
    "encoder.layers.{}.mlp.fc2": links.weights("blocks/{}/down/"),
}
IMAGE_TENSORS = TOWER_TENSORS | {"post_layernorm": links.norm("norm")}
TEXT_TENSORS = TOWER_TENSORS | {"final_layer_norm": links.norm("norm")}
IMAGE_PROJECTION = {"visual_projection": links.weights("image_projection/")}
TEXT_PROJECTION = {"text_projection": links.weights("text_projection/")}
SCALE = {"": links.single("logit_scale", "logit_scale/value")}
SPARE = r".*embeddings\.position_ids|vision_model\.post_layernorm\..*"


def _image_options(config: Config) -> dict[str, Any]:
    config.require(FIXED)
    sides = {"size": config.side("image_size", 224), "patch": config.side("patch_size", 32)}
    return sides | config.options(TOWER | {"num_channels": "channels"})


def _text_options(config: Config) -> dict[str, Any]:
    config.require(FIXED)
    end_id = config.get("eos_token_id", 49407)
    # The first configs had 2 here by mistake. Their true end is the last token of the vocabulary.
    return config.options(TEXT_OPTIONS) | {"end_id": None if end_id == 2 else end_id}


def _configured(config: Config, head: Head) -> Outputs:
    return clip(
        features=config.get("projection_dim", 512),
        head=head.name,
        classes=head.classes,
        **_image_options(config.section("vision_config_dict", "vision_config")),
        **_text_options(config.section("text_config_dict", "text_config")),
    )


def _configured_tower(config: Config, head: Head) -> Outputs:
    tower, _, projected = head.name.partition(" ")
    options = _image_options(config) if tower == "image" else _text_options(config)
    features = config.get("projection_dim", 512) if projected else None
    return clip(features=features, head=tower, **options)


def _with_unused_norm(config: dict[str, object], tensors: dict[str, np.ndarray]) -> None:
    """transformers' classifier holds the image tower's last norm, and never uses it."""
    scale = tensors["vision_model.pre_layrnorm.weight"]
    tensors.setdefault("vision_model.post_layernorm.weight", np.ones_like(scale))
    tensors.setdefault("vision_model.post_layernorm.bias", np.zeros_like(scale))


CLIP = Family(
    _configured,
    {
        "CLIPModel": Architecture("similarity", "", IMAGE_PROJECTION | TEXT_PROJECTION | SCALE),
        "CLIPForImageClassification": Architecture("pooled", "", CLASSIFIER),
    },
    links.within("vision_model", "image", IMAGE_TENSORS)
    | links.within("text_model", "text", TEXT_TENSORS),
    FIXED,
    SPARE,
    complete=_with_unused_norm,
)
CLIP_VISION = Family(
    _configured_tower,
    {
        "CLIPVisionModel": Architecture("image"),
        "CLIPVisionModelWithProjection": Architecture(
            "image projected", "vision_model.", IMAGE_PROJECTION
        ),
    },
    links.within("", "image", IMAGE_TENSORS),
    FIXED,
    SPARE,
)
CLIP_TEXT = CLIP_VISION._replace(
    architectures={
        "CLIPTextModel": Architecture("text"),
        "CLIPTextModelWithProjection": Architecture(
            "text projected", "text_model.", TEXT_PROJECTION
        ),
    },
    tensors=links.within("", "text", TEXT_TENSORS),
)

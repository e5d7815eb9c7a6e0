"""CLIP: a transformer of images and one of text, trained to agree."""

import numpy as np

import nnkit as nk
from nnkit.layers.activations import Activation
from nnkit.models.families import links, parts
from nnkit.models.families.config import TEXT, TRANSFORMER, Config, Options, read_patches
from nnkit.models.families.family import FAMILIES, Architecture, Family, HeadSpec
from nnkit.models.families.parts import SMALL_NORMAL, Outputs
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
    `end_id` or, for None, its largest id. With `classes` it classifies an image alone.

    `head="image"` or `"text"` is one tower, and gives "hidden", "pooled" and, unless `features` is
    None, that tower's vectors before they are normalized.
    """
    default = "similarity" if classes is None else "pooled"
    head = parts.check_head(head or default, classes, ("similarity", "pooled", "image", "text"))

    def image_tower(images: nk.Node) -> dict[str, nk.Node]:
        attend = nk.attention(heads, dropout=attention_dropout, name="attention")
        patches = images >> nk.conv(width, patch, strides=patch, use_bias=False, name="patches")
        token = nk.parameter((1, 1, width), SMALL_NORMAL, name="class_token")
        x = (
            nk.concatenate(token, patches >> nk.reshape((-1, width)), axis=1)
            >> nk.learned_positions((size // patch) ** 2 + 1, name="positions")
            >> nk.layer_norm(epsilon=epsilon, name="embedding_norm")
            >> parts.pre_norm_blocks(depth, attend, parts.mlp(width, hidden, activation), epsilon)
        )
        return {"hidden": x, "pooled": x[:, 0] >> nk.layer_norm(epsilon=epsilon, name="norm")}

    def text_tower(ids: nk.Node, mask: nk.Node) -> dict[str, nk.Node]:
        attend = nk.attention(
            text_heads, causal=True, dropout=text_attention_dropout, name="attention"
        )
        mlp = parts.mlp(text_width, text_hidden, text_activation)
        x = (
            ids
            >> nk.embedding(vocab_size, text_width, name="tokens")
            >> nk.learned_positions(max_length, name="positions")
            >> parts.pre_norm_blocks(text_depth, attend.using(mask=mask), mlp, text_epsilon)
            >> nk.layer_norm(epsilon=text_epsilon, name="norm")
        )
        return {"hidden": x, "pooled": first_token(end_id, name="pooled")(x, ids)}

    images = nk.input("images", (None, size, size, channels))
    towers = {
        "image": nk.block(image_tower, name="image")(images),
        "text": nk.block(text_tower, name="text")(*parts.token_inputs()),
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


TOWER_OPTIONS = TRANSFORMER | {"attention_dropout": "attention_dropout"}
IMAGE_OPTIONS = TOWER_OPTIONS | {"num_channels": "channels"}
TEXT_OPTIONS = TEXT | {key: f"text_{option}" for key, option in TOWER_OPTIONS.items()}
FIXED = {"is_causal": None}
TOKEN = links.Conversion(lambda vector: [vector[None, None]], lambda leaf: [leaf[0, 0]])
BLOCK = {
    "layer_norm1": links.norm("attention_norm"),
    "self_attn": links.attention("q_proj k_proj v_proj out_proj"),
    "layer_norm2": links.norm("mlp_norm"),
    "mlp.fc1": links.linear("up/"),
    "mlp.fc2": links.linear("down/"),
}
TOWER = links.blocks("encoder.layers", BLOCK) | {
    "embeddings": links.single("class_embedding", "class_token/value", TOKEN),
    "embeddings.patch_embedding": links.linear("patches/"),
    "embeddings.token_embedding": links.embedding("tokens"),
    "embeddings.position_embedding": links.embedding("positions"),
    "pre_layrnorm": links.norm("embedding_norm"),
}
IMAGE_TOWER = TOWER | {"post_layernorm": links.norm("norm")}
TEXT_TOWER = TOWER | {"final_layer_norm": links.norm("norm")}
TENSORS = links.within("vision_model", "image", IMAGE_TOWER)
TENSORS |= links.within("text_model", "text", TEXT_TOWER)
IMAGE_PROJECTION = {"visual_projection": links.linear("image_projection/")}
TEXT_PROJECTION = {"text_projection": links.linear("text_projection/")}
SCALE = {"": links.single("logit_scale", "logit_scale/value")}
ARCHITECTURES = {
    "CLIPModel": Architecture("similarity", "", IMAGE_PROJECTION | TEXT_PROJECTION | SCALE),
    "CLIPForImageClassification": Architecture("pooled", "", links.CLASSIFIER),
}
SPARE = r".*embeddings\.position_ids|vision_model\.post_layernorm\..*"


def _tower_options(config: Config, tower: str) -> Options:
    config.require(FIXED)
    if tower == "image":
        return read_patches(config, 224, 32) | config.options(IMAGE_OPTIONS)
    end_id = config.get("eos_token_id", 49407)
    # The first configs had 2 here by mistake. Their true end is the last token of the vocabulary.
    return config.options(TEXT_OPTIONS) | {"end_id": None if end_id == 2 else end_id}


def _derive(config: Config, head: HeadSpec, options: Options) -> Options:
    return {
        "features": config.get("projection_dim", 512),
        **_tower_options(config.section("vision_config_dict", "vision_config"), "image"),
        **_tower_options(config.section("text_config_dict", "text_config"), "text"),
    }


def _derive_one_tower(config: Config, head: HeadSpec, options: Options) -> Options:
    tower, _, projected = head.name.partition(" ")
    features = config.get("projection_dim", 512) if projected else None
    return _tower_options(config, tower) | {"head": tower, "features": features}


def _one_tower(
    name: str, tower: str, tensors: links.LinksByModule, projection: links.LinksByModule
) -> Family:
    """The family of the checkpoints that hold one tower, with its projection or without."""
    prefix = f"{name.lower()}_model."
    architectures = {
        f"CLIP{name}Model": Architecture(tower),
        f"CLIP{name}ModelWithProjection": Architecture(f"{tower} projected", prefix, projection),
    }
    tensors = links.within("", tower, tensors)
    return Family(clip, {}, architectures, tensors, FIXED, SPARE, _derive_one_tower)


def _add_unused_norm(config: dict[str, object], tensors: dict[str, np.ndarray]) -> None:
    """transformers' classifier holds the image tower's last norm, and never uses it."""
    scale = tensors["vision_model.pre_layrnorm.weight"]
    tensors.setdefault("vision_model.post_layernorm.weight", np.ones_like(scale))
    tensors.setdefault("vision_model.post_layernorm.bias", np.zeros_like(scale))


FAMILIES["clip"] = Family(
    clip, {}, ARCHITECTURES, TENSORS, FIXED, SPARE, _derive, complete=_add_unused_norm
)
FAMILIES["clip_text_model"] = _one_tower("Text", "text", TEXT_TOWER, TEXT_PROJECTION)
FAMILIES["clip_vision_model"] = _one_tower("Vision", "image", IMAGE_TOWER, IMAGE_PROJECTION)

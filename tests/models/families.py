"""A tiny model of each family, with an example of its inputs."""

import numpy as np

from nnkit import models
from tests.support import labels, normal

SIZES = {"width": 8, "depth": 2, "heads": 2, "hidden": 12}
TEXT = {"vocab_size": 17, "max_length": 24, **SIZES}
DECODER = TEXT | {"kv_heads": 1, "head_size": 4}
SEQ2SEQ = TEXT | {"depth": 1}
IMAGE = {"size": 8, "patch": 4, **SIZES}
STAGES = {"widths": (4, 8), "depths": (1, 1), "classes": 3}
CLIP_TEXT = {"text_width": 4, "text_depth": 1, "text_heads": 2, "text_hidden": 6, "end_id": 3}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 12}

OPTIONS = {
    "bert": TEXT | {"classes": 3},
    "distilbert": TEXT | {"head": "vocabulary"},
    "roberta": TEXT | {"classes": 3},
    "xlm_roberta": TEXT | {"classes": 3, "head": "tokens"},
    "mpnet": TEXT | {"classes": 3},
    "modernbert": TEXT | {"window": 2, "classes": 3, "pooling": "mean"},
    "gpt2": TEXT,
    "llama": DECODER | {"classes": 3, "padding_id": 0},
    "mistral": DECODER | {"window": 3},
    "mixtral": DECODER | {"experts": 4},
    "qwen2": DECODER | {"window": 3, "windowed": [False, True]},
    "qwen3": DECODER | {"rope": YARN, "tied": True},
    "gemma3_text": DECODER | {"window": 3, "windowed": [True, False], "softcap": 9.0},
    "t5": SIZES | {"vocab_size": 17, "depth": 1, "head_size": 4, "gated": True},
    "bart": SEQ2SEQ,
    "whisper": SEQ2SEQ | {"frames": 10, "mels": 5},
    "vit": IMAGE | {"classes": 3},
    "dinov2": IMAGE | {"classes": 3},
    "clip": TEXT | IMAGE | CLIP_TEXT | {"depth": 1, "features": 5},
    "resnet": STAGES | {"stem": 4},
    "convnext": STAGES | {"layer_scale": 0.5},
}
# Options that bring layers of their own.
VARIANTS = {
    "t5": {"wide_residual": True},
    "whisper": {"layer_drop": 0.5, "time_masks": (0.4, 2, 1), "mel_masks": (0.3, 1, 0)},
    "mixtral": {"jitter": 0.1},
}


def tokens(rows, length):
    mask = np.arange(length) < length - np.arange(rows)[:, None] % 3
    return {"ids": labels(17, rows, length), "mask": mask}


def example(name, rows=3, length=6):
    """Inputs with so many rows. `length` is that of a text; an image of free size grows with it."""
    text = tokens(rows, length)
    if name in ("t5", "bart"):
        return {"source": text["ids"], "source_mask": text["mask"], "ids": labels(17, rows, 4)}
    if name == "whisper":
        return {"source": normal(rows, 10, 5), "ids": text["ids"]}
    if name in ("vit", "clip"):
        return {"images": normal(rows, 8, 8, 3)} | (text if name == "clip" else {})
    if name in ("dinov2", "resnet", "convnext"):
        return {"images": normal(rows, 2 * length, 16, 3)}
    return text


def family(name, **options):
    """The model, and an example of its inputs."""
    return getattr(models, name)(**OPTIONS[name] | options), example(name)

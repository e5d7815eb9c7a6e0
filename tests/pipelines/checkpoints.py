"""Tiny checkpoints with their tokenizers, written without PyTorch."""

import json
import shutil
import string

import transformers

from nnkit import models
from tests.support import (
    random_state,
)

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
CONTEXT = 64
SIZES = {"width": 8, "depth": 1, "heads": 2, "hidden": 12}
CONFIG = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT_SIZES = SIZES | {"vocab_size": len(VOCABULARY), "max_length": CONTEXT}
TEXT_CONFIG = CONFIG | {"vocab_size": len(VOCABULARY), "max_position_embeddings": CONTEXT}
BERT = TEXT_CONFIG | {"model_type": "bert", "intermediate_size": 12}
TEXTS = ["a b c", "", "d e f g h", "z"]


def written(folder, model, architecture, config, **options):
    like = folder / "like"
    like.mkdir()
    (like / "config.json").write_text(json.dumps(config | {"architectures": [architecture]}))
    if "image_size" in config:
        size = {"height": 8, "width": 8}
        transformers.ViTImageProcessorPil(size=size).save_pretrained(like)
    else:
        vocabulary = {token: place for place, token in enumerate(VOCABULARY)}
        transformers.BertTokenizer(vocabulary).save_pretrained(like)
    models.save_pretrained(folder / "model", model, random_state(model), like=like, **options)
    return folder / "model"


def edited(source, folder, file, **changes):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    path = folder / file
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
    return folder

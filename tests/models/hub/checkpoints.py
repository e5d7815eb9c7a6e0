"""Tiny checkpoints of an embedding model and of a language model."""

import json
import string

import transformers

from nnkit import models
from tests.support import random_state

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
SIZES = {"vocab_size": 31, "max_length": 16, "width": 8, "depth": 1, "heads": 2, "hidden": 12}
CONFIG = {
    "vocab_size": 31,
    "max_position_embeddings": 16,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 12,
}
MODULES = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
]
EMBEDDING = {
    "modules.json": MODULES,
    "1_Pooling/config.json": {"pooling_mode_cls_token": True},
    "sentence_bert_config.json": {"max_seq_length": 12},
    "config_sentence_transformers.json": {"prompts": {"q": "q "}, "default_prompt_name": "q"},
}
GENERATING = {"generation_config.json": {"max_new_tokens": 2}}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def checkpoint(folder, family="bert", files=EMBEDDING, seed=0):
    write(folder, files | {"config.json": CONFIG | {"model_type": family}})
    vocabulary = {token: place for place, token in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocabulary).save_pretrained(folder)
    model = getattr(models, family)(**SIZES)
    models.save_pretrained(folder, model, random_state(model, seed=seed), like=folder)
    return folder

"""A tiny chat model whose tokens hold one to three bytes, written without PyTorch."""

import json

import transformers
from tokenizers.pre_tokenizers import ByteLevel

from nnkit import models
from tests.support import random_state

MERGES = [("a", "b"), ("b", "c"), ("c", "a"), ("ab", "c"), ("Ġ", "a"), ("Ġa", "b")]
TOKENS = ["<s>", "</s>", *sorted(ByteLevel.alphabet()), *map("".join, MERGES)]
LETTERS = [at for at, token in enumerate(TOKENS) if set(token) <= set("abcĠ")]
FEW = {"suppress_tokens": [at for at in range(len(TOKENS)) if at not in LETTERS]}
CONTEXT = 1024
TEMPLATE = (
    "{% if tools %}<s>tools:{{ tools | tojson }}</s>{% endif %}{% for m in messages %}"
    "<s>{{ m.role }}:{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{{ '(briefly)' if brief }}{% endif %}"
)
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": len(TOKENS),
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": 0,
    "eos_token_id": 1,
}


def chat_folder(folder, width=16):
    (like := folder / "like").mkdir()
    (like / "config.json").write_text(json.dumps(CONFIG | {"hidden_size": width}))
    vocabulary = {token: at for at, token in enumerate(TOKENS)}
    specials = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "</s>"}
    tokenizer = transformers.GPT2Tokenizer(vocabulary, MERGES, chat_template=TEMPLATE, **specials)
    tokenizer.save_pretrained(like)
    sizes = {"width": width, "depth": 1, "heads": 2, "hidden": 24, "max_length": CONTEXT}
    model = models.llama(vocab_size=len(TOKENS), **sizes)
    models.save_pretrained(folder / "model", model, random_state(model), like=like)
    return folder / "model"


def turns(*texts):
    """A chat in which the user and the assistant take turns."""
    roles = ["user", "assistant"]
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]

"""Tiny random checkpoints with tokenizers, written by transformers."""

import json
import string

import pytest
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

CONTEXT = 40
LETTERS = [*string.ascii_lowercase, *".,?"]
WORD_PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", "##ing", *LETTERS]
WORD_PIECES += [f"##{letter}" for letter in string.ascii_lowercase]
BYTES = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet())]
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
ENCODER = SIZES | {"max_position_embeddings": CONTEXT}
TEXTS = ["The cat sat.", "", "A cat is singing, I think?", "the 猫 sat", "cats"]
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "<s>{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>a:{% endif %}"
)


def word_pieces():
    vocabulary = {token: place for place, token in enumerate(WORD_PIECES)}
    return transformers.BertTokenizer(vocabulary, model_max_length=CONTEXT)


def byte_level(tokenizer_class=transformers.RobertaTokenizer, **options):
    vocabulary = {token: place for place, token in enumerate(BYTES)}
    specials = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return tokenizer_class(vocabulary, [], model_max_length=CONTEXT, **specials | options)


def saved(folder, architecture, preparer, scale=0.4, **options):
    """The folder, with a model of that class and its tokenizer or image processor."""
    model_class = getattr(transformers, architecture)
    if isinstance(preparer, transformers.PreTrainedTokenizerBase):
        options.setdefault("vocab_size", len(preparer))
    torch.manual_seed(0)
    peer = model_class(model_class.config_class(**options))
    for name, tensor in peer.state_dict().items():
        if tensor.is_floating_point():
            is_gain = "norm" in name.lower() and name.endswith("weight")
            tensor.normal_(float(is_gain), scale)
    peer.save_pretrained(folder)
    preparer.save_pretrained(folder)
    return str(folder)


def edit(path, **changes):
    values = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(values | changes))


def assert_answers(ours, theirs, tolerance=1e-4):
    """Equal lists and dicts, with scores that are close."""
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        assert_answers(list(ours.values()), list(theirs.values()), tolerance)
    elif isinstance(theirs, list):
        assert isinstance(ours, list) and len(ours) == len(theirs), (ours, theirs)
        for got, wanted in zip(ours, theirs, strict=True):
            assert_answers(got, wanted, tolerance)
    elif isinstance(ours, float):
        assert ours == pytest.approx(float(theirs), abs=tolerance)
    else:
        assert ours == theirs

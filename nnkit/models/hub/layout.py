"""The names of a checkpoint's files, as transformers and sentence-transformers write them."""

from collections.abc import Collection
from fnmatch import fnmatchcase

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
GENERATION = "generation_config.json"
MODULES = "modules.json"
TOKENIZER_CONFIG = "tokenizer_config.json"

# The rest are glob patterns.
TOKENIZER = """
    tokenizer_config.json tokenizer.json special_tokens_map.json added_tokens.json
    chat_template.jinja additional_chat_templates/*.jinja
""".split()
PREPROCESSOR = ["preprocessor_config.json", "processor_config.json"]
_OF_SOME_TOKENIZERS = """
    vocab.txt vocab.json merges.txt bpe.codes spiece.model sentencepiece.bpe.model tokenizer.model
    tokenizer.model.v* tokenizer.[0-9]*.json tekken.json tiktoken.model normalizer.json
    chat_template.json sentencepiece.model spm.model
""".split()
PREPROCESSING = TOKENIZER + PREPROCESSOR + _OF_SOME_TOKENIZERS
SENTENCE_SETTINGS = [MODULES, "config_sentence_transformers.json", "sentence_*_config.json"]
ALL_WEIGHTS = """
    model.safetensors model.safetensors.index.json model-*-of-*.safetensors pytorch_model.bin
    pytorch_model.bin.index.json pytorch_model-*-of-*.bin adapter_config.json adapter_model.bin
    adapter_model.safetensors
""".split()

_PICKLED = (
    "nnkit does not read pickled weights such as pytorch_model.bin, which can run code: convert "
    "them to safetensors."
)
_ORIGINAL = "Use the checkpoint that it was made from, with config.json and safetensors."
_OTHER_FORMATS = {
    "*.gguf": f"nnkit does not read the GGUF format. {_ORIGINAL}",
    "adapter_config.json": (
        "It holds a peft adapter, which nnkit does not apply. Merge it into its base with peft's "
        "merge_and_unload, and save the result."
    ),
    "model_index.json": "It is a pipeline of the library diffusers. subfolder= picks one part.",
    "open_clip_config.json": "It is a checkpoint of the library open_clip. Use nk.from_torch.",
    **dict.fromkeys(["pytorch_model*.bin", "*.pt", "*.pth", "*.ckpt"], _PICKLED),
    "*.onnx": f"nnkit does not read the ONNX format. {_ORIGINAL}",
}


def other_format(files: Collection[str]) -> str | None:
    """What to tell of files that are in a format which nnkit does not read."""
    for pattern, advice in _OTHER_FORMATS.items():
        if any(fnmatchcase(file, pattern) for file in files):
            return advice
    return None

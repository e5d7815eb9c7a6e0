"""The class of a checkpoint's tokenizer.

transformers' `AutoTokenizer` imports PyTorch wherever that is installed, which takes longer than
the rest of a short script. The class that it would pick does not. So for the usual pairs of a
family and a tokenizer, that class is named here. A test checks each against `AutoTokenizer`.
"""

from nnkit.models.hub.repository import JsonObject

# For a model type, its class where the checkpoint names none, and others that it may name.
CLASSES: dict[str, tuple[str | None, ...]] = {
    "bart": ("RobertaTokenizer", "BartTokenizer"),
    "bert": ("BertTokenizer", "XLMRobertaTokenizer"),
    "distilbert": ("BertTokenizer", "DistilBertTokenizer"),
    "gemma3_text": ("GemmaTokenizer",),
    "gpt2": ("GPT2Tokenizer",),
    "llama": (None, "GPT2Tokenizer", "TokenizersBackend"),
    "modernbert": (None, "TokenizersBackend"),
    "mpnet": ("MPNetTokenizer",),
    "qwen2": ("Qwen2Tokenizer",),
    "qwen3": ("Qwen2Tokenizer",),
    "roberta": ("RobertaTokenizer",),
    "t5": ("T5Tokenizer",),
    "whisper": ("WhisperTokenizer",),
    "xlm-roberta": ("XLMRobertaTokenizer",),
}
_SPECIAL_KEYS = {"auto_map", "fast_tokenizer_files"}


def tokenizer_class(config: JsonObject, tokenizer_config: JsonObject) -> str:
    """The name in transformers of the class to load, from config.json and tokenizer_config.json."""
    usual = CLASSES.get(config["model_type"], (None,))
    name = str(tokenizer_config.get("tokenizer_class") or usual[0]).removesuffix("Fast")
    name = "TokenizersBackend" if name == "PreTrainedTokenizer" else name
    is_special = config.get("tokenizer_class") or tokenizer_config.keys() & _SPECIAL_KEYS
    return "AutoTokenizer" if is_special or name not in usual else name

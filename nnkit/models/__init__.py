"""Ready architectures, pretrained weights, text generation, LoRA and int8."""

from nnkit.models.adapters import load_adapters, lora, merge_lora, quantize, save_adapters
from nnkit.models.generation.generate import generate
from nnkit.models.hub.pretrained import from_pretrained
from nnkit.models.language import bert, gpt2, llama
from nnkit.models.vision import mlp, resnet, vgg, vit

__all__ = [
    "bert",
    "from_pretrained",
    "generate",
    "gpt2",
    "llama",
    "load_adapters",
    "lora",
    "merge_lora",
    "mlp",
    "quantize",
    "resnet",
    "save_adapters",
    "vgg",
    "vit",
]

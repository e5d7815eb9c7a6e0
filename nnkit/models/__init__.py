"""Ready architectures, pretrained weights, text generation, and the forms of a weight."""

from nnkit.models.adapters import load_adapters, lora, merge_lora, save_adapters
from nnkit.models.bert import bert
from nnkit.models.generation.generate import generate
from nnkit.models.gpt2 import gpt2
from nnkit.models.hub.pretrained import from_pretrained
from nnkit.models.llama import llama
from nnkit.models.mlp import mlp
from nnkit.models.norms import spectral_norm, weight_norm
from nnkit.models.pipelines.pipeline import pipeline
from nnkit.models.quantization import quantize
from nnkit.models.resnet import resnet
from nnkit.models.vgg import vgg
from nnkit.models.vit import vit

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
    "pipeline",
    "quantize",
    "resnet",
    "save_adapters",
    "spectral_norm",
    "vgg",
    "vit",
    "weight_norm",
]

"""Ready architectures, pretrained weights, text generation, and the forms of a weight."""

from nnkit.models.adapters import load_adapters, lora, merge_lora, save_adapters
from nnkit.models.bart import bart
from nnkit.models.bert import bert
from nnkit.models.clip import clip
from nnkit.models.convnext import convnext
from nnkit.models.dinov2 import dinov2
from nnkit.models.distilbert import distilbert
from nnkit.models.gemma3_text import gemma3_text
from nnkit.models.generation.generate import generate
from nnkit.models.gpt2 import gpt2
from nnkit.models.hub.pretrained import from_pretrained
from nnkit.models.llama import llama
from nnkit.models.mistral import mistral
from nnkit.models.mixtral import mixtral
from nnkit.models.mlp import mlp
from nnkit.models.modernbert import modernbert
from nnkit.models.mpnet import mpnet
from nnkit.models.norms import spectral_norm, weight_norm
from nnkit.models.pipelines.pipeline import pipeline
from nnkit.models.quantization import quantize
from nnkit.models.qwen2 import qwen2
from nnkit.models.qwen3 import qwen3
from nnkit.models.resnet import resnet
from nnkit.models.roberta import roberta, xlm_roberta
from nnkit.models.saving import save_pretrained
from nnkit.models.t5 import t5
from nnkit.models.vgg import vgg
from nnkit.models.vit import vit
from nnkit.models.whisper import whisper

__all__ = [
    "bart",
    "bert",
    "clip",
    "convnext",
    "dinov2",
    "distilbert",
    "from_pretrained",
    "gemma3_text",
    "generate",
    "gpt2",
    "llama",
    "load_adapters",
    "lora",
    "merge_lora",
    "mistral",
    "mixtral",
    "mlp",
    "modernbert",
    "mpnet",
    "pipeline",
    "quantize",
    "qwen2",
    "qwen3",
    "resnet",
    "roberta",
    "save_adapters",
    "save_pretrained",
    "spectral_norm",
    "t5",
    "vgg",
    "vit",
    "weight_norm",
    "whisper",
    "xlm_roberta",
]

"""Ready architectures, pretrained weights, text generation, and the formats of a weight."""

from nnkit.generation.generate import generate
from nnkit.models.adapters import load_adapters, lora, merge_lora, save_adapters
from nnkit.models.families.bart import bart
from nnkit.models.families.bert import bert
from nnkit.models.families.clip import clip
from nnkit.models.families.convnext import convnext
from nnkit.models.families.dinov2 import dinov2
from nnkit.models.families.distilbert import distilbert
from nnkit.models.families.gemma3_text import gemma3_text
from nnkit.models.families.gpt2 import gpt2
from nnkit.models.families.llama import llama
from nnkit.models.families.mistral import mistral
from nnkit.models.families.mixtral import mixtral
from nnkit.models.families.mlp import mlp
from nnkit.models.families.modernbert import modernbert
from nnkit.models.families.mpnet import mpnet
from nnkit.models.families.qwen2 import qwen2
from nnkit.models.families.qwen3 import qwen3
from nnkit.models.families.resnet import resnet
from nnkit.models.families.roberta import roberta, xlm_roberta
from nnkit.models.families.t5 import t5
from nnkit.models.families.vgg import vgg
from nnkit.models.families.vit import vit
from nnkit.models.families.whisper import whisper
from nnkit.models.hub.from_pretrained import from_pretrained
from nnkit.models.hub.saving import save_pretrained
from nnkit.models.norms import spectral_norm, weight_norm
from nnkit.models.quantization import quantize
from nnkit.models.vocabulary import resize_vocabulary
from nnkit.pipelines.pipeline import pipeline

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
    "resize_vocabulary",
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

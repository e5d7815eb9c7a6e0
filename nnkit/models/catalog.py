"""The families that have pretrained checkpoints, by their config's `model_type`."""

from nnkit.models.bart import BART
from nnkit.models.bert import BERT
from nnkit.models.clip import CLIP, CLIP_TEXT, CLIP_VISION
from nnkit.models.convnext import CONVNEXT
from nnkit.models.dinov2 import DINOV2
from nnkit.models.distilbert import DISTILBERT
from nnkit.models.gemma3_text import GEMMA3_TEXT
from nnkit.models.gpt2 import GPT2
from nnkit.models.llama import LLAMA
from nnkit.models.mistral import MISTRAL
from nnkit.models.mixtral import MIXTRAL
from nnkit.models.modernbert import MODERNBERT
from nnkit.models.mpnet import MPNET
from nnkit.models.qwen2 import QWEN2
from nnkit.models.qwen3 import QWEN3
from nnkit.models.resnet import RESNET
from nnkit.models.roberta import ROBERTA, XLM_ROBERTA
from nnkit.models.t5 import T5
from nnkit.models.vit import VIT
from nnkit.models.whisper import WHISPER

FAMILIES = {
    "bart": BART,
    "bert": BERT,
    "clip": CLIP,
    "clip_text_model": CLIP_TEXT,
    "clip_vision_model": CLIP_VISION,
    "convnext": CONVNEXT,
    "dinov2": DINOV2,
    "distilbert": DISTILBERT,
    "gemma3_text": GEMMA3_TEXT,
    "gpt2": GPT2,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "mixtral": MIXTRAL,
    "modernbert": MODERNBERT,
    "mpnet": MPNET,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "resnet": RESNET,
    "roberta": ROBERTA,
    "t5": T5,
    "vit": VIT,
    "whisper": WHISPER,
    "xlm-roberta": XLM_ROBERTA,
}

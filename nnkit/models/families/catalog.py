"""The families that have pretrained checkpoints, by their config's `model_type`."""

from nnkit.models.families.bart import BART
from nnkit.models.families.bert import BERT
from nnkit.models.families.clip import CLIP, CLIP_TEXT, CLIP_VISION
from nnkit.models.families.convnext import CONVNEXT
from nnkit.models.families.dinov2 import DINOV2
from nnkit.models.families.distilbert import DISTILBERT
from nnkit.models.families.gemma3_text import GEMMA3_TEXT
from nnkit.models.families.gpt2 import GPT2
from nnkit.models.families.llama import LLAMA
from nnkit.models.families.mistral import MISTRAL
from nnkit.models.families.mixtral import MIXTRAL
from nnkit.models.families.modernbert import MODERNBERT
from nnkit.models.families.mpnet import MPNET
from nnkit.models.families.qwen2 import QWEN2
from nnkit.models.families.qwen3 import QWEN3
from nnkit.models.families.resnet import RESNET
from nnkit.models.families.roberta import ROBERTA, XLM_ROBERTA
from nnkit.models.families.t5 import T5
from nnkit.models.families.vit import VIT
from nnkit.models.families.whisper import WHISPER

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

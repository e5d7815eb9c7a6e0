"""The families that have pretrained checkpoints, by their config's `model_type`."""

from nnkit.models.bert import BERT
from nnkit.models.gpt2 import GPT2
from nnkit.models.llama import LLAMA
from nnkit.models.resnet import RESNET
from nnkit.models.vit import VIT

FAMILIES = {"gpt2": GPT2, "llama": LLAMA, "bert": BERT, "vit": VIT, "resnet": RESNET}

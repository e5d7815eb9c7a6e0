"""`pipeline`: a checkpoint as a function from text, images or audio to answers."""

from jax.typing import DTypeLike

from nnkit import checks
from nnkit.errors import BadValueError, listing
from nnkit.models import quantization
from nnkit.models.hub.checkpoint import Checkpoint
from nnkit.models.hub.pretrained import load
from nnkit.models.hub.repository import Repository
from nnkit.paths import StrPath, local_path
from nnkit.pipelines.base import TASKS, Pipeline
from nnkit.pipelines.classification import TextClassification
from nnkit.pipelines.embedding import Reranking, SentenceEmbedding, reranker_activation
from nnkit.pipelines.entities import TokenClassification
from nnkit.pipelines.images import ImageClassification
from nnkit.pipelines.masks import FillMask
from nnkit.pipelines.speech import SpeechRecognition
from nnkit.pipelines.text_generation import TextGeneration

# Other names that transformers has, or had, for the tasks.
_ALIASES = {
    "sentiment-analysis": TextClassification.task,
    "ner": TokenClassification.task,
    "text2text-generation": TextGeneration.task,
}
# The first whose head a checkpoint has is its task.
_WITH_HEADS = (
    TextClassification,
    Reranking,
    TokenClassification,
    FillMask,
    ImageClassification,
    SpeechRecognition,
    TextGeneration,
)
_NOT_TEXT = ("image_size", "num_channels", "num_mel_bins", "vision_config")  # keys of a config


def _tasks_of(checkpoint: Checkpoint, ordered: bool) -> list[str]:
    """The tasks that a checkpoint has. If `ordered`, the one that it was made for is first."""
    tasks = [task.task for task in _WITH_HEADS if checkpoint.architecture.endswith(task._heads)]
    if any(key in checkpoint.config for key in _NOT_TEXT):
        return [task for task in tasks if task != TextGeneration.task]
    if ordered and Reranking.task in tasks and reranker_activation(checkpoint):
        tasks.reverse()
    if checkpoint.bare_head not in ("tokens", "pooled"):
        return tasks
    # Many embedding models keep the name of the class that they were pretrained as.
    has_classes = checkpoint.architecture.endswith("Classification")
    if ordered and not has_classes and checkpoint.has("modules.json"):
        return [SentenceEmbedding.task, *tasks]
    return [*tasks, SentenceEmbedding.task]


def _task(checkpoint: Checkpoint, wanted: str | None) -> str:
    tasks = _tasks_of(checkpoint, ordered=wanted is None)
    is_bare = checkpoint.architecture.endswith(SentenceEmbedding._heads)
    has_odd_head = tasks == [SentenceEmbedding.task] and not is_bare
    if wanted in tasks:
        return wanted
    if wanted is None and tasks and (not has_odd_head or checkpoint.has("modules.json")):
        return tasks[0]
    lack = "no task of its own" if wanted is None else f"no head for the task {wanted!r}"
    others = f"It can do {listing(tasks)}. " if tasks else ""
    raise BadValueError(
        f"{checkpoint.name} is a {checkpoint.architecture}, which has {lack}. {others}"
        "from_pretrained loads it as it is or, with classes=, with a new head to fine-tune."
    )


def pipeline(
    name_or_folder: StrPath,
    *,
    task: str | None = None,
    dtype: DTypeLike = "float32",
    quantize: bool = False,
    revision: str | None = None,
) -> Pipeline:
    """A checkpoint as a function from texts, images or audio to answers. It needs no PyTorch.

    `task` defaults to the one that the checkpoint was made for: "sentence-embedding", "reranking",
    "text-classification", "token-classification", "fill-mask", "text-generation",
    "image-classification" or "automatic-speech-recognition". `quantize=True` stores the matrices
    as int8, in the fast form of `models.quantize`. It needs the `pipelines` extra.

    The result has `model` and `state`; `encode(inputs)`, which gives the model's inputs, ready for
    `fit`; and `replace(model=, state=, labels=)`.
    """
    checks.flags(quantize=quantize)
    names = [*TASKS, *_ALIASES]
    if task is not None:
        task = _ALIASES.get(checks.choice("task", task, names), task)
    if name_or_folder in names and not local_path(name_or_folder).is_dir():
        raise BadValueError(
            f"pipeline takes the checkpoint first: pipeline(name, task={name_or_folder!r})."
        )
    checkpoint = Checkpoint(Repository(name_or_folder, revision))
    task_type = TASKS[_task(checkpoint, task)]
    task_type._prepare(checkpoint)
    is_bare = task_type is SentenceEmbedding
    model, state = load(checkpoint.repository, dtype, bare=is_bare, config=checkpoint.config)
    whole = task_type._of(checkpoint, model, state)
    if not quantize:
        return whole
    model, state = quantization.quantize(whole.model, whole.state, activations=True)
    return task_type._of(checkpoint, model, state)

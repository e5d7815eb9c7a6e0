"""`pipeline`: a checkpoint as a function from text, images or audio to answers."""

from jax.typing import DTypeLike

from nnkit import checks
from nnkit.errors import BadValueError, listing
from nnkit.generation.params import limited
from nnkit.models.families.family import classifies
from nnkit.models.hub.folders import MODULES, TOKENIZER_CONFIG
from nnkit.models.hub.peft.loading import add_adapter, base_and_adapter
from nnkit.models.hub.pretrained import Quantize, load
from nnkit.models.hub.repository import Repository
from nnkit.models.hub.sentence_transformers import reranker_activation
from nnkit.paths import StrPath, local_path
from nnkit.pipelines.base import TASKS, Assets, Pipeline
from nnkit.pipelines.classification import ImageClassification, TextClassification
from nnkit.pipelines.embedding import Reranking, SentenceEmbedding
from nnkit.pipelines.fill_mask import FillMask
from nnkit.pipelines.image_features import ImageFeatureExtraction
from nnkit.pipelines.question_answering import QuestionAnswering
from nnkit.pipelines.speech_recognition import SpeechRecognition
from nnkit.pipelines.text_generation import TextGeneration
from nnkit.pipelines.token_classification import TokenClassification
from nnkit.pipelines.zero_shot import ZeroShotClassification

# The tasks that need a head. Of those that share one, the first is the default.
_WITH_HEADS = (
    TextClassification,
    Reranking,
    ZeroShotClassification,
    TokenClassification,
    QuestionAnswering,
    FillMask,
    ImageClassification,
    SpeechRecognition,
    TextGeneration,
)
# Other names that transformers has, or had, for the tasks.
_ALIASES = {
    "sentiment-analysis": TextClassification.task,
    "ner": TokenClassification.task,
    "text2text-generation": TextGeneration.task,
}
_MOST_SLOTS = 256
_IMAGES_ALONE = ("image_size", "num_channels")  # keys of a config
_NOT_TEXT = (*_IMAGES_ALONE, "num_mel_bins", "vision_config")


def pipeline(
    name_or_folder: StrPath,
    *,
    task: str | None = None,
    dtype: DTypeLike = "float32",
    quantize: Quantize = False,
    adapter: StrPath | None = None,
    revision: str | None = None,
    slots: int = 8,
) -> Pipeline:
    """A checkpoint as a function from texts, images or audio to answers. It needs no PyTorch.

    `task` defaults to the one that the checkpoint was made for: "sentence-embedding", "reranking",
    "text-classification", "zero-shot-classification", "token-classification", "question-answering",
    "fill-mask", "text-generation", "image-classification", "image-feature-extraction" or
    "automatic-speech-recognition". `quantize` and `adapter` are those of `from_pretrained`, and the
    checkpoint may be an adapter too. `slots` is the most texts that are generated at once. It needs
    the `pipelines` extra.

    The result has `model` and `state`; `encode(inputs)`, which gives the model's inputs, ready for
    `fit`; `replace(model=, state=, labels=)`; and `warm_up()`, which compiles ahead of the calls.
    """
    names = [*TASKS, *_ALIASES]
    if task is not None:
        task = _ALIASES.get(checks.choice("task", task, names), task)
    if name_or_folder in names and not local_path(name_or_folder).is_dir():
        raise BadValueError(
            f"pipeline takes the checkpoint first: pipeline(name, task={name_or_folder!r})."
        )
    base, lora = base_and_adapter(Repository(name_or_folder, revision), adapter)
    assets = Assets(base)
    classes, head = (None, None) if lora is None else lora.head(base)
    if lora is not None:
        assets.set_head(lora.model_class(base).name, classes, lora.labels)
        if lora.repository.has(TOKENIZER_CONFIG):  # which may have added tokens, or a chat template
            assets.tokenizer_repository = lora.repository
    task_type = TASKS[_choose_task(assets, task)]
    assets.slots = limited("slots", slots, _MOST_SLOTS)
    if slots != Assets.slots and task_type is not TextGeneration:
        raise BadValueError(
            f"slots= is for text generation, and the task is {task_type.task!r}. Give its calls a "
            "batch_size instead."
        )
    task_type._load_assets(assets)
    bare = task_type in (SentenceEmbedding, ImageFeatureExtraction)
    classes, head = (None, None) if bare else (classes, head)
    model, state = load(
        base,
        dtype,
        classes=classes,
        head=head,
        fresh=lora is not None,
        bare=bare,
        config=assets.config,
        quantize=quantize,
    )
    if lora is not None:
        model, state = add_adapter(model, state, lora, base)
    has_labels = task_type._output_axes[-1] == "classes"
    return task_type(assets, model, state, assets.labels if has_labels else None)


def _choose_task(assets: Assets, wanted: str | None) -> str:
    """The `wanted` task if the checkpoint can do it, and by default the one it was made for."""
    repository, architecture = assets.repository, assets.architecture
    tasks = [task.task for task in _WITH_HEADS if architecture.endswith(task._architectures)]
    if any(key in assets.config for key in _NOT_TEXT):
        tasks = [task for task in tasks if task != TextGeneration.task]
    elif assets.bare_head in ("tokens", "pooled"):
        tasks.append(SentenceEmbedding.task)
    if any(key in assets.config for key in _IMAGES_ALONE):
        tasks.append(ImageFeatureExtraction.task)
    if wanted in tasks:
        return wanted
    if wanted is None:
        if Reranking.task in tasks and not assets.has_new_head and reranker_activation(repository):
            return Reranking.task
        # Many embedding models keep the name of the class that they were pretrained as.
        may_embed = SentenceEmbedding.task in tasks and not classifies(architecture)
        if may_embed and repository.has(MODULES):
            return SentenceEmbedding.task
        if tasks and architecture.endswith(TASKS[tasks[0]]._architectures):
            return tasks[0]
    lack = "no task of its own" if wanted is None else f"no head for the task {wanted!r}"
    others = f"It can do {listing(tasks)}. " if tasks else ""
    raise BadValueError(
        f"{repository.name} is a {architecture}, which has {lack}. {others}"
        "from_pretrained loads it as it is or, with classes=, with a new head to fine-tune."
    )

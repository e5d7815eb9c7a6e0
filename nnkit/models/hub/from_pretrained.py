"""`from_pretrained`: a folder, or a name on the hub, as an ordinary model and state."""

from jax.typing import DTypeLike

from nnkit import checks
from nnkit.compiler.sharding import Sharding
from nnkit.compiler.state import ModelState
from nnkit.graph.nodes import Model
from nnkit.models.hub.peft.loading import add_adapter, base_and_adapter
from nnkit.models.hub.pretrained import Quantize, load
from nnkit.models.hub.repository import Repository
from nnkit.paths import StrPath


def from_pretrained(
    name_or_folder: StrPath,
    *,
    adapter: StrPath | None = None,
    strict: bool = True,
    revision: str | None = None,
    dtype: DTypeLike = "float32",
    quantize: Quantize = False,
    classes: int | None = None,
    head: str | None = None,
    fresh: bool = False,
    subfolder: StrPath | None = None,
    sharding: Sharding = None,
) -> tuple[Model, ModelState]:
    """Load a checkpoint from a folder, or by name from the Hugging Face hub (the `hub` extra).

    The config decides the model, which is that of the builder named after its `model_type`. The
    weights must be safetensors. A key of the config that nnkit cannot follow raises.

    `classes` puts a fresh classifier on the body. `head` asks for another of the builder's heads,
    such as "tokens" with classes, or "answers", which starts fresh unless the checkpoint has it.
    Weights that it lacks of any other head, such as "vocabulary", start fresh only if `fresh`.

    `adapter` is the folder or name of a LoRA adapter of peft. The result is then the model that
    `lora` would give, with the adapter's weights and head, ready to train on. An adapter given in
    place of the checkpoint is put on the base that it names. One for another base raises; with
    `strict=False`, only if its shapes do not fit.

    `quantize="int8"` or `"int4"` stores the matrices as `models.quantize` does, a tensor at a time.
    With `sharding`, as in `fit`, each leaf goes to its devices as it is read.
    """
    checks.flags(fresh=fresh, strict=strict)
    if classes is not None:
        checks.integer("classes", classes)
    repository = Repository(name_or_folder, revision, subfolder)
    base, lora = base_and_adapter(repository, adapter)
    if lora is not None and classes is None and head is None:
        (classes, head), fresh = lora.head(base), True
    model, state = load(
        base, dtype, classes=classes, head=head, fresh=fresh, sharding=sharding, quantize=quantize
    )
    if lora is None:
        return model, state
    return add_adapter(model, state, lora, base, strict=strict, sharding=sharding)

"""`from_pretrained`: a folder, or a name on the hub, as an ordinary model and state."""

from jax.typing import DTypeLike

from nnkit import checks
from nnkit.compiler.sharding import Sharding
from nnkit.compiler.state import ModelState
from nnkit.graph.nodes import Model
from nnkit.models.hub.pretrained import load
from nnkit.models.hub.repository import Repository
from nnkit.paths import StrPath


def from_pretrained(
    name_or_folder: StrPath,
    *,
    revision: str | None = None,
    dtype: DTypeLike = "float32",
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

    With `sharding`, as in `fit`, each leaf goes to its devices as it is read.
    """
    checks.flags(fresh=fresh)
    if classes is not None:
        checks.integer("classes", classes)
    repository = Repository(name_or_folder, revision, subfolder)
    return load(repository, dtype, classes=classes, head=head, fresh=fresh, sharding=sharding)

"""`from_pretrained`: a Hugging Face checkpoint as an ordinary model and state."""

import re
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nnkit.compiler.programs import Program
from nnkit.compiler.shapes import leaf_specs
from nnkit.compiler.state import ModelState, from_leaves
from nnkit.errors import BadFileError, BadValueError, listing, warn
from nnkit.functional.arrays import is_floating
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model
from nnkit.models import links
from nnkit.models.catalog import FAMILIES
from nnkit.models.config import Config
from nnkit.models.family import Family, Tensors
from nnkit.models.hub.repository import Repository
from nnkit.models.links import Link
from nnkit.paths import StrPath
from nnkit.storage import tensor_files
from nnkit.storage.tensor_files import TensorFile

_NEVER_IMPLEMENTED = dict.fromkeys(["quantization_config", "pruned_heads", "per_layer_config"])


def from_pretrained(
    name_or_folder: StrPath, *, revision: str | None = None, dtype: DTypeLike = "float32"
) -> tuple[Model, ModelState]:
    """Load a GPT-2, Llama, BERT, ViT or ResNet from a folder, or by name from the Hugging Face hub.

    The config decides the architecture, and the weights must be safetensors. The model is that
    of `gpt2`, `llama`, `bert`, `vit` or `resnet`. A name needs the `hub` extra. A key of the
    config that nnkit cannot follow raises, and one that it does not know warns.
    """
    if not is_floating(dtype := jnp.dtype(dtype)):
        raise BadValueError(f"dtype must be floating, got {dtype}. For int8, use models.quantize.")
    repository = Repository(name_or_folder, revision)
    config = Config(repository.json("config.json"))
    family = FAMILIES[config.one_of("model_type", config.get("model_type"), FAMILIES)]
    config.require({**_NEVER_IMPLEMENTED, **family.fixed})
    with ExitStack() as stack:
        shards = [stack.enter_context(tensor_files.opened(p)) for p in repository.weight_files()]
        tensors = _tensors(shards, family.prefix)
        model = _model(repository.name, family, config, tensors)
        return model, _state(repository.name, family, model, tensors, dtype)


def _tensors(shards: Iterable[TensorFile], prefix: str) -> Tensors:
    tensors = Tensors({})
    for shard in shards:
        for stored_name in shard.entries:
            name = stored_name.removeprefix(prefix)
            # Checkpoints that began in TensorFlow call a norm's weights gamma and beta.
            name = re.sub(r"\.gamma$", ".weight", name)
            name = re.sub(r"\.beta$", ".bias", name)
            tensors.readers[name] = partial(shard.tensor, stored_name)
    return tensors


def _model(source: str, family: Family, config: Config, tensors: Tensors) -> Model:
    try:
        model = family.build(config, tensors)
    except BadFileError:
        raise
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise BadFileError(f"The config of {source} describes no model: {error}") from error
    if unknown := config.unknown(family.harmless):
        warn(
            f"The config of {source} has keys that nnkit does not know, and ignores: "
            f"{listing(unknown, limit=len(unknown))}. If they shape the model, its outputs are "
            "wrong; if not, remove them from config.json or filter this warning."
        )
    return model


def _state(
    source: str, family: Family, model: Model, tensors: Tensors, dtype: DTypeLike
) -> ModelState:
    specs = leaf_specs(Program(Graph(model)))
    leaf_links = [links.find(family.tensors, path) for path in specs]
    _check_names(source, leaf_links, tensors.readers, family.spare)
    leaves = {}
    for link in leaf_links:
        spec = specs[link.leaf]
        leaf = _leaf(link, tensors, spec.shape, np.float32 if spec.is_buffer else dtype)
        leaves[link.leaf] = ("buffers" if spec.is_buffer else "params", leaf)
    return from_leaves(leaves, ())


def _check_names(
    source: str, leaf_links: Iterable[Link], stored: Collection[str], spare: str
) -> None:
    wanted: set[str] = set()
    for link in leaf_links:
        wanted.update(link.tensors)
    missing = sorted(wanted.difference(stored))
    unused = [name for name in stored if name not in wanted and not re.fullmatch(spare, name)]
    if missing or unused:
        raise BadFileError(
            f"The weights of {source} do not fit its config. "
            f"Missing tensors: {listing(missing)}. Unused tensors: {listing(unused)}."
        )


def _leaf(link: Link, tensors: Tensors, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    arrays = [tensors.read(name) for name in link.tensors]
    need = f"The config needs {link.leaf!r} of shape {shape} from the tensor {link.tensors[0]!r}"
    if not is_floating(arrays[0].dtype):
        raise BadFileError(
            f"{need}, which is {arrays[0].dtype}. Use a checkpoint that is not quantized."
        )
    try:
        converted = link.convert(*arrays)
    except (ValueError, IndexError) as error:
        raise BadFileError(f"{need}: {error}.") from None
    if converted.shape != shape:
        raise BadFileError(f"{need}: it gives {converted.shape}.")
    leaf = tensor_files.aligned(shape, dtype)
    leaf[...] = converted
    return jax.device_put(leaf, may_alias=True)

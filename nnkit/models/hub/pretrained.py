"""`from_pretrained`: a Hugging Face checkpoint as an ordinary model and state."""

import json
import os
import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from nnkit.compiler.initialization import leaf_specs
from nnkit.compiler.programs import Program
from nnkit.compiler.state import ModelState, from_leaves
from nnkit.errors import (
    BadFileError,
    BadValueError,
    MissingFileError,
    file_errors,
    import_extra,
    listing,
)
from nnkit.functional.arrays import is_floating
from nnkit.graph.analysis import Graph
from nnkit.graph.nodes import Model
from nnkit.models.hub.families import FAMILIES, Config, Family
from nnkit.storage import container
from nnkit.storage.container import StrPath

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_LEAVES = {"bias": "bias", "mean": "running_mean", "var": "running_var"}  # the rest are "weight"


def _fetch(source: StrPath, revision: str | None, name: str) -> Path | None:
    """A file of the checkpoint, or None if it has no such file."""
    if os.path.isdir(source):
        if revision is not None:
            raise BadValueError(
                f"revision= applies to a model on the hub, and {source} is a folder."
            )
        return Path(source, name) if Path(source, name).is_file() else None
    if not isinstance(source, str) or source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise MissingFileError(f"There is no folder {source}.")
    hub = import_extra("huggingface_hub", "hub")
    try:
        with file_errors("download", f"{name} of {source}"):
            return Path(hub.hf_hub_download(source, name, revision=revision))
    except OSError as error:
        if isinstance(error.__cause__, hub.errors.RemoteEntryNotFoundError):
            return None
        raise


def _json(path: Path) -> dict[str, Any]:
    with file_errors("read", path):
        text = path.read_bytes()
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise BadFileError(f"{path} is not a JSON object: {error}") from None


def _weight_files(source: StrPath, revision: str | None) -> list[Path]:
    if whole := _fetch(source, revision, _WHOLE):
        return [whole]
    if not (index := _fetch(source, revision, _INDEX)):
        raise MissingFileError(
            f"{source} has no {_WHOLE}. nnkit does not read pickled weights such as "
            "pytorch_model.bin, which can run code: convert them to safetensors."
        )
    names = sorted({Path(name).name for name in _json(index).get("weight_map", {}).values()})
    shards = {name: _fetch(source, revision, name) for name in names}
    if absent := [name for name, path in shards.items() if path is None]:
        raise MissingFileError(f"{source} lacks the shards {listing(absent)}.")
    return [path for path in shards.values() if path]


def _sources(kind: str, family: Family, path: str) -> tuple[list[str], Any]:
    """The tensors that make one of our leaves, and the function that makes it of them."""
    if (kind, path) == ("vit", "positions/table"):
        names = ["embeddings.position_embeddings", "embeddings.cls_token"]
        return names, lambda table, token: np.concatenate([table[:, :1] + token, table[:, 1:]], 1)[
            0
        ]
    module, _, leaf = re.sub(r"_(kernel|bias)$", r"/\1", path).replace("/", ".").rpartition(".")
    part = module.rpartition(".")[2]
    for pattern, theirs in family.modules.items():
        module = re.sub(pattern, theirs, module)
    names = [f"{module}.{_LEAVES.get(leaf, 'weight')}"]
    if module.endswith("c_attn"):
        return names, lambda a: np.split(a, 3, axis=-1)[("query", "key", "value").index(part)]
    if leaf != "kernel" or (kind == "gpt2" and part != "head"):  # GPT-2 stores (in, out)
        return names, lambda a: a
    return names, lambda a: np.moveaxis(a, (0, 1), (-1, -2))


def from_pretrained(
    name_or_folder: StrPath, *, revision: str | None = None, dtype: DTypeLike = "float32"
) -> tuple[Model, ModelState]:
    """Load a GPT-2, Llama, BERT, ViT or ResNet from a folder, or by name from the Hugging Face hub.

    The config decides the architecture, and the weights must be safetensors. The model is that
    of `gpt2`, `llama`, `bert`, `vit` or `resnet`. A name needs the `hub` extra.
    """
    if not is_floating(dtype := jnp.dtype(dtype)):
        raise BadValueError(f"dtype must be floating, got {dtype}. For int8, use models.quantize.")
    if not (config_file := _fetch(name_or_folder, revision, "config.json")):
        raise MissingFileError(f"{name_or_folder} has no config.json.")
    config = Config(_json(config_file))
    family: Family = config.pick("model_type", FAMILIES, None)
    config.require(quantization_config=None, pruned_heads=None)
    with ExitStack() as stack:
        readers = {}
        for shard in _weight_files(name_or_folder, revision):
            file = stack.enter_context(container.opened(shard))
            for name in file.entries:
                # Checkpoints that began in TensorFlow call a norm's weights gamma and beta.
                own = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))
                readers[own.removeprefix(family.prefix)] = partial(file.tensor, name)
        model = family.model(config, readers)
        specs = leaf_specs(Program(Graph(model)))
        sources = {path: _sources(config["model_type"], family, path) for path in specs}
        wanted = {name for names, _ in sources.values() for name in names}
        unused = [
            name for name in readers if name not in wanted and not re.fullmatch(family.spare, name)
        ]
        if (missing := wanted - readers.keys()) or unused:
            raise BadFileError(
                f"The weights of {name_or_folder} do not fit its config. "
                f"Missing tensors: {listing(sorted(missing))}. Unused tensors: {listing(unused)}."
            )
        leaves = {}
        for path, (names, make) in sources.items():
            spec, arrays = specs[path], [readers[name]() for name in names]
            try:
                value = container.aligned(spec.shape, np.float32 if spec.is_buffer else dtype)
                if (made := make(*arrays)).shape != spec.shape:
                    raise ValueError(f"it gives {made.shape}")
                value[...] = made
            except ValueError as error:
                raise BadFileError(
                    f"The config needs {path!r} of shape {spec.shape} from the tensor {names[0]!r}: {error}."
                ) from None
            group = "buffers" if spec.is_buffer else "params"
            leaves[path] = group, jax.device_put(value, may_alias=True)
    return model, from_leaves(leaves, ())

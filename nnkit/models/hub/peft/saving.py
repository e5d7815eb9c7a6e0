"""A model with LoRA adapters as the two files of a peft adapter.

peft adds them to the base's checkpoint. So they hold, beside the adapters, every weight that trains
or that differs from the checkpoint's.
"""

import json
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.state import ModelState, all_leaves, flat
from nnkit.errors import BadValueError, listing
from nnkit.graph.graph import Graph
from nnkit.graph.nodes import Model
from nnkit.models import bases
from nnkit.models.families.links import UNCHANGED, Link, covering
from nnkit.models.hub.matching import exact_match, find_match
from nnkit.models.hub.peft import modules
from nnkit.models.hub.peft.config import HEADS, TASKS, is_inside
from nnkit.models.hub.peft.modules import HEAD, Factors, Shapes, is_weight, module_of
from nnkit.models.hub.pretrained import ModelClass, Tensors
from nnkit.models.hub.repository import JsonObject, Repository
from nnkit.models.vocabulary import token_embeddings
from nnkit.weights.low_rank import DOWN, UP, LoraFormat, base_format
from nnkit.weights.plain import PLAIN

_SAMPLED = 4  # tensors by which the base is known again
_USE_MERGE = "Save the whole model, with merge=True."


class AdapterFiles(NamedTuple):
    config: JsonObject
    tensors: dict[str, np.ndarray]
    metadata: dict[str, str]
    classes: int | None


class _Weights:
    """A model's weights, by the names that they have in the class that it matches."""

    def __init__(self, like: ModelClass, model: Model, state: ModelState) -> None:
        self.graph = graph = Graph(model)
        self.leaves = {path: leaf for path, (_, leaf) in all_leaves(state).items()}
        self.shapes = own = modules.weight_shapes(graph, state)
        self._params = flat(state.params).keys()
        self._renamed: dict[str, Array] = {}  # of the layers that the user named
        if (exact := exact_match(like, model, own)) is not None:
            self.model_class, self.classes = exact
            return
        match = find_match(like, model, state)
        self.model_class, self.classes = match.model_class, match.classes
        self._renamed = {a: b for a, b in match.reference_leaves.items() if a not in own}
        self.shapes = {path: leaf.shape for path, leaf in match.reference_leaves.items()}
        self.shapes |= {view: own[view] for view in Graph(match.reference).ties if view in own}
        outside = [a for a in own if a not in self.shapes and (self.trains(a) or self.factors(a))]
        if match.mismatches and outside:
            raise BadValueError(
                f"An adapter for {like.source} has no place for {listing(outside)}. {_USE_MERGE}"
            )

    def _stored(self, path: str) -> str:
        return self.graph.ties[path].target if path in self.graph.ties else path

    def trains(self, path: str) -> bool:
        """Whether the weight itself is trainable, and not just its adapter."""
        path = self._stored(path)
        suffixes = base_format(self.graph.formats.get(path, PLAIN)).suffixes
        return path in self._renamed or any(path + end in self._params for end in ("", *suffixes))

    def factors(self, path: str) -> Factors | None:
        stored = self._stored(path)
        if not isinstance(format := self.graph.formats.get(stored), LoraFormat):
            return None
        down, up = (np.asarray(self.leaves[stored + end], np.float32) for end in (DOWN, UP))
        factors = Factors(down, up, format.alpha)
        return (
            factors.transposed() if stored != path and self.graph.ties[path].transpose else factors
        )

    def value(self, path: str, merged: bool = False) -> np.ndarray:
        if path in self._renamed:
            return np.asarray(self._renamed[path])
        value = np.asarray(modules.base_weight(self.graph, self.leaves, path))
        if merged and (factors := self.factors(path)):
            return (
                value.astype(np.float32) + factors.alpha / factors.rank * factors.down @ factors.up
            )
        return value

    def is_loaded_from(self, path: str, original: np.ndarray) -> bool:
        """Whether a weight is a checkpoint's, as it is or in half precision, and in its format."""
        if original.shape != self.shapes[path]:
            return False
        if (tie := self.graph.ties.get(path)) is not None:
            return self.is_loaded_from(tie.target, original.T if tie.transpose else original)
        store = getattr(base_format(self.graph.formats.get(path, PLAIN)), "store", None)
        leaf = np.asarray(self.leaves[path]) if store else self.value(path)
        for dtype in (np.float32, jnp.bfloat16, np.float16):
            with np.errstate(over="ignore"):
                rounded = original.astype(dtype, copy=False)
            # A quantizer's arithmetic may round a few values another way on another device.
            if store and np.mean(np.asarray(store(jnp.asarray(rounded))[""]) != leaf) < 1e-3:
                return True
            if not store and np.array_equal(rounded.astype(leaf.dtype, copy=False), leaf):
                return True
        return False


def adapter_files(
    base: Repository, like: ModelClass, model: Model, state: ModelState
) -> AdapterFiles:
    """What peft needs to make this model from `base`, whose class is `like`."""
    if not any(isinstance(format, LoraFormat) for format in Graph(model).formats.values()):
        raise BadValueError(f"The model has no adapters. Add them with models.lora. {_USE_MERGE}")
    weights = _Weights(like, model, state)
    model_class = weights.model_class
    links = modules.module_links(model_class, weights.shapes, model_class.architecture.prefix)
    task = next((task for task, ends in TASKS.items() if model_class.name.endswith(ends)), None)
    with modules.stored_tensors(base, like) as stored:
        changed, new = _compare(weights, stored)
        samples = _samples(weights, stored)
    changed |= set(filter(weights.trains, weights.shapes))
    _check_covered(weights, links, changed)

    whole = _whole_modules(weights, links, new, HEADS.get(task or "", ()))
    adapters = _adapters(weights, [link for link in links if not is_inside(module_of(link), whole)])
    tensors: dict[str, np.ndarray] = {}
    for link in links:
        module, is_whole = module_of(link), is_inside(module_of(link), whole)
        if module in adapters and is_weight(link):
            ends = modules.EMBEDDING if link.leaves[0].endswith("/table") else modules.LINEAR
            tensors |= {
                module + a: b for a, b in zip(ends, adapters[module].to_peft(), strict=True)
            }
        if is_whole or not changed.isdisjoint(link.leaves):
            values = link.conversion.save(*(weights.value(path, is_whole) for path in link.leaves))
            for name, value in zip(link.tensors, values, strict=True):
                wrapped = name.replace(module, f"{module}.base_layer", 1)
                tensors[wrapped if module in adapters else name] = value
    for name in [name for name in tensors if name.endswith(".running_var")]:
        tensors[name.replace("running_var", "num_batches_tracked")] = np.zeros((), np.int64)

    config = _config(weights, adapters) | {
        "base_model_name_or_path": base.location,
        "revision": base.revision,
        "task_type": task,
        "auto_mapping": {"base_model_class": model_class.name, "parent_library": "transformers"},
        "modules_to_save": whole or None,
        "fan_in_fan_out": any(
            a.conversion is UNCHANGED and a.leaves[0].endswith("kernel") for a in links
        ),
    }
    tensors = {modules.ROOT + name: np.array(value, order="C") for name, value in tensors.items()}
    return AdapterFiles(config, tensors, {modules.SAMPLES: json.dumps(samples)}, weights.classes)


def _compare(weights: _Weights, stored: Tensors) -> tuple[set[str], set[str]]:
    """The weights that are not the checkpoint's, and those of them that peft must keep apart.

    The second kind is a new head, or either side of a tie that the model has lost.
    """
    family, architecture = weights.model_class.family, weights.model_class.architecture
    body, head = (
        covering(table, weights.shapes) for table in (family.tensors, architecture.tensors)
    )
    tables = {f"{layer}/table" for layer in token_embeddings(weights.graph)}
    vocabulary = {HEAD, "head/bias", *tables}
    changed: set[str] = set()
    new: set[str] = set()
    tied: set[str] = set()  # in the checkpoint
    for link in body + head:
        names = link.tensors
        if link.leaves == (HEAD,) and names[0] not in stored:
            names = next(other.tensors for other in body if other.leaves[0] in tables)
            tied = {HEAD, *tables}
        if any(name not in stored for name in names):
            if names[0] not in family.zeros or weights.value(link.leaves[0]).any():
                changed.update(link.leaves)
                new.update(set(link.leaves) - vocabulary)
            continue
        originals = link.conversion.load(*(stored.read(name, np.float32) for name in names))
        for path, original in zip(link.leaves, originals, strict=True):
            if not weights.trains(path) and weights.is_loaded_from(path, original):
                continue
            changed.add(path)
            if link in head and path not in vocabulary:
                new.add(path)
    frozen = [path for path in changed - new - vocabulary if not weights.trains(path)]
    # Running statistics are never among the parameters. They change along with their layer's.
    if frozen := [path for path in frozen if not path.endswith(("/mean", "/var"))]:
        raise BadValueError(
            f"The frozen weights {listing(sorted(frozen), 4)} are not those of "
            f"{weights.model_class.source}, so an adapter for that would give other results. Give "
            f"the model's own base as like=, or unfreeze those that you trained. Or: {_USE_MERGE}"
        )
    # As transformers resizes a table that two sides share, it leaves peft no module to adapt.
    if family.copies and any(path in changed and weights.factors(path) for path in tables):
        new |= {HEAD, *tables}
    return changed, new if HEAD in weights.graph.ties else new | (changed & tied)


def _samples(weights: _Weights, stored: Tensors) -> dict[str, str]:
    """A few values of some of the checkpoint's matrices, from its first block to its last."""
    shapes: Shapes = {a: b for a, b in weights.shapes.items() if a.endswith("kernel")}
    names = [link.tensors[0] for link in covering(weights.model_class.family.tensors, shapes)]
    names = [name for name in names if name in stored and not name.startswith("pooler")]
    chosen = names[:: max(len(names) // _SAMPLED, 1)]
    return bases.samples({name: jax.device_put(stored.read(name, np.float32)) for name in chosen})


def _check_covered(weights: _Weights, links: list[Link], changed: set[str]) -> None:
    """Raise on weights for which peft has no module, or no adapter of the same form."""
    covered = {path for link in links for path in link.leaves}
    adapted = set(filter(weights.factors, weights.shapes))
    grouped = {
        f"{step.owner}/kernel"
        for step in weights.graph.steps
        if "multiplier" in step.layer.options or step.layer.options.get("groups", 1) > 1
    }
    if lost := ((changed | adapted) - covered) | (adapted & grouped):
        raise BadValueError(
            f"peft's adapters for experts and for convolutions in groups have another form, so "
            f"{listing(sorted(lost), 4)} cannot be saved as one. Leave those out. Or: {_USE_MERGE}"
        )


def _whole_modules(
    weights: _Weights, links: list[Link], new: set[str], heads: tuple[str, ...]
) -> list[str]:
    """`modules_to_save`: those that peft adds for the task, new ones, and trainable ones."""
    names = {head for head in heads if any(is_inside(module_of(link), [head]) for link in links)}
    for link in filter(is_weight, links):
        trains = any(map(weights.trains, link.leaves)) and not any(
            map(weights.factors, link.leaves)
        )
        if (trains or not new.isdisjoint(link.leaves)) and not is_inside(module_of(link), heads):
            names.add(module_of(link))
    return sorted(names)


def _adapters(weights: _Weights, links: list[Link]) -> dict[str, Factors]:
    adapters = {}
    for link in filter(is_weight, links):
        if any(parts := [weights.factors(path) for path in link.leaves]):
            adapters[module_of(link)] = modules.join(parts)
    if not adapters:
        raise BadValueError(
            f"Only the new head has adapters, and peft saves a head whole. {_USE_MERGE}"
        )
    return adapters


def _config(weights: _Weights, adapters: Mapping[str, Factors]) -> JsonObject:
    """The keys that describe the adapters. The commonest rank and alpha need no pattern."""
    formats = weights.graph.formats.values()
    rates = {format.dropout for format in formats if isinstance(format, LoraFormat)}
    if len(rates) > 1:
        raise BadValueError(
            f"peft has one lora_dropout, and these adapters have {listing(sorted(rates))}. Give "
            "the same dropout to each call of models.lora."
        )
    ranks = {module: factors.rank for module, factors in adapters.items()}
    alphas = {m: int(f.alpha) if f.alpha % 1 == 0 else f.alpha for m, f in adapters.items()}
    rank, alpha = (Counter(values.values()).most_common(1)[0][0] for values in (ranks, alphas))
    return {
        "peft_type": "LORA",
        "target_modules": sorted(adapters),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {module: value for module, value in ranks.items() if value != rank},
        "alpha_pattern": {module: value for module, value in alphas.items() if value != alpha},
        "lora_dropout": rates.pop(),
        "bias": "none",
        "inference_mode": True,
    }

"""Reading a peft adapter, and putting it on the model and state of its base."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from nnkit.compiler.passes.folding import as_floats
from nnkit.compiler.sharding import Placement, Sharding, placed
from nnkit.compiler.state import ModelState, all_leaves, flat, from_leaves, with_metadata
from nnkit.errors import BadFileError, BadValueError, FileError, MissingFileError, listing
from nnkit.functional.arrays import is_floating, wide_dtype
from nnkit.graph.graph import Graph
from nnkit.graph.nodes import Model
from nnkit.graph.surgery import copy_model
from nnkit.models import bases
from nnkit.models.families.family import classifies
from nnkit.models.families.links import Link, covering, inside
from nnkit.models.hub.folders import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG
from nnkit.models.hub.peft import modules
from nnkit.models.hub.peft.config import MERGE_IN_PEFT, TASKS, LoraConfig
from nnkit.models.hub.peft.modules import HEAD, Factors, Shapes, is_weight, module_of
from nnkit.models.hub.pretrained import ModelClass
from nnkit.models.hub.repository import Repository, may_be_on_the_hub
from nnkit.models.selection import kernels
from nnkit.models.vocabulary import resize_vocabulary, token_embeddings
from nnkit.paths import StrPath
from nnkit.storage.container import open_safetensors
from nnkit.weights.low_rank import DOWN, UP, LoraFormat
from nnkit.weights.plain import PLAIN

Arrays = dict[str, np.ndarray]

_TIED = {(HEAD,), ("tokens/table",)}  # the leaves that `ensure_weight_tying` is about
_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
_OF_BASE = re.compile(r"\.(base_layer|original_module)(?=\.)")


def base_of(adapter: Repository) -> Repository:
    """The checkpoint that an adapter names as its base."""
    config = LoraConfig(adapter.name, adapter.json(ADAPTER_CONFIG))
    advice = f"Name the base yourself: from_pretrained(base, adapter={adapter.name!r})."
    if not (name := config["base_model_name_or_path"]):
        raise BadFileError(f"The adapter {adapter.name} does not name its base. {advice}")
    try:
        base = Repository(name, config["revision"])
    except (FileError, BadValueError) as error:
        raise MissingFileError(
            f"The adapter {adapter.name} is for {name}, which does not open. {advice} {error}"
        ) from error
    if base.is_adapter:
        raise BadFileError(f"The adapter {adapter.name} is for {name}, another adapter. {advice}")
    return base


@dataclass(frozen=True)
class Adapter:
    """The contents of an adapter's folder, by the names of peft's modules and tensors."""

    repository: Repository
    config: LoraConfig
    factors: dict[str, Factors]
    copies: Arrays  # of `modules_to_save`. Each serves one module, even if the base's is tied.
    replacements: Arrays  # of the base's own tensors: biases, or an embedding with added tokens
    samples: dict[str, str]  # of some tensors of the base, if nnkit saved it
    labels: list[str] | None  # of a classifier's classes, likewise

    @property
    def name(self) -> str:
        return self.repository.name

    @staticmethod
    def read(repository: Repository) -> "Adapter":
        if not repository.has(ADAPTER_CONFIG):
            raise BadValueError(
                f"{repository.name} holds no peft adapter: it has no {ADAPTER_CONFIG}."
            )
        config = LoraConfig(repository.name, repository.json(ADAPTER_CONFIG))
        pairs: dict[str, Arrays] = defaultdict(dict)
        copies, replacements = {}, {}
        with open_safetensors(repository.fetch(ADAPTER_WEIGHTS)) as file:
            for key in file.entries:
                if not is_floating(file.dtype(key)):  # a batch norm's count of batches
                    continue
                name, tensor = key.removeprefix(modules.ROOT), file.tensor(key, np.float32)
                if factor := _FACTOR.fullmatch(name):
                    pairs[factor[1]][factor[2]] = tensor
                elif config.saves(name) and not _OF_BASE.search(name):
                    copies[name.replace(".modules_to_save.", ".")] = tensor
                else:
                    replacements[_OF_BASE.sub("", name)] = tensor
            try:
                samples = dict(json.loads(file.metadata.get(modules.SAMPLES, "{}")))
                labels = json.loads(file.metadata.get(modules.LABELS, "null"))
            except (ValueError, TypeError) as error:
                raise BadFileError(f"The metadata of {file.path} is damaged: {error}") from None
        factors = {name: _factors(repository.name, config, name, pairs[name]) for name in pairs}
        if not factors:
            raise BadFileError(f"The adapter {repository.name} has no tensor lora_A or lora_B.")
        return Adapter(repository, config, factors, copies, replacements, samples, labels)

    def model_class(self, base: Repository) -> ModelClass:
        """The class that peft wrapped, which may have another head than the base's checkpoint."""
        stored = ModelClass.of(base.name, base.json(CONFIG))
        task, names = self.config["task_type"], [stored.name, *stored.family.architectures]
        wrapped = (self.config["auto_mapping"] or {}).get("base_model_class")
        fitting = [name for name in names if name == wrapped or name.endswith(TASKS.get(task, ()))]
        has_prefix = any(name.startswith(stored.architecture.prefix) for name in self.factors)
        if task == "FEATURE_EXTRACTION" and not has_prefix:
            return stored.bare()
        return stored._replace(name=fitting[0]) if fitting else stored

    def head(self, base: Repository) -> tuple[int | None, str | None]:
        """The `classes` and `head` with which to load the base. None keeps the checkpoint's."""
        wanted = self.model_class(base)
        for link in covering(wanted.architecture.tensors, {"classifier/kernel": ()}):
            if (weight := (self.replacements | self.copies).get(link.tensors[0])) is not None:
                return len(np.atleast_1d(weight)), wanted.architecture.head
        if wanted.name == ModelClass.of(base.name, base.json(CONFIG)).name:
            return None, None
        return wanted.classes if classifies(wanted.name) else None, wanted.architecture.head

    def misfit(self, base: Repository, why: str) -> BadFileError:
        named = self.config["base_model_name_or_path"]
        advice = f"It names {named} as its base." if named else "Load it on its own base."
        return BadFileError(f"The adapter {self.name} does not fit {base.name}: {why}. {advice}")


def base_and_adapter(
    repository: Repository, adapter: StrPath | None
) -> tuple[Repository, Adapter | None]:
    """The checkpoint to load, and the adapter to put on it: `adapter`, or the repository itself."""
    if not repository.is_adapter:
        return repository, None if adapter is None else Adapter.read(Repository(adapter, None))
    if adapter is not None:
        raise BadValueError(
            f"{repository.name} is an adapter itself, and takes no adapter=. To stack the two, "
            "merge the first into its base with save_pretrained."
        )
    return base_of(repository), Adapter.read(repository)


def _factors(source: str, config: LoraConfig, module: str, pair: Arrays) -> Factors:
    a, b, rank = pair.get("A", np.zeros(0)), pair.get("B", np.zeros(0)), config.rank(module)
    if a.ndim > 1 and len(a) == rank and b.shape[1:] == (rank, *[1] * (a.ndim - 2)):
        return Factors.from_peft(a, b, config.alpha(module))
    if a.ndim > 2 and len(a) == rank and b.ndim == a.ndim:
        raise BadFileError(
            f"{source} adapts {module!r}, a convolution in groups, whose adapter in peft mixes the "
            "groups. nnkit does not implement that."
        )
    raise BadFileError(
        f"The config of {source} gives {module!r} the rank {rank}, but its tensors have the shapes "
        f"{ {name: tensor.shape for name, tensor in pair.items()} }."
    )


class _Change(NamedTuple):
    """What an adapter does to a leaf, in one of the modules that use it."""

    copy: np.ndarray | None = None
    factors: Factors | None = None

    def transposed(self) -> "_Change":
        copy, factors = self
        return _Change(None if copy is None else copy.T, factors and factors.transposed())

    def equals(self, other: "_Change") -> bool:
        ours, theirs = jax.tree.leaves(self), jax.tree.leaves(other)
        return len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))


def add_adapter(
    model: Model,
    state: ModelState,
    adapter: Adapter,
    base: Repository,
    *,
    strict: bool = True,
    sharding: Sharding = None,
) -> tuple[Model, ModelState]:
    """The model that `lora` would give, with the adapter's weights.

    `model` is that of `base`, with the head of `adapter.head(base)`. It may be quantized, and may
    have further layers. Unless `strict` is off, a base that only has the right shapes is refused.
    """
    model_class = adapter.model_class(base)
    shapes = modules.weight_shapes(Graph(model), state)
    links, unused = _links(adapter, base, model_class, shapes)
    replaced = _leaves(adapter, base, adapter.replacements, links + unused)
    copies = _copies(adapter, base, links)
    model, state = _with_vocabulary(model, state, [replaced, *copies])
    graph = Graph(model)
    shapes = modules.weight_shapes(graph, state)
    uses: dict[str, list[_Change]] = defaultdict(list)
    for link, copy in zip(links, copies, strict=True):
        for path, factors in zip(link.leaves, _parts(adapter, base, link), strict=True):
            uses[path].append(_Change(copy.get(path), factors))
    for path, changes in uses.items():
        for value in (replaced.get(path), *(part for change in changes for part in change)):
            if value is not None and value.shape != shapes[path]:
                why = f"it is for {path!r} of shape {value.shape}, and that is {shapes[path]}"
                raise adapter.misfit(base, why)
    supplied = {*replaced, *(path for copy in copies for path in copy)}
    _check_base(adapter, base, model_class, shapes, supplied, strict)

    placement = Placement.for_loading(sharding)
    if HEAD in graph.ties and HEAD in replaced:  # peft writes both into the one weight
        replaced.setdefault(graph.ties[HEAD].target, replaced.pop(HEAD).T)
    biases = [
        path for path in replaced if path.endswith("bias") and adapter.config["bias"] != "none"
    ]
    # What the adapter's class lacks, such as a new head of the caller's, goes on training.
    known = {path for link in links + unused for path in link.leaves}
    new = [path for path in flat(state.params) if path not in known]
    state = state.freeze("*").unfreeze(*new) if new else state.freeze("*")
    graph, state = _with_leaves(graph, state, replaced, biases, placement)
    graph, state = _resolve_ties(graph, state, uses, adapter, model_class)
    trained = {path: change.copy for path, [change, *_] in uses.items() if change.copy is not None}
    graph, state = _with_leaves(graph, state, trained, trained, placement)
    adapted = {path: change.factors for path, [change, *_] in uses.items() if change.factors}
    return _with_factors(graph, state, adapted, adapter, placement)


def _links(
    adapter: Adapter, base: Repository, model_class: ModelClass, shapes: Shapes
) -> tuple[list[Link], list[Link]]:
    """The links by the adapter's names: those that modules compute with, and the checkpoint's."""
    family = model_class.family
    given = {
        *adapter.copies,
        *adapter.replacements,
        *(f"{name}.weight" for name in adapter.factors),
    }
    architectures = [model_class.architecture, *family.architectures.values()]
    prefixes = dict.fromkeys([*(architecture.prefix for architecture in architectures), ""])
    namings = [
        (prefix, modules.module_links(model_class, shapes, prefix, renamed))
        for prefix in prefixes
        for renamed in (True, False)
    ]
    prefix, links = max(namings, key=lambda naming: len(given & _tensor_names(naming[1])))
    stored = inside(prefix.removesuffix("."), covering(family.tensors, shapes))
    stored += covering(model_class.architecture.tensors, shapes)

    def is_spare(name: str) -> bool:
        return re.fullmatch(family.spare, name.removeprefix(prefix)) is not None

    unknown = sorted(name for name in given - _tensor_names(links + stored) if not is_spare(name))
    if adapter.config["bias"] != "none":  # peft then writes a copy's biases again, under odd names
        unknown = [
            name for name in unknown if not (name in adapter.copies and name.endswith(".bias"))
        ]
    if unknown:
        raise adapter.misfit(base, f"the model has nothing for its {listing(unknown, 4)}")
    for link in filter(is_weight, links):
        module, is_given = module_of(link), link.tensors[0] in given
        if is_spare(link.tensors[0]) and not is_given:
            continue
        if adapter.config.saves(module) and link.tensors[0] not in adapter.copies:
            raise adapter.misfit(base, f"it trains all of {module!r}, but has no tensors for it")
        targeted = adapter.config.targets(module)
        if targeted and module not in adapter.factors:
            raise adapter.misfit(base, f"it targets {module!r}, but has no tensors for it")
        is_tied = adapter.config["ensure_weight_tying"] and link.leaves in _TIED
        if targeted is False and module in adapter.factors and not is_tied:
            raise BadFileError(
                f"{adapter.name} has an adapter for {module!r}, which its config does not target."
            )
    return links, stored


def _tensor_names(links: Iterable[Link]) -> set[str]:
    return {name for link in links for name in link.tensors}


def _leaves(adapter: Adapter, base: Repository, tensors: Arrays, links: Iterable[Link]) -> Arrays:
    """The leaves that these whole tensors make."""
    leaves: Arrays = {}
    for link in links:
        if tensors.keys().isdisjoint(link.tensors):
            continue
        try:
            values = link.conversion.load(*(tensors[name] for name in link.tensors))
        except (ValueError, LookupError) as error:
            raise adapter.misfit(base, f"it has no fitting {listing(link.tensors)}") from error
        leaves |= zip(link.leaves, values, strict=True)
    return leaves


def _copies(adapter: Adapter, base: Repository, links: list[Link]) -> list[Arrays]:
    """For each link, the leaves of its module's own copy. Tied modules may share one."""
    tied = _tensor_names(link for link in links if link.leaves in _TIED)
    tensors = adapter.copies
    if adapter.config["ensure_weight_tying"] and not tied.isdisjoint(tensors):
        tensors = {name: a for name, a in adapter.replacements.items() if name in tied} | tensors
    return [_leaves(adapter, base, tensors, [link]) for link in links]


def _parts(adapter: Adapter, base: Repository, link: Link) -> list[Factors | None]:
    """The adapter of each of a link's leaves."""
    count = len(link.leaves)
    if not is_weight(link) or (whole := adapter.factors.get(module_of(link))) is None:
        return [None] * count
    if whole.shape[-1] % count:
        raise adapter.misfit(base, f"it gives {module_of(link)!r} {whole.shape[-1]} outputs")
    return modules.split(whole, count)


def _with_vocabulary(
    model: Model, state: ModelState, supplied: Iterable[Arrays]
) -> tuple[Model, ModelState]:
    """The model with as many tokens as the adapter's own table or head has, if it has one."""
    axes = {f"{layer}/table": 0 for layer in token_embeddings(Graph(model))} | {HEAD: -1}
    for leaves in supplied:
        for path in axes.keys() & leaves.keys():
            return resize_vocabulary(model, state, np.atleast_2d(leaves[path]).shape[axes[path]])
    return model, state


def _check_base(
    adapter: Adapter,
    base: Repository,
    model_class: ModelClass,
    shapes: Shapes,
    supplied: set[str],
    strict: bool,
) -> None:
    """Raise if a new head would keep random weights or, if `strict`, on signs of another base."""
    stored = ModelClass.of(base.name, base.json(CONFIG))
    with modules.stored_tensors(base, stored) as tensors:
        links = covering({**stored.family.tensors, **model_class.architecture.tensors}, shapes)
        absent = [link for link in links if link.tensors[0] not in tensors and is_weight(link)]
        fresh = [module_of(link) for link in absent if link.leaves[0] not in {HEAD, *supplied}]
        if fresh and model_class.name != stored.name:
            raise BadFileError(
                f"The adapter {adapter.name} was trained with {listing(fresh)}, which neither it "
                f"nor {base.name} holds. Save it again, with that in modules_to_save."
            )
        sampled = {
            name: tensors.read(name, np.float32) for name in adapter.samples if name in tensors
        }
    named = adapter.config["base_model_name_or_path"] or base.name
    if adapter.samples:
        is_other = bool(bases.differences({"samples": adapter.samples}, jax.device_put(sampled)))
    else:  # a copy on the hub has another owner, and a folder may be called anything
        own, given = (name.rstrip("/").rpartition("/")[2].lower() for name in (named, base.name))
        is_other = base.on_hub and may_be_on_the_hub(named) and own != given
    if strict and is_other:
        raise BadValueError(
            f"The adapter {adapter.name} was trained on {named}, and {base.name} has "
            f"{'other weights' if adapter.samples else 'another name'}. Load it on its own base, "
            "or pass strict=False to use this one."
        )


def _with_leaves(
    graph: Graph, state: ModelState, values: Arrays, trainable: Iterable[str], placement: Placement
) -> tuple[Graph, ModelState]:
    """Put floats in place of these weights. Those that are to train are at least float32."""
    graph, state = as_floats(graph, state, list(values))
    leaves, trainable = all_leaves(state), set(trainable)
    for path, value in values.items():
        group, old = leaves[path]
        trains = path in trainable and group != "buffers"
        value = np.asarray(value, wide_dtype(old.dtype) if trains else old.dtype, order="C")
        leaves[path] = (
            "params" if trains else group,
            placed(value, placement.of_leaf(path, value.shape)),
        )
    return graph, from_leaves(leaves, set(state.frozen_buffers) - trainable, state._metadata)


def _resolve_ties(
    graph: Graph,
    state: ModelState,
    uses: dict[str, list[_Change]],
    adapter: Adapter,
    model_class: ModelClass,
) -> tuple[Graph, ModelState]:
    """peft changes each use of a tied weight apart. Where a head's differs, it gets its own copy."""
    if HEAD in graph.ties and HEAD in uses:
        table = graph.ties[HEAD].target
        if model_class.architecture.tie is None or uses[HEAD][0].transposed().equals(
            uses[table][0]
        ):
            uses[table].append(uses.pop(HEAD)[0].transposed())
        else:
            leaves = all_leaves(state)
            arrays = {path: leaf for path, (_, leaf) in leaves.items()}
            leaves[HEAD] = "frozen", modules.base_weight(graph, arrays, HEAD)
            state = from_leaves(leaves, state.frozen_buffers, state._metadata)
            ties = {view: tie for view, tie in graph.ties.items() if view != HEAD}
            graph = Graph(copy_model(graph, ties=ties))
    for path, [first, *others] in uses.items():
        if not all(map(first.equals, others)):
            raise BadFileError(
                f"The adapter {adapter.name} changes {path!r} in different ways for the modules "
                f"that share it, and nnkit keeps those of a {model_class.name} tied. Leave that "
                "weight out of target_modules and modules_to_save."
            )
    return graph, state


def _with_factors(
    graph: Graph,
    state: ModelState,
    factors: dict[str, Factors],
    adapter: Adapter,
    placement: Placement,
) -> tuple[Model, ModelState]:
    if fixed := sorted(factors.keys() - set(kernels(graph, state, "*"))):
        raise BadFileError(
            f"{adapter.name} adapts {listing(fixed, 4)}, which takes no adapter in nnkit. "
            f"{MERGE_IN_PEFT}"
        )
    formats, leaves = dict(graph.formats), all_leaves(state)
    dropout = float(adapter.config["lora_dropout"])
    for path, (down, up, alpha) in factors.items():
        formats[path] = LoraFormat(formats.get(path, PLAIN), len(up), alpha, dropout)
        dtype = wide_dtype(old if is_floating(old := leaves[path][1].dtype) else np.float32)
        for name, value in {path + DOWN: down, path + UP: up}.items():
            array = np.array(value, dtype, order="C")
            leaves[name] = "params", placed(array, placement.of_leaf(name, array.shape))
    model = copy_model(graph, formats=formats)
    state = from_leaves(leaves, state.frozen_buffers, state._metadata)
    return model, with_metadata(state, Graph(model))

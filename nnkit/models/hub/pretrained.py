"""Reading a checkpoint of transformers into a model and a state.

The config names a family and one of its classes. The family builds the model, and its links say
which tensors of the checkpoint make which leaves of the state.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from nnkit.compiler.initialization import drawer
from nnkit.compiler.keys import as_key
from nnkit.compiler.programs import Program
from nnkit.compiler.shapes import leaf_specs
from nnkit.compiler.sharding import Placement, Sharding, placed
from nnkit.compiler.state import ModelState, from_leaves
from nnkit.errors import BadFileError, BadValueError, ForeignFileError, listing
from nnkit.functional.arrays import is_floating, wide_dtype
from nnkit.graph.graph import Graph
from nnkit.graph.nodes import Model
from nnkit.graph.surgery import copy_model
from nnkit.graph.weights import LeafSpec
from nnkit.models.families.config import Config
from nnkit.models.families.family import FAMILIES, Architecture, Family, HeadSpec, classifies
from nnkit.models.families.links import UNCHANGED, Link, covering, inside
from nnkit.models.families.parts import SMALL_NORMAL
from nnkit.models.hub.folders import CONFIG
from nnkit.models.hub.repository import JsonObject, Repository
from nnkit.models.quantization import quantized_formats
from nnkit.storage.container import TensorFile, aligned, open_safetensors
from nnkit.weights.int4 import Int4Format, Quantized

_NEVER_IMPLEMENTED = """
    quantization_config pruned_heads per_layer_config transformers_weights configuration_files
""".split()
_STRIP = 64  # columns

Quantize = bool | Literal["int8", "int4"]


def load(
    repository: Repository,
    dtype: DTypeLike,
    *,
    classes: int | None = None,
    head: str | None = None,
    fresh: bool = False,
    bare: bool = False,
    config: JsonObject | None = None,
    sharding: Sharding = None,
    quantize: Quantize = False,
) -> tuple[Model, ModelState]:
    """`from_pretrained` of a repository. `bare` leaves out the head; `config` replaces its own."""
    if not is_floating(dtype := jnp.dtype(dtype)):
        raise BadValueError(f'dtype must be floating, got {dtype}. For int8, pass quantize="int8".')
    if not (isinstance(quantize, bool | str) and quantize in (False, True, "int8", "int4")):
        raise BadValueError(f'quantize is False, True, "int8" or "int4", got {quantize!r}.')
    placement = Placement.for_loading(sharding)
    stored = ModelClass.of(repository.name, config or repository.json(CONFIG))
    new_classes = classes is not None
    new_head = new_classes or head is not None
    wanted = stored.with_head(head, new_classes) if new_head else stored
    with ExitStack() as stack:
        shards = [stack.enter_context(open_safetensors(path)) for path in repository.weight_files()]
        tensors = Tensors(shards, [other.prefix for other in stored.family.architectures.values()])
        if bare or (not new_head and _was_saved_bare(stored, tensors)):
            wanted = stored.bare()
        model = _build(wanted, tensors, classes)
        specs = _specs(wanted, model, dtype)
        if wanted.name != stored.name:
            _drop_stored_head(stored, wanted, tensors)
        links = _links_to_read(wanted, tensors, specs, new_head, new_classes, fresh)
        _check_names(wanted, links, tensors, lenient=wanted.name != stored.name)
        formats = _quantized_formats(wanted, model, links, specs, quantize) if quantize else {}
        buffers = [path + end for path, format in formats.items() for end in ("", *format.suffixes)]
        placement.check_rules([*specs, *buffers])

        def put(path: str, array: np.ndarray) -> Array:
            return placed(array, placement.of_leaf(path, array.shape))

        leaves = _read_leaves(links, tensors, specs, formats, put)
    for path in [path for path in specs if path not in leaves]:
        leaves[path] = _fresh_leaf(path, specs[path], placement)
    if formats:
        model = copy_model(Graph(model), formats=dict(formats))
    return model, as_state(specs, leaves, buffers)


def as_state(
    specs: Mapping[str, LeafSpec], leaves: Mapping[str, Array], frozen_buffers: Collection[str] = ()
) -> ModelState:
    groups = {path: "buffers" if spec.is_buffer else "params" for path, spec in specs.items()}
    groups |= dict.fromkeys(frozen_buffers, "buffers")
    return from_leaves({path: (groups[path], leaves[path]) for path in groups}, frozen_buffers)


class ModelClass(NamedTuple):
    """One of transformers' classes, such as BertForMaskedLM, with the config to build it from."""

    source: str  # the checkpoint's name, for messages
    config: Config
    family: Family
    name: str

    @staticmethod
    def of(source: str, values: JsonObject) -> "ModelClass":
        """The class that the values of a config.json name."""
        config = Config(values)
        if config.get("pretrained_cfg") or config.get("model_type") == "timm_wrapper":
            raise ForeignFileError(
                f"{source} is a checkpoint of the library timm, and from_pretrained reads "
                "those of transformers. Import timm.create_model(...) with nk.from_torch."
            )
        family = FAMILIES[config.one_of("model_type", config.get("model_type"), FAMILIES)]
        config.require({**dict.fromkeys(_NEVER_IMPLEMENTED), **family.fixed})
        return ModelClass(source, config, family, config.architecture(list(family.architectures)))

    @property
    def architecture(self) -> Architecture:
        return self.family.architectures[self.name]

    @property
    def classes(self) -> int:
        """How many labels the config gives a classifier."""
        return self.config.classes(self.family.classes)

    def bare(self) -> "ModelClass":
        """The family's class without a head. Where it has one of the encoder alone, that one."""
        architectures = self.family.architectures
        headless = [name for name, other in architectures.items() if not other.tensors]
        encoders = [name for name in headless if architectures[name].head == "tokens"]
        return self._replace(name=(encoders or headless or [self.name])[0])

    def with_head(self, head: str | None, classified: bool) -> "ModelClass":
        """The family's class that has the builder's `head`, with or without labels."""
        if head is None:
            head = self.architecture.head if classifies(self.name) else "pooled"
        architectures = self.family.architectures
        heads = {n: other.head for n, other in architectures.items() if classifies(n) == classified}
        for name in [self.name, *heads]:
            if heads.get(name) == head:
                return self._replace(name=name)
        raise BadValueError(
            f"The family of {self.source} has no head={head!r} {'with' if classified else 'without'} "
            f"classes. Those that it has are: {listing(dict.fromkeys(heads.values()))}."
        )

    def build(self, head: HeadSpec) -> Model:
        try:
            return self.family.build(self.config, head)
        except BadFileError:
            raise
        except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
            raise BadFileError(
                f"The config of {self.source} describes no model: {error}"
            ) from error

    def links(self, leaves: Mapping[str, LeafSpec | Array]) -> tuple[list[Link], list[Link]]:
        """The links between these leaves and the checkpoint's tensors: the body's, and the head's."""
        shapes = {path: leaf.shape for path, leaf in leaves.items()}
        return covering(self.family.tensors, shapes), covering(self.architecture.tensors, shapes)


class Tensors:
    """A checkpoint's tensors, by their names without the body's prefix. They are read on demand."""

    def __init__(self, shards: Iterable[TensorFile], prefixes: Collection[str]) -> None:
        self._locations: dict[str, tuple[TensorFile, str]] = {}
        self.had_prefix = False
        for shard in shards:
            for stored_name in shard.entries:
                prefix = max(filter(stored_name.startswith, ["", *prefixes]), key=len)
                self.had_prefix |= bool(prefix)
                # Checkpoints that began in TensorFlow call a norm's weights gamma and beta.
                name = re.sub(r"\.gamma$", ".weight", stored_name.removeprefix(prefix))
                name = re.sub(r"\.beta$", ".bias", name)
                self._locations[name] = shard, stored_name

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def __iter__(self) -> Iterator[str]:
        return iter(self._locations)

    def drop(self, unwanted: Callable[[str], object]) -> None:
        self._locations = {name: at for name, at in self._locations.items() if not unwanted(name)}

    def read(self, name: str, dtype: DTypeLike | None) -> np.ndarray:
        shard, stored_name = self._locations[name]
        if not is_floating(stored := shard.dtype(stored_name)):
            raise BadFileError(
                f"The tensor {name!r} is {stored}. Use a checkpoint that is not quantized."
            )
        return shard.tensor(stored_name, dtype)

    def _equal(self, first: str, second: str) -> bool:
        locations = (self._locations[first], self._locations[second])
        if len({tuple(shard.entries[name]["shape"]) for shard, name in locations}) > 1:
            return False
        return all(map(np.array_equal, *(shard.pieces(name) for shard, name in locations)))

    def tie(self, copy: str, original: str) -> bool:
        """Keep the two as one tensor, named `original`. If they differ, keep both and return False."""
        if copy not in self:
            return True
        if original in self and not self._equal(copy, original):
            return False
        self._locations.setdefault(original, self._locations.pop(copy))
        return True


def _head_tensors(model_class: ModelClass) -> dict[str, Link]:
    """The tensors that the head may have, each with its link."""
    modules = model_class.architecture.tensors
    links = [link for module in modules for link in inside(module, modules[module])]
    return {name: link for link in links for name in link.tensors}


def _was_saved_bare(stored: ModelClass, tensors: Tensors) -> bool:
    """sentence-transformers saves a body under the config of the language model that it was."""
    architecture = stored.architecture
    only_tied = architecture.tie is not None and len(architecture.tensors) == 1
    if architecture.head != "vocabulary" or tensors.had_prefix or only_tied:
        return False
    return not any(name in tensors for name in _head_tensors(stored))


def _build(wanted: ModelClass, tensors: Tensors, classes: int | None) -> Model:
    """The model. The tensors, not the config, say whether its head is tied and it has a pooler."""
    family, architecture = wanted.family, wanted.architecture
    for copy, original in {**family.copies, **architecture.copies}.items():
        if not tensors.tie(copy, original):
            raise BadFileError(
                f"The tensor {copy!r} differs from {original!r}, and nnkit keeps the two tied. "
                "Save the checkpoint with tied weights."
            )
    tie = architecture.tie
    tied = tie is not None and family.ties(wanted.config) and tensors.tie(*tie)
    if classes is None and classifies(wanted.name):
        classes = wanted.classes
    return wanted.build(
        HeadSpec(architecture.head, classes, tied, "pooler.dense.weight" in tensors)
    )


def _specs(wanted: ModelClass, model: Model, dtype: DTypeLike) -> dict[str, LeafSpec]:
    """The model's leaves in `dtype`, but for buffers and what its family keeps in float32."""
    program = Program(Graph(model))
    inputs = program.inputs
    # No leaf of a family depends on a text's length, so one short trace will do.
    reads_text = all(inputs.specs[name].shape == (None, None) for name in inputs.required)
    example = dict.fromkeys(inputs.required, np.zeros((2, 1), np.int32)) if reads_text else None
    specs = leaf_specs(program, example)
    dtypes = {path: np.float32 if spec.is_buffer else dtype for path, spec in specs.items()}
    for link in wanted.links(specs)[0]:
        if link.conversion.widens:
            dtypes |= dict.fromkeys(link.leaves, wide_dtype(dtype))
    return {path: replace(spec, dtype=np.dtype(dtypes[path])) for path, spec in specs.items()}


def _drop_stored_head(stored: ModelClass, wanted: ModelClass, tensors: Tensors) -> None:
    """Drop the tensors of the stored head, apart from those that the wanted head has too."""
    tie = stored.architecture.tie
    if tie is not None and tie[1] not in tensors:  # the head's weight may be the table's only copy
        tensors.tie(*tie)
    old, new = _head_tensors(stored), _head_tensors(wanted)
    tensors.drop(lambda name: name in old and old[name] != new.get(name))


def _links_to_read(
    wanted: ModelClass,
    tensors: Tensors,
    specs: dict[str, LeafSpec],
    new_head: bool,
    new_classes: bool,
    may_start_fresh: bool,
) -> list[Link]:
    """The links of the leaves that come from the checkpoint. The other leaves start fresh."""
    body, head = wanted.links(specs)
    links, fresh_layers = [], []
    for link in body + head:
        layer = link.leaves[0].rpartition("/")[0]
        absent = link.tensors[0] not in tensors
        if new_classes and layer == "classifier":
            tensors.drop(link.tensors.__contains__)
        elif absent and link.tensors[0] in wanted.family.zeros:
            continue
        elif absent and new_head and (link in head or layer == "pooler"):
            fresh_layers.append(layer)
        else:
            links.append(link)
    if fresh_layers and not (
        may_start_fresh or new_classes or wanted.architecture.head == "answers"
    ):
        raise BadValueError(
            f"{wanted.source} has no weights for {listing(dict.fromkeys(fresh_layers))} of "
            f"head={wanted.architecture.head!r}. Use a checkpoint that has this head, or pass "
            "fresh=True and train it."
        )
    return links


def _check_names(wanted: ModelClass, links: list[Link], tensors: Tensors, lenient: bool) -> None:
    """Raise on missing or unused tensors. If `lenient`, a whole part (a pooler) may go unused."""
    needed = {name for link in links for name in link.tensors}
    missing = sorted(name for name in needed if name not in tensors)
    unused = [n for n in tensors if n not in needed and not re.fullmatch(wanted.family.spare, n)]
    if lenient:
        parts = {name.partition(".")[0] for name in needed}
        unused = [name for name in unused if name.partition(".")[0] in parts]
    if missing or unused:
        raise BadFileError(
            f"The weights of {wanted.source} do not fit its config. "
            f"Missing tensors: {listing(missing)}. Unused tensors: {listing(unused)}."
        )


def _quantized_formats(
    wanted: ModelClass,
    model: Model,
    links: Sequence[Link],
    specs: Mapping[str, LeafSpec],
    quantize: Quantize,
) -> dict[str, Quantized]:
    """The format of each matrix that is read. Those that start fresh stay floats, to be trained."""
    read = [path for link in links for path in link.leaves]
    shapes = {path: specs[path].shape for path in read if specs[path].weight_axes == 2}
    if not shapes:
        raise BadValueError(
            f"{wanted.source} gives this model no matrix to quantize: convolutions and a fresh "
            "head stay floats. Leave out quantize=."
        )
    if quantize == "int4":
        return quantized_formats(Graph(model), shapes, bits=4)
    return quantized_formats(Graph(model), shapes, bits=8, activations=True)


def _read_leaves(
    links: Sequence[Link],
    tensors: Tensors,
    specs: Mapping[str, LeafSpec],
    formats: Mapping[str, Quantized],
    put: Callable[[str, np.ndarray], Array],
) -> dict[str, Array]:
    """Read one link at a time, so that loading needs little memory beside the result."""

    def copied_size(link: Link) -> int:
        sizes = [math.prod(specs[path].shape) for path in link.leaves]
        return sum(sizes) if _is_copied(link, formats) else 0

    leaves: dict[str, Array] = {}
    # A tensor that is copied is in memory twice, so those go first, while there is room.
    with ThreadPoolExecutor(1) as helper:
        for link in sorted(links, key=copied_size, reverse=True):
            arrays = _read_link(link, tensors, specs, formats, helper)
            leaves |= {path: put(path, arrays.pop(path)) for path in list(arrays)}
    return leaves


def _is_copied(link: Link, formats: Mapping[str, Quantized]) -> bool:
    return link.conversion is not UNCHANGED or link.leaves[0] in formats


def _copy(target: np.ndarray, source: np.ndarray) -> None:
    """In strips, since NumPy copies a whole transposed matrix several times as slowly."""
    for start in range(0, target.shape[-1], _STRIP):
        target[..., start : start + _STRIP] = source[..., start : start + _STRIP]


def _quantized(matrix: np.ndarray, dtype: DTypeLike, format: Quantized) -> dict[str, np.ndarray]:
    """`format.store(matrix.astype(dtype))` in strips, so that the floats are in memory only once."""
    shapes = jax.eval_shape(format.store, jax.ShapeDtypeStruct(matrix.shape, dtype))
    leaves = {end: aligned(leaf.shape, leaf.dtype) for end, leaf in shapes.items()}
    # Four bits round each group of stored rows by itself, and int8 each column of the matrix.
    if isinstance(format, Int4Format):
        axis, stored_axis, size = -1 if format.is_transposed else -2, -2, format.group_size
    else:
        axis, stored_axis, size = -1, -2 if format.is_transposed else -1, _STRIP
    length = matrix.shape[axis]
    floats = aligned((matrix.size // length * size,), dtype)
    for start in range(0, length, size):
        source = matrix.swapaxes(axis, 0)[start : start + size].swapaxes(axis, 0)
        strip = floats[: source.size].reshape(source.shape)
        strip[...] = source
        for end, part in format.store(strip).items():
            whole = leaves[end].swapaxes(stored_axis, 0)
            first = start * len(whole) // length
            whole[first : first + part.shape[stored_axis]] = np.asarray(part).swapaxes(
                stored_axis, 0
            )
    return leaves


def _read_link(
    link: Link,
    tensors: Tensors,
    specs: Mapping[str, LeafSpec],
    formats: Mapping[str, Quantized],
    helper: Executor,
) -> dict[str, np.ndarray]:
    first = specs[link.leaves[0]]
    dtype = np.dtype(first.dtype)
    is_copied = _is_copied(link, formats)
    # A copy that is made anyway also widens the values.
    as_stored = link.conversion.computes or (is_copied and dtype == np.float32)
    arrays = [tensors.read(name, None if as_stored else dtype) for name in link.tensors]
    need = (
        f"The config needs {link.leaves[0]!r} of shape {first.shape} from the tensor "
        f"{link.tensors[0]!r}"
    )
    try:
        values = link.conversion.load(*arrays)
    except (ValueError, IndexError) as error:
        raise BadFileError(f"{need}: {error}.") from None
    leaves: dict[str, np.ndarray] = {}
    for path, value in zip(link.leaves, values, strict=True):
        if value.shape != specs[path].shape:
            raise BadFileError(f"{need}: it gives {value.shape}.")
        if path in formats:
            leaves |= {path + end: a for end, a in _quantized(value, dtype, formats[path]).items()}
            continue
        on_host = value
        if is_copied:  # JAX takes an aligned array without another copy
            on_host, half = aligned(value.shape, dtype), len(value) // 2
            first_half = helper.submit(_copy, on_host[:half], value[:half])
            _copy(on_host[half:], value[half:])
            first_half.result()
        leaves[path] = on_host
    return leaves


def _fresh_leaf(path: str, spec: LeafSpec, placement: Placement) -> Array:
    """A leaf of a new head. Small kernels keep the body's first gradients small."""
    init = SMALL_NORMAL if path.endswith("kernel") else spec.init
    wide = replace(spec, init=init, dtype=np.dtype(np.float32))
    value = drawer()(as_key(0), path, wide, placement.of_leaf(path, spec.shape))
    return value.astype(np.dtype(spec.dtype))

"""From a config to a model, and to the names that its leaves have in a checkpoint."""

from collections.abc import Mapping
from typing import NamedTuple

from nnkit.errors import BadFileError, BadValueError, ForeignFileError, listing
from nnkit.graph.nodes import Model
from nnkit.models.families import links
from nnkit.models.families.catalog import FAMILIES
from nnkit.models.families.config import Config
from nnkit.models.families.family import Architecture, Family, Head, classifies
from nnkit.models.families.links import Link
from nnkit.models.hub.repository import Repository

_NEVER_IMPLEMENTED = dict.fromkeys(
    """
    quantization_config pruned_heads per_layer_config transformers_weights configuration_files
    """.split()
)


class Blueprint(NamedTuple):
    source: str  # for messages
    config: Config
    family: Family
    name: str  # of the architecture

    @staticmethod
    def of(repository: Repository, values: Mapping[str, object] | None = None) -> "Blueprint":
        config = Config(values or repository.json("config.json"))
        if config.get("pretrained_cfg") or config.get("model_type") == "timm_wrapper":
            raise ForeignFileError(
                f"{repository.name} is a checkpoint of the library timm, and from_pretrained reads "
                "those of transformers. Import timm.create_model(...) with nk.from_torch."
            )
        family = FAMILIES[config.one_of("model_type", config.get("model_type"), FAMILIES)]
        config.require({**_NEVER_IMPLEMENTED, **family.fixed})
        name = config.architecture(list(family.architectures))
        return Blueprint(repository.name, config, family, name)

    @property
    def architecture(self) -> Architecture:
        return self.family.architectures[self.name]

    def bare(self) -> "Blueprint":
        """The family's model without a head: of its encoder alone, where it has such."""
        architectures = self.family.architectures
        names = [name for name, other in architectures.items() if not other.tensors]
        alone = [name for name in names if architectures[name].head == "tokens"]
        return self._replace(name=(alone or names or [self.name])[0])

    def with_head(self, head: str | None, classified: bool) -> "Blueprint":
        """The architecture that has the builder's `head`, and classes or none."""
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

    def model(self, head: Head) -> Model:
        try:
            return self.family.build(self.config, head)
        except BadFileError:
            raise
        except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
            raise BadFileError(
                f"The config of {self.source} describes no model: {error}"
            ) from error

    def body_links(self, shapes: Mapping[str, tuple[int, ...]]) -> list[Link]:
        return links.covering(self.family.tensors, shapes)

    def head_links(self, shapes: Mapping[str, tuple[int, ...]]) -> list[Link]:
        return links.covering(self.architecture.tensors, shapes)

"""Layers and their options as JSON. Decoding looks names up in fixed tables, and imports nothing."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from nnkit import functional, initializers
from nnkit.errors import BadFileError, BadTypeError, BadValueError
from nnkit.graph.definitions import DEFINITIONS, complete_layer
from nnkit.graph.nodes import Chain, Layer

MAX_NESTING = 64
EXTRA = "__nnkit__/"  # starts the names of tensors that are not leaves of the state

Json: TypeAlias = "bool | int | float | str | Sequence[Json] | Mapping[str, Json] | None"

_JAX_ACTIVATIONS = """
    celu elu gelu leaky_relu log_sigmoid log_softmax relu relu6 selu sigmoid silu softmax softplus
    tanh
""".split()
_FUNCTIONS = {f"nnkit.{name}": getattr(functional, name) for name in functional.__all__}
_FUNCTIONS |= {f"jax.{name}": getattr(jax.nn, name) for name in _JAX_ACTIVATIONS}


@dataclass(frozen=True)
class ForeignInitializer:
    """Stands for an initializer that was code, and so could not be saved."""

    label: str

    def __call__(self, *_: object) -> NoReturn:
        raise BadValueError(
            f"The saved model used the initializer {self.label}, which a file cannot hold. "
            "Start from the loaded state, or build the model from its code."
        )


def _is_dtype(value: object) -> bool:
    is_numpy_type = isinstance(value, type) and issubclass(value, np.generic)
    return is_numpy_type or isinstance(value, np.dtype | type(jnp.float32))


class Encoder:
    """Encodes values as JSON in which every object is `{tag: content}`. Arrays go to `tensors`."""

    def __init__(self, prefix: str = "constant") -> None:
        self.tensors: dict[str, jax.Array | np.ndarray] = {}
        self._prefix = EXTRA + prefix

    def layer(self, layer: Layer, depth: int = 0) -> dict[str, Json]:
        options = {}
        for option, value in layer.options.items():
            if option.rpartition("_")[2] in ("init", "initializer") and callable(value):
                value = initializers.resolve(value)
                if not isinstance(value, initializers.Recipe | ForeignInitializer):
                    value = ForeignInitializer(getattr(value, "__qualname__", type(value).__name__))
            options[option] = self.value(value, depth + 1)
        return {"kind": layer.kind, "name": layer.name, "options": options}

    def value(self, value: Any, depth: int = 0) -> Json:
        if depth > MAX_NESTING:
            raise BadValueError(f"An option is nested more than {MAX_NESTING} deep.")

        def each(items: Iterable[object]) -> list[Json]:
            return [self.value(item, depth + 1) for item in items]

        match value:
            case np.generic():
                return self.value(value.item())
            case float() if not math.isfinite(value):
                return {"float": repr(value)}
            case _ if type(value) in (type(None), bool, int, float, str):
                return value
            case list():
                return each(value)
            case _ if type(value) is tuple:
                return {"tuple": each(value)}
            case dict():
                return {"dict": [each(pair) for pair in value.items()]}
            case bytes():
                return {"bytes": value.hex()}
            case slice():
                return {"slice": each([value.start, value.stop, value.step])}
            case np.ndarray() | jax.Array():
                name = f"{self._prefix}/{len(self.tensors)}"
                self.tensors[name] = value
                return {"tensor": name}
            case initializers.Recipe():
                return {"initializer": each([value.kind, *value.arguments])}
            case ForeignInitializer():
                return {"foreign_initializer": value.label}
            case Layer():
                return {"layer": self.layer(value, depth)}
            case Chain():
                return {"chain": each(value.links)}
            case _ if value is ...:
                return {"ellipsis": None}
            case _ if _is_dtype(value):
                return {"dtype": np.dtype(value).name}
        for name, function in _FUNCTIONS.items():
            if value is function:
                return {"function": name}
        raise BadTypeError(f"it holds {value!r}, which is code or an object, not data")


class Decoder:
    """The inverse of `Encoder`. What it decodes is unchecked JSON, of any form."""

    def __init__(self, tensors: Mapping[str, jax.Array | np.ndarray]) -> None:
        self.tensors = tensors

    def layer(self, record: Mapping[str, Any], depth: int = 0) -> Layer:
        kind = record["kind"]
        if kind not in DEFINITIONS:
            built_in = kind.startswith("nnkit.")
            fix = "Upgrade nnkit." if built_in else "Import its @nk.layer before loading."
            raise BadFileError(f"It has a layer of the unknown kind {kind!r}. {fix}")
        definition = DEFINITIONS[kind]
        options = {
            option: self.value(value, depth + 1) for option, value in record["options"].items()
        }
        if unknown := options.keys() - (definition.signature.parameters.keys() - {"name"}):
            raise BadFileError(
                f"Its layer {kind!r} has the option {min(unknown)!r}, unknown to today's definition."
            )
        return complete_layer(definition, options, record["name"])

    def value(self, value: object, depth: int = 0) -> Any:
        if depth > MAX_NESTING:
            raise BadFileError(
                f"It nests a value more than {MAX_NESTING} deep, which is the limit."
            )

        def each(items: Iterable[object]) -> list[Any]:
            return [self.value(item, depth + 1) for item in items]

        match value:
            case list():
                return each(value)
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case {"tuple": list(items)}:
                return tuple(each(items))
            case {"dict": list(pairs)}:
                return dict(map(each, pairs))
            case {"bytes": str(digits)}:
                return bytes.fromhex(digits)
            case {"slice": list(parts)}:
                return slice(*each(parts))
            case {"tensor": str(name)}:
                return self.tensors[name]
            case {"initializer": [kind, *arguments]}:
                return initializers.FACTORIES[kind](*each(arguments))
            case {"foreign_initializer": str(label)}:
                return ForeignInitializer(label)
            case {"layer": dict(record)}:
                return self.layer(record, depth)
            case {"chain": [_, *_] as links}:
                return Chain(tuple(each(links)))
            case {"ellipsis": None}:
                return ...
            case {"dtype": str(name)}:
                return np.dtype(name)
            case {"function": str(name)}:
                return _FUNCTIONS[name]
            case dict():
                raise BadFileError(f"It holds a value of an unknown form: {list(value)[:3]}.")
        return value

"""Making a model's leaves from a checkpoint's tensors, with little memory beside the result."""

import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from nnkit.errors import BadFileError
from nnkit.models.families.links import UNCHANGED, Link
from nnkit.models.hub.tensors import Tensors
from nnkit.storage.tensor_files import aligned
from nnkit.weights.leaves import Spec


def read_leaves(
    links: Sequence[Link], tensors: Tensors, specs: Mapping[str, Spec]
) -> dict[str, Array]:
    """The leaves of the links, in the dtypes of their specs."""

    def spare_room(link: Link) -> int:
        sizes = [math.prod(specs[path].shape) for path in link.leaves]
        return 0 if link.conversion is UNCHANGED else sum(sizes)

    leaves: dict[str, Array] = {}
    # A tensor that is rearranged is in memory twice, so those go first, while there is room.
    for link in sorted(links, key=spare_room, reverse=True):
        leaves |= _converted(link, tensors, specs)
    return leaves


def _converted(link: Link, tensors: Tensors, specs: Mapping[str, Spec]) -> dict[str, Array]:
    first = specs[link.leaves[0]]
    dtype = np.dtype(first.dtype)
    arrays = [tensors.read(n, None if link.conversion.computes else dtype) for n in link.tensors]
    need = (
        f"The config needs {link.leaves[0]!r} of shape {first.shape} from the tensor "
        f"{link.tensors[0]!r}"
    )
    try:
        values = link.conversion.load(*arrays)
    except (ValueError, IndexError) as error:
        raise BadFileError(f"{need}: {error}.") from None
    leaves = {}
    for path, value in zip(link.leaves, values, strict=True):
        if value.shape != specs[path].shape:
            raise BadFileError(f"{need}: it gives {value.shape}.")
        on_host = value if link.conversion is UNCHANGED else _copied(value, dtype)
        leaves[path] = jax.device_put(on_host, may_alias=True)
    return leaves


def _copied(value: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    copy = aligned(value.shape, dtype)
    copy[...] = value
    return copy

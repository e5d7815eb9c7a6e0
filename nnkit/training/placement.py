"""Where arrays live: on the default device, or spread over a mesh by `jax.sharding`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.compiler.host import put
from nnkit.errors import BadTypeError, BadValueError
from nnkit.graph.naming import matches, matching

Sharding = str | Mesh | tuple[Mesh, Mapping[str, PartitionSpec]] | None
BATCH_AXIS = "data"
Tree = TypeVar("Tree")


@dataclass(frozen=True)
class Placement:
    """Without a mesh, every method leaves things where JAX would put them."""

    mesh: Mesh | None = None
    rules: tuple[tuple[str, PartitionSpec], ...] = ()
    spread: bool = False  # whether to shard each leaf on its largest axis that divides

    @staticmethod
    def of(sharding: Sharding) -> "Placement":
        if sharding is None:
            if jax.process_count() > 1:
                raise BadValueError(
                    'With several processes, say how to share the work: sharding="data".'
                )
            return Placement()
        if isinstance(sharding, str):
            checks.choice("sharding", sharding, ("data", "fsdp"))
            mesh = Mesh(np.array(jax.devices()), (BATCH_AXIS,), axis_types=(AxisType.Auto,))
            return Placement(mesh, spread=sharding == "fsdp")
        mesh, rules = (
            sharding if isinstance(sharding, tuple) and len(sharding) == 2 else (sharding, {})
        )
        if not (
            isinstance(mesh, Mesh)
            and isinstance(rules, Mapping)
            and all(isinstance(spec, PartitionSpec) for spec in rules.values())
        ):
            raise BadTypeError(
                f'sharding is "data", "fsdp" or (mesh, {{glob: PartitionSpec}}), got {sharding!r}.'
            )
        if BATCH_AXIS not in mesh.axis_names and not rules:
            raise BadValueError(
                f"The mesh has no axis {BATCH_AXIS!r} and no rules, so nothing would be sharded."
            )
        automatic = Mesh(
            mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names)
        )
        return Placement(automatic, tuple(rules.items()))

    @property
    def batch_shards(self) -> int:
        return 1 if self.mesh is None else int(self.mesh.shape.get(BATCH_AXIS, 1))

    @property
    def replicated(self) -> NamedSharding | None:
        return None if self.mesh is None else NamedSharding(self.mesh, PartitionSpec())

    def check_rules(self, paths: list[str]) -> None:
        matching([glob for glob, _ in self.rules], paths, "layer/leaf path")

    def leaf(self, path: str, shape: tuple[int, ...]) -> NamedSharding | None:
        """The sharding of a leaf of the state. The first rule that matches wins."""
        if self.mesh is None:
            return None
        spec = next((spec for glob, spec in self.rules if matches(glob, path)), PartitionSpec())
        for axis, names in enumerate(spec):
            parts = [self.mesh.shape.get(name, 0) for name in jax.tree.leaves(names)]
            if axis >= len(shape) or 0 in parts or shape[axis] % math.prod(parts):
                raise BadValueError(
                    f"{path!r}, of shape {shape}, cannot be split as {spec} over {dict(self.mesh.shape)}."
                )
        even = [axis for axis, size in enumerate(shape) if size % self.mesh.size == 0]
        if self.spread and even:
            largest = max(even, key=lambda axis: shape[axis])
            spec = PartitionSpec(*[None] * largest, BATCH_AXIS)
        return NamedSharding(self.mesh, spec)

    def of_tree(self, tree: Tree, weights: Mapping[str, tuple[int, ...]]) -> Tree:
        """Shardings for a state or an optimizer's: what has a weight's path and shape follows it."""

        def sharding(keys: tuple[object, ...], leaf: Array) -> NamedSharding | None:
            path = "/".join([str(key.key) for key in keys if hasattr(key, "key")][-2:])
            return (
                self.leaf(path, leaf.shape) if weights.get(path) == leaf.shape else self.replicated
            )

        return jax.tree.map_with_path(sharding, tree)

    def rows(self, axis: int = 0) -> NamedSharding | None:
        """The sharding of data whose rows lie on `axis`."""
        if self.mesh is None or BATCH_AXIS not in self.mesh.axis_names:
            return self.replicated
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, BATCH_AXIS))

    def send(self, batch: Tree, axis: int = 0) -> Tree:
        """Put data on the devices. Rows that do not divide go whole, and the step splits them."""
        if self.mesh is None:
            return put(batch, None)
        shapes = [leaf.shape for leaf in jax.tree.leaves(batch)]
        even = all(len(shape) > axis and shape[axis] % self.batch_shards == 0 for shape in shapes)
        return put(batch, self.rows(axis) if even else self.replicated)

    def split(self, batch: Tree) -> Tree:
        """In compiled code, have each device work on its share of the rows."""
        if self.mesh is None:
            return batch
        shardings = jax.tree.map(lambda a: self.rows() if a.ndim else self.replicated, batch)
        return jax.lax.with_sharding_constraint(batch, shardings)

    def anyone(self, *values: int) -> list[int]:
        """The largest of each value among the processes."""
        if self.mesh is None or jax.process_count() == 1:
            return list(values)
        across = NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))
        votes = put(np.tile(np.array(values, np.int32), (self.mesh.size, 1)), across)
        return [int(value) for value in np.max(to_host(votes), axis=0)]


def is_key(leaf: object) -> bool:
    return isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def plain(leaf: Array) -> Array:
    """An array as it is, and a key as its integers."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def typed_like(old: Array, value: Array) -> Array:
    """The inverse of `plain`, for a value that is to replace `old`."""
    return jax.random.wrap_key_data(value, impl=jax.random.key_impl(old)) if is_key(old) else value


def like(old: Array, value: ArrayLike) -> Array:
    """`value` with the dtype and in the place of `old`, so that jit sees no difference."""
    if isinstance(old, jax.core.Tracer) or isinstance(value, jax.core.Tracer):
        return jnp.asarray(value, old.dtype)
    if not isinstance(value, Array) or value.dtype != old.dtype or jax.typeof(value).weak_type:
        value = np.asarray(value, old.dtype)
    return cast(Array, put(value, old.sharding if old.committed else None))


def to_host(leaf: ArrayLike) -> np.ndarray:
    """The whole of an array. If it spans processes, all of them must ask."""
    if isinstance(leaf, Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        assert isinstance(leaf.sharding, NamedSharding)
        leaf = jax.device_put(leaf, NamedSharding(leaf.sharding.mesh, PartitionSpec()))
    return np.asarray(leaf)


def whole(tree: Tree) -> Tree:
    """Arrays that this process can use alone. With several processes, all must ask."""
    if jax.process_count() == 1:
        return tree
    return jax.tree.map(lambda leaf: typed_like(leaf, jax.device_put(to_host(plain(leaf)))), tree)


@jax.jit
def copied(tree: Tree) -> Tree:
    """Fresh buffers, one for each leaf, which can be donated without harm to the originals."""
    return jax.tree.map(jnp.copy, tree)

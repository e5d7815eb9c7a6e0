"""`sharding=`: where the state and the batches live, on one device or on a mesh."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.compiler.host import platform_of, to_devices
from nnkit.errors import BadTypeError, BadValueError, NNKitError
from nnkit.graph.naming import matches, matching

Sharding = str | Mesh | tuple[Mesh, Mapping[str, PartitionSpec]] | None
BATCH_AXIS = "data"
Tree = TypeVar("Tree")


@dataclass(frozen=True)
class Placement:
    """A checked `sharding=`. Without a mesh, every method leaves arrays where JAX puts them."""

    mesh: Mesh | None = None
    rules: tuple[tuple[str, PartitionSpec], ...] = ()
    fsdp: bool = False  # whether to shard each leaf on its largest axis that divides

    @staticmethod
    def for_loading(sharding: Sharding) -> "Placement":
        """Like `of`, but several processes may each load a whole copy."""
        return Placement() if sharding is None else Placement.of(sharding)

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
            return Placement(mesh, fsdp=sharding == "fsdp")
        mesh, rules = (
            sharding if isinstance(sharding, tuple) and len(sharding) == 2 else (sharding, {})
        )
        specs = rules.values() if isinstance(rules, Mapping) else [None]
        if not (isinstance(mesh, Mesh) and all(isinstance(spec, PartitionSpec) for spec in specs)):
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

    def platform(self, weights: object) -> str:
        """The platform that a step on these weights runs on, as "cpu" or "gpu"."""
        return platform_of(weights) if self.mesh is None else self.mesh.devices.flat[0].platform

    @property
    def replicated(self) -> NamedSharding | None:
        return None if self.mesh is None else NamedSharding(self.mesh, PartitionSpec())

    def check_rules(self, paths: list[str]) -> None:
        """Raise on a rule that matches none of the state's leaves."""
        matching([glob for glob, _ in self.rules], paths, "layer/leaf path")

    def of_leaf(self, path: str, shape: tuple[int, ...]) -> NamedSharding | None:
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
        if self.fsdp and even:
            largest = max(even, key=lambda axis: shape[axis])
            spec = PartitionSpec(*[None] * largest, BATCH_AXIS)
        return NamedSharding(self.mesh, spec)

    def constrain_state(self, state: Tree, weights: Mapping[str, Array]) -> Tree:
        """In compiled code, shard each weight, and its moments and average in the same way."""
        if self.mesh is None:
            return state

        def sharding(keys: tuple[object, ...], leaf: Array) -> NamedSharding | None:
            path = weight_path(keys)
            is_like_weight = path in weights and weights[path].shape == leaf.shape
            return self.of_leaf(path, leaf.shape) if is_like_weight else self.replicated

        return jax.lax.with_sharding_constraint(state, jax.tree.map_with_path(sharding, state))

    def _by_rows(self, axis: int) -> NamedSharding | None:
        """The sharding of data whose rows lie on `axis`."""
        if self.mesh is None or BATCH_AXIS not in self.mesh.axis_names:
            return self.replicated
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, BATCH_AXIS))

    def put_batch(self, batch: Tree, axis: int = 0) -> Tree:
        """Send data to the devices. Rows that do not divide go whole, and the step splits them."""
        return to_devices(batch, None if self.mesh is None else self.by_rows_if_even(batch, axis))

    def constrain_batch(self, batch: Tree) -> Tree:
        """In compiled code, have each device work on its share of the rows."""
        if self.mesh is None:
            return batch
        shardings = jax.tree.map(lambda a: self._by_rows(0) if a.ndim else self.replicated, batch)
        return jax.lax.with_sharding_constraint(batch, shardings)

    def by_rows_if_even(self, batch: object, axis: int) -> NamedSharding | None:
        """That of `put_batch`."""
        shards = self.mesh.shape.get(BATCH_AXIS, 1) if self.mesh else 1
        shapes = [leaf.shape for leaf in jax.tree.leaves(batch)]
        even = all(len(shape) > axis and shape[axis] % shards == 0 for shape in shapes)
        return self._by_rows(axis) if even else self.replicated

    def all_max(self, *values: int) -> list[int]:
        """The largest of each value among the processes, all of which must call this."""
        if self.mesh is None or jax.process_count() == 1:
            return list(values)
        across = NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))
        votes = to_devices(np.tile(np.array(values, np.int32), (self.mesh.size, 1)), across)
        return [int(value) for value in np.max(to_host(votes), axis=0)]

    def together(self, action: Callable[[], Tree]) -> Tree:
        """Have every process act. If one fails, all raise, so that none waits for the others."""
        try:
            result = action()
        except Exception as error:
            self.all_max(1 + jax.process_index())
            mark_shared(error)
            raise
        if failed := self.all_max(0)[0]:
            raise mark_shared(OtherProcessError(f"Process {failed - 1} failed: see its error."))
        return result


class OtherProcessError(NNKitError, RuntimeError):
    """Another process has raised an error, which names the cause."""


def mark_shared(error: Exception) -> Exception:
    """Note that all processes raise at this point, so they can still write a checkpoint."""
    error.__dict__["is_shared"] = True
    return error


def weight_path(keys: tuple[object, ...]) -> str:
    """The `layer/leaf` in which a pytree's path ends: of a weight, or of one of its moments."""
    return "/".join([str(key.key) for key in keys if hasattr(key, "key")][-2:])


def is_key(leaf: object) -> bool:
    return isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def unwrap_key(leaf: Array) -> Array:
    """A random key as its integers, and any other array as it is."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def wrap_key_like(old: Array, value: Array) -> Array:
    """The inverse of `unwrap_key`, for a value that is to replace `old`."""
    return jax.random.wrap_key_data(value, impl=jax.random.key_impl(old)) if is_key(old) else value


def put_like(old: Array, value: ArrayLike) -> Array:
    """`value` with the dtype and the sharding of `old`, so that replacing that compiles nothing."""
    if isinstance(old, jax.core.Tracer) or isinstance(value, jax.core.Tracer):
        return jnp.asarray(value, old.dtype)
    if not isinstance(value, Array) or value.dtype != old.dtype or jax.typeof(value).weak_type:
        value = np.asarray(value, old.dtype)
    return cast(Array, to_devices(value, old.sharding if old.committed else None))


def to_host(leaf: ArrayLike) -> np.ndarray:
    """The whole of an array. If it spans processes, all of them must call this."""
    if isinstance(leaf, Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        assert isinstance(leaf.sharding, NamedSharding)
        leaf = jax.device_put(leaf, NamedSharding(leaf.sharding.mesh, PartitionSpec()))
    return np.asarray(leaf)


def placed(array: np.ndarray, sharding: jax.sharding.Sharding | None) -> Array:
    """A loaded array on its devices. It waits, so that no transfers pile up on the host."""
    if sharding is None:
        return jax.device_put(array, may_alias=True)
    return jax.block_until_ready(cast(Array, to_devices(array, sharding)))


@jax.jit
def copied(tree: Tree) -> Tree:
    """Fresh buffers, one for each leaf, which can be donated without harm to the originals."""
    return jax.tree.map(jnp.copy, tree)


def shapes_of(tree: Tree) -> Tree:
    """The shapes and dtypes of the leaves, wherever those are placed."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)

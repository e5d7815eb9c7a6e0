"""A step of the user's, on any pytree, as a task for the loop."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.host import narrowed, put
from nnkit.errors import BadTypeError, BadValueError, NonFiniteError, listing
from nnkit.functional.arrays import describe
from nnkit.storage import trees
from nnkit.storage.trees import leaf_name
from nnkit.training.data.blocks import Block
from nnkit.training.objective.base import weighed
from nnkit.training.objective.batches import Given
from nnkit.training.objective.functions import scalar_logs
from nnkit.training.placement import Placement, copied, is_key, like, plain, to_host, typed_like
from nnkit.training.run.finiteness import flagged
from nnkit.training.run.steps import Outcome, Steps
from nnkit.training.run.tasks import Record, Task, Tensors
from nnkit.training.run.totals import Sums
from nnkit.training.step.soundness import spoiled_arrays

Step = Callable[[Any, Any, Array], object]


def _fits(new: Any, old: Array) -> bool:
    """A Python number, or an array made of one, takes any dtype of its kind."""
    given = jax.typeof(new)
    is_open = given.weak_type and not is_key(old) and given.dtype.kind == old.dtype.kind
    is_float = given.weak_type and all(jnp.issubdtype(a.dtype, jnp.floating) for a in (given, old))
    return given.shape == old.shape and (given.dtype == old.dtype or is_open or is_float)


def _changes(new: object, old: object) -> list[str]:
    """How a state differs from the one before, in anything but its values."""
    trees.check_leaves(new)
    before = dict(jax.tree.leaves_with_path(old))
    after = dict(jax.tree.leaves_with_path(new))
    changes = [f"{leaf_name(path)!r} is gone" for path in before if path not in after]
    for path, leaf in after.items():
        if path not in before:
            changes.append(f"{leaf_name(path)!r} is new")
        elif not _fits(leaf, before[path]):
            was, now = describe(before[path]), describe(jax.typeof(leaf))
            changes.append(f"{leaf_name(path)!r} was {was} and is {now}")
    old_structure: object = jax.tree.structure(old)
    new_structure: object = jax.tree.structure(new)
    if not changes and new_structure != old_structure:
        changes.append(f"it was {old_structure} and is {new_structure}")
    return changes[:12]


def _is_loss(name: str) -> bool:
    return "loss" in name.lower().split("_")


def _is_sound(state: object, sums: Sums) -> Array:
    losses = [total for name, (total, _) in sums.items() if _is_loss(name)]
    return jnp.all(jnp.array([jnp.isfinite(total) for total in losses], bool))


def _infinite_moments(state: object) -> list[tuple[object, ...]]:
    """The paths of infinite leaves within optax's states. Elsewhere an infinity may be meant."""

    def is_optax(node: object) -> bool:
        return type(node).__module__.startswith("optax.")

    moments = jax.tree.map(lambda node: node if is_optax(node) else None, state, is_leaf=is_optax)
    paths = flagged(jnp.isinf, moments) if jax.tree.leaves(moments) else []
    return [path for path in paths if "skip_state" not in leaf_name(path)]


def starting_state(state: object, placement: Placement) -> object:
    """The state in buffers of its own, with no leaf weakly typed, so that no step compiles twice."""
    trees.check_leaves(state)

    def strong(path: tuple[object, ...], leaf: Any) -> object:
        if isinstance(leaf, Array) and not jax.typeof(leaf).weak_type:
            return leaf
        return narrowed(f"The state's {leaf_name(path)!r}", np.asarray(leaf))

    leaves = jax.tree.map_with_path(strong, state)
    if placement.mesh is not None:
        keys_apart = put(jax.tree.map(plain, leaves), placement.replicated)
        leaves = jax.tree.map(typed_like, leaves, keys_apart)
    return copied(leaves)


class AnyStep(Task[Any, Given]):
    """A log that is named as a loss must stay finite, and no leaf may become NaN."""

    def __init__(self, step: Step, start: object, placement: Placement) -> None:
        super().__init__(Steps(self._placed_step, _is_sound), placement)
        self._step = step
        self._excused = set(flagged(jnp.isnan, start))
        self._excused_infinities = set(_infinite_moments(start))

    def step(self, state: object, batch: Given, key: Array) -> tuple[object, Sums]:
        returned = self._step(state, batch.tree, key)
        if type(returned) is not tuple or len(returned) != 2:
            raise BadTypeError(
                f"The step must return (state, logs), got {describe(returned)}. Its logs may be {{}}."
            )
        new, logs = returned
        figures = scalar_logs("step", logs)
        if changes := _changes(new, state):
            raise BadValueError(
                "The step must return a state of the structure, shapes and dtypes that it got, "
                f"but {'; '.join(changes)}. Start from a state like the one it returns, or cast."
            )
        new = jax.tree.map(
            lambda a, old: a if is_key(old) else jnp.asarray(a, old.dtype), new, state
        )
        rows = jnp.float32(batch.rows)
        return new, {name: weighed(value, rows) for name, value in figures.items()}

    def _placed_step(self, state: object, batch: Given, key: Array) -> tuple[object, Sums]:
        new, sums = self.step(state, self.placement.split(batch), key)
        if self.placement.mesh is not None:
            new = jax.lax.with_sharding_constraint(new, self.placement.replicated)
        return new, sums

    def failure(self, block: Block[Given], outcome: Outcome[Any], when: str) -> Exception:
        logs = self.logs(jax.tree.map(to_host, outcome.last))
        name = next(name for name in logs if _is_loss(name) and not np.isfinite(logs[name]))
        (batch,) = block.batches(int(outcome.reached) - 1)
        cause = spoiled_arrays(batch) or " The learning rate may be too high."
        return NonFiniteError(f"The log {name!r} is non-finite ({logs[name]}) {when}.{cause}")

    def check(self, state: object, step: int) -> None:
        if paths := [path for path in flagged(jnp.isnan, state) if path not in self._excused]:
            raise NonFiniteError(
                f"By step {step}, the state holds a NaN in {listing(map(leaf_name, paths))}. Lower "
                "the learning rate, or look for a NaN in the data. No checkpoint holds this state."
            )
        if paths := [p for p in _infinite_moments(state) if p not in self._excused_infinities]:
            raise NonFiniteError(
                f"By step {step}, the optimizer's state is infinite, in "
                f"{listing(map(leaf_name, paths))}, so its weights would never move again. Look for "
                "a huge value in the data, or clip the gradient. No checkpoint holds this state."
            )

    def with_shown(self, state: object, shown: object) -> object:
        if changes := _changes(shown, state):
            raise BadValueError(f"A new state must be like the run's, but {'; '.join(changes)}.")
        placed = jax.tree.map(
            lambda old, new: typed_like(old, like(plain(old), plain(new))), state, shown
        )
        return copied(placed)

    def pack(self, state: object) -> tuple[Tensors, Record]:
        """As in a file of `save_weights`."""
        return trees.parts(state)

    def unpack(self, tensors: Tensors, description: Record, fresh: object) -> object:
        return trees.tree_from(tensors, description, fresh)

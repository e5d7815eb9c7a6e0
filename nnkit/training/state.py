"""The state that steps read and write: a `TrainState` in `fit`, the user's pytree in `nk.loop`.

Users see one part of it, as `run.state` and `event.state`. Here that is the visible state.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from nnkit.compiler.host import cast_exactly, to_devices
from nnkit.compiler.sharding import Placement, copied, is_key, put_like, unwrap_key, wrap_key_like
from nnkit.compiler.state import ModelState, check_state, compute_dtype, flat, nested
from nnkit.errors import BadTypeError, BadValueError, suggestion
from nnkit.functional.arrays import describe, is_half, wide
from nnkit.storage.trees import check_leaves, leaf_name
from nnkit.training.ema import averaged_leaves, with_averages
from nnkit.training.optimizers import eval_params, has_eval_params, with_eval_params

_GROWTH_INTERVAL = 2000  # steps


class LossScale(NamedTuple):
    """Dynamic loss scaling, which keeps float16 gradients from flushing to zero."""

    factor: Array
    good_steps: Array

    @staticmethod
    def start() -> "LossScale":
        return LossScale(jnp.float32(2**15), jnp.int32(0))

    def adjusted(self, finite: Array) -> "LossScale":
        """Halved after an overflow, and doubled after many steps without one."""
        good = jnp.where(finite, self.good_steps + 1, 0)
        grow = good >= _GROWTH_INTERVAL
        factor = jnp.where(finite, jnp.where(grow, 2 * self.factor, self.factor), self.factor / 2)
        return LossScale(jnp.clip(factor, 2.0**-14, 2.0**24), jnp.where(grow, 0, good))

    @property
    def exhausted(self) -> Array:
        """Whether gradients are not finite at any scale."""
        return self.factor <= 2.0**-14


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class TrainState:
    """An immutable pytree. `lr_scale` multiplies the optimizer's updates, and each step folds
    `step` into `key`. `loss_scale` is None unless the precision is float16.
    """

    # A file of such a pytree holds the names of these fields, and of `LossScale`'s.
    model_state: ModelState
    opt_state: optax.OptState
    step: Array
    key: Array
    lr_scale: Array
    loss_scale: LossScale | None = None
    _averages: ModelState | None = None
    # The half precision that the weights came in, which `train_step` goes on computing in.
    _precision: str | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def averaged(self) -> ModelState | None:
        """Under `ema=`, the model's state with its params and floating buffers averaged."""
        return None if self._averages is None else with_averages(self.model_state, self._averages)

    def replace(self, **changes: Any) -> "TrainState":
        """A state with these fields changed. A new `lr_scale` or `step` compiles nothing."""
        fields = [field.name for field in dataclasses.fields(self) if field.name[0] != "_"]
        fields.append("averaged")
        for name, value in changes.items():
            if name not in fields:
                raise BadTypeError(
                    f"A TrainState has no field {name!r}. {suggestion(name, fields)}"
                )
            if name in ("step", "lr_scale"):
                changes[name] = put_like(getattr(self, name), value)
        if "averaged" in changes:
            averaged = changes.pop("averaged")
            changes["_averages"] = averaged and averaged_leaves(check_state(averaged, "averaged"))
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        return f"TrainState(step={self.step}, lr_scale={self.lr_scale}, model_state={self.model_state})"


class UserState(NamedTuple):
    """The state of `nk.loop`. All of it is visible, even if it is a `TrainState`."""

    tree: Any

    @staticmethod
    def of(tree: object, placement: Placement) -> "UserState":
        """In buffers of its own, and with no leaf weakly typed, so that no step compiles twice."""
        check_leaves(tree)

        def strongly_typed(path: tuple[object, ...], leaf: Any) -> object:
            if isinstance(leaf, Array) and not jax.typeof(leaf).weak_type:
                return leaf
            return cast_exactly(f"The state's {leaf_name(path)!r}", np.asarray(leaf))

        tree = jax.tree.map_with_path(strongly_typed, tree)
        if placement.mesh is not None:
            placed = to_devices(jax.tree.map(unwrap_key, tree), placement.replicated)
            tree = jax.tree.map(wrap_key_like, tree, placed)
        return UserState(copied(tree))


State = TrainState | UserState
_eval_params = jax.jit(eval_params)


def visible_state(state: State) -> Any:
    """The weights to validate and to return, which may be an average; or the user's pytree."""
    if isinstance(state, UserState):
        return state.tree
    if (averaged := state.averaged) is not None:
        return averaged
    trained = state.model_state
    if not has_eval_params(state.opt_state):
        return trained
    return trained.replace(params=_eval_params(trained.params, state.opt_state))


def with_visible_state(state: State, new: Any) -> State:
    """The state after a callback has assigned `new` to `event.state`."""
    if isinstance(state, UserState):
        if changes := layout_changes(new, state.tree):
            raise BadValueError(f"A new state must be like the run's, but {changes}.")

        def replaced(old: Array, leaf: Array) -> Array:
            return wrap_key_like(old, put_like(unwrap_key(old), unwrap_key(leaf)))

        return UserState(copied(jax.tree.map(replaced, state.tree, new)))
    old_shapes = jax.tree.map(np.shape, state.model_state)
    if jax.tree.flatten(old_shapes) != jax.tree.flatten(jax.tree.map(np.shape, check_state(new))):
        raise BadValueError("A new state must have the run's leaves, shapes and frozen marks.")
    model_state = copied(jax.tree.map(put_like, state.model_state, new))
    opt_state = state.opt_state
    if has_eval_params(opt_state):
        opt_state = copied(with_eval_params(model_state.params, opt_state))
    averaged = None if state._averages is None else copied(model_state)
    return state.replace(model_state=model_state, opt_state=opt_state, averaged=averaged)


def as_model_state(start: object) -> ModelState | None:
    """A state to start from, which may be given as a dict of parameters."""
    if isinstance(start, Mapping):
        return ModelState(dict(start))
    return None if start is None else check_state(start, "start")


def half_precision(start: ModelState | None) -> str | None:
    """The name of the dtype in which a state to start from computes, if that is a half one."""
    dtype = None if start is None else compute_dtype(start)
    return dtype.name if dtype is not None and is_half(dtype) else None


def with_master_weights(state: ModelState) -> ModelState:
    """All that training changes in at least float32: half precision rounds small updates away."""
    params = jax.tree.map(lambda leaf: wide(leaf) if is_half(leaf.dtype) else leaf, state.params)
    buffers = [
        (path, wide(leaf) if is_half(leaf.dtype) and path not in state.frozen_buffers else leaf)
        for path, leaf in flat(state.buffers).items()
    ]
    return state.replace(params=params, buffers=nested(buffers))


def cast_like(tree: Any, like: object) -> Any:
    """The leaves in the dtypes of `like` and not weakly typed, so that no step compiles twice."""
    return jax.tree.map(
        lambda new, old: new if is_key(old) else jnp.asarray(new, jnp.result_type(old)), tree, like
    )


def _can_replace(new: Any, old: Array) -> bool:
    """A Python number, or an array made of one, takes any dtype of its kind."""
    given = jax.typeof(new)
    is_open = given.weak_type and not is_key(old) and given.dtype.kind == old.dtype.kind
    is_float = given.weak_type and all(jnp.issubdtype(a.dtype, jnp.floating) for a in (given, old))
    return given.shape == old.shape and (given.dtype == old.dtype or is_open or is_float)


def layout_changes(new: object, old: object) -> str:
    """How a user's pytree differs from the one before, in anything but its values."""
    check_leaves(new)
    before = dict(jax.tree.leaves_with_path(old))
    after = dict(jax.tree.leaves_with_path(new))
    changes = [f"{leaf_name(path)!r} is gone" for path in before if path not in after]
    for path, leaf in after.items():
        if path not in before:
            changes.append(f"{leaf_name(path)!r} is new")
        elif not _can_replace(leaf, before[path]):
            was, now = describe(before[path]), describe(jax.typeof(leaf))
            changes.append(f"{leaf_name(path)!r} was {was} and is {now}")
    old_structure: object = jax.tree.structure(old)
    new_structure: object = jax.tree.structure(new)
    if not changes and new_structure != old_structure:
        changes.append(f"it was {old_structure} and is {new_structure}")
    return "; ".join(changes[:12])

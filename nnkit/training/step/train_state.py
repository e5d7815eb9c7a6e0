"""All that a training step reads and writes."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import optax
from jax import Array

from nnkit.compiler.state import ModelState, check_state
from nnkit.errors import BadTypeError, suggestion
from nnkit.training.placement import like
from nnkit.training.step.averaging import averages_of, overlaid
from nnkit.training.step.loss_scale import LossScale


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class TrainState:
    """An immutable pytree. `lr_scale` multiplies the optimizer's updates, and each step folds
    `step` into `key`. `loss_scale` is None unless the precision is float16.
    """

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
        return None if self._averages is None else overlaid(self.model_state, self._averages)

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
                changes[name] = like(getattr(self, name), value)
        if "averaged" in changes:
            averaged = changes.pop("averaged")
            changes["_averages"] = averaged and averages_of(check_state(averaged, "averaged"))
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        return f"TrainState(step={self.step}, lr_scale={self.lr_scale}, model_state={self.model_state})"


def key_of(state: TrainState) -> Array:
    """The key of the next step. The loop derives the same one from its seed."""
    return jax.random.fold_in(state.key, state.step)

"""`loss_weights=`: a number or a schedule, for an output's loss or for one that a layer adds."""

from collections.abc import Callable, Collection, Mapping

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nnkit import checks
from nnkit.errors import BadTypeError, BadValueError, suggestion
from nnkit.functional.arrays import describe, lenient
from nnkit.training.objective.outputs import OutputKey

Schedule = Callable[[Array], ArrayLike]
LossWeight = float | Schedule


class LossWeights:
    """A name that is not among the `outputs` is taken for a layer's, which only a trace can show."""

    def __init__(self, given: object, outputs: Collection[OutputKey]) -> None:
        if isinstance(given, tuple | list):
            given = dict(enumerate(given))
        if not isinstance(given, Mapping | None):
            raise BadTypeError(
                f"loss_weights must be a dict, by output or by a layer's loss; got {given!r}."
            )
        self._outputs = list(outputs)
        self.of_outputs: dict[OutputKey, LossWeight] = {}
        self.of_layers: dict[str, LossWeight] = {}
        for name, value in (given or {}).items():
            weight = value if callable(value) else checks.number("A loss weight", value)
            if name in outputs:
                self.of_outputs[name] = weight
            elif isinstance(name, str):
                self.of_layers[name] = weight
            else:
                raise self._unknown(name, ())

    def _unknown(self, name: object, added: Collection[str]) -> BadValueError:
        return BadValueError(
            f"loss_weights names {name!r}, which is not an output with a loss, nor a loss that a "
            f"layer adds. {suggestion(name, [*self._outputs, *added])}"
        )

    def check_names(self, added: Collection[str]) -> None:
        """`added` are the losses that layers have added."""
        for name in self.of_layers:
            if name not in added:
                raise self._unknown(name, added)

    @property
    def scheduled(self) -> dict[OutputKey, Schedule]:
        weights = [*self.of_outputs.items(), *self.of_layers.items()]
        return {name: weight for name, weight in weights if callable(weight)}


def weight_at(name: str, schedule: Schedule, step: Array) -> Array:
    with lenient():
        value = schedule(step)
    if jnp.shape(value):
        raise BadValueError(
            f"The schedule of {name!r} must give one number, got {describe(value)}."
        )
    return jnp.asarray(value)

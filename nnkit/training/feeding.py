"""The data of `fit` and `evaluate`: its format for each kind of objective, its split, its checks."""

import numbers
from typing import Any, NamedTuple

import jax
import numpy as np

from nnkit import checks
from nnkit.compiler.state import ModelState
from nnkit.errors import BadValueError
from nnkit.training.data import splitting
from nnkit.training.data.arrays import Arrays
from nnkit.training.data.batches import Supervised
from nnkit.training.data.frames import Columns
from nnkit.training.data.sources import Source, source
from nnkit.training.data.streams import Stream
from nnkit.training.data.trees import Trees, Untransformed
from nnkit.training.objective.base import Objective
from nnkit.training.objective.supervised import SupervisedObjective
from nnkit.training.placement import Placement, to_host
from nnkit.training.step.engine import Engine

AnyFormat = Supervised | Trees


def plain_format(objective: Objective[Any]) -> AnyFormat:
    """That of data which no transform sees."""
    if isinstance(objective, SupervisedObjective):
        return Supervised(objective)
    return Trees(Columns(), objective.program.inputs)


def training_format(engine: Engine, plain: AnyFormat) -> AnyFormat:
    if engine.transformer is None:
        return plain
    return Untransformed(plain.columns, engine.objective.program.inputs)


def prepare(form: AnyFormat, data: Source[Any], state: ModelState, training: bool) -> None:
    if isinstance(form, Supervised):
        form.prepare(data, state, training)
    else:
        data.prepare()


class Reading(NamedTuple):
    epochs: int
    batch_size: int
    accumulate: int
    shuffle: bool
    seed: int


class Feed:
    """The training and validation data of one run of `fit`."""

    def __init__(
        self, engine: Engine, placement: Placement, data: object, validation: object, how: Reading
    ) -> None:
        self._engine = engine
        self._plain = plain_format(engine.objective)
        self._form = training_format(engine, self._plain)
        self.columns = self._plain.columns
        self.fraction = None
        if isinstance(validation, numbers.Real | np.generic):
            self.fraction = checks.number("validation, as a fraction,", validation, 0, 1)
            if not self._form.is_whole(data):
                raise BadValueError(
                    f"validation={validation} needs arrays to split, and the data is an iterable of "
                    "batches. Pass the batches to validate on as validation=."
                )
            validation = data
        order_seed = how.seed if how.shuffle else None
        self.training: Source[Any] = source(
            self._form, placement, data, how.epochs, how.batch_size, how.accumulate, order_seed
        )
        self.validation: Source[Any] | None = None
        if validation is not None:
            self.validation = source(self._plain, placement, validation, how.epochs, how.batch_size)
        if isinstance(self.validation, Stream):
            self.validation.rewind()
        if self.fraction is not None:
            self._split(self.fraction, how.seed)

    def _split(self, fraction: float, seed: int) -> None:
        assert isinstance(self.training, Arrays) and isinstance(self.validation, Arrays)
        classes = splitting.class_ids(self.validation.data)
        trained, held_out = splitting.split(self.training.rows, fraction, seed, classes)
        self.training.keep(trained)
        self.validation.keep(held_out)

    def example(self) -> Any:
        """One batch of the training data, as it reaches the device."""
        return self._form.narrow(self.training.example)

    def input_shapes(self) -> object:
        """Those of one batch as it reaches the model, or None where only an objective knows them."""
        if self._engine.transformer is not None:
            return self._engine.transformer.compiled.eval_shape(self.example(), jax.random.key(0)).x
        return (
            self._form.input_shapes(self.training) if isinstance(self._form, Supervised) else None
        )

    def prepare(self, state: ModelState) -> None:
        """Check the data. What a transform makes of it is known only of a first batch."""
        prepare(self._form, self.training, state, training=True)
        transformer = self._engine.transformer
        if transformer is not None and isinstance(self._plain, Supervised):
            batch = jax.tree.map(to_host, transformer.compiled(self.example(), jax.random.key(0)))
            self._plain.check_for(state, batch, batch.rows)
        if self.validation is not None:
            prepare(self._plain, self.validation, state, training=False)

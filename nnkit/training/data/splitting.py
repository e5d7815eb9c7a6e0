"""`validation=0.2`: which rows are held out."""

import jax
import numpy as np

from nnkit.compiler.keys import tag
from nnkit.errors import BadValueError
from nnkit.training.objective.batches import AnyBatch, Batch


def class_ids(data: AnyBatch) -> np.ndarray | None:
    """The first targets that are one class a row: integers, bools, or floats that are 0 or 1."""
    for targets in jax.tree.leaves(data.targets) if isinstance(data, Batch) else ():
        is_one_a_row = targets.size == len(targets)
        if is_one_a_row and (targets.dtype.kind in "biu" or np.isin(targets, (0, 1)).all()):
            return np.ravel(targets)
    return None


def split(
    rows: int, fraction: float, seed: int, classes: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on and those to validate on, each in the data's order.

    Rows are shuffled, sorted by class and picked at even distances. So each has the same chance,
    and each class gives its share to within one row.
    """
    count = round(rows * fraction)
    if not 0 < count < rows:
        raise BadValueError(
            f"validation={fraction} of {rows} rows leaves none to "
            f"{'train' if count else 'validate'} on."
        )
    generator = np.random.RandomState([seed % 2**32, 0, int(tag("validation"))])
    order = generator.permutation(rows)
    if classes is not None:
        order = order[np.argsort(classes[order], kind="stable")]
    picks = (np.arange(count) * rows + generator.randint(rows)) // count
    is_held = np.zeros(rows, bool)
    is_held[order[picks]] = True
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)

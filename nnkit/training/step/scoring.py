"""A model's loss and metrics over a whole source of data."""

from contextlib import closing

import jax
import numpy as np

from nnkit.callbacks.protocol import Logs
from nnkit.compiler.state import ModelState
from nnkit.errors import NonFiniteError, warn
from nnkit.training.data.blocks import Block, Position
from nnkit.training.data.sources import Source
from nnkit.training.objective.supervised import Batch, Sums
from nnkit.training.step.engine import Evaluator
from nnkit.training.step.soundness import causes


def _is_finite(tree: object) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def _block_sums(engine: Evaluator, state: ModelState, block: Block[Batch], done: int) -> Sums:
    """The host sums of a block that follows `done` batches."""
    return engine.run(state, block.parts[0], np.int32(block.steps), np.int32(done)).on_host()


def _explain(
    engine: Evaluator, state: ModelState, block: Block[Batch], done: int, strict: bool
) -> str:
    """Why the sums of a block are not finite. If `strict` and the data is to blame, it raises."""
    for step in range(block.steps):
        if cause := causes(engine.objective, state, block.batches(step)[0]):
            data = "validation data" if strict else "data"
            message = (
                f"The loss or a metric is non-finite in batch {done + step} of the {data}.{cause} "
                "Fill it in, or drop its row."
            )
            if strict:
                raise NonFiniteError(message)
            return message
    return (
        "In inference mode the loss or a metric is non-finite, though the data is finite. The "
        "weights or statistics may be too large, or a value in the data."
    )


def score(engine: Evaluator, state: ModelState, data: Source[Batch], strict: bool = False) -> Logs:
    """If `strict`, data that makes a result non-finite raises; else it is warned of."""
    totals = None
    done = 0
    with closing(data.blocks(Position())) as blocks:
        for block in blocks:
            sums = _block_sums(engine, state, block, done)
            if not _is_finite(sums) and _is_finite(totals):
                warn(_explain(engine, state, block, done, strict))
            totals = sums if totals is None else jax.tree.map(np.add, totals, sums)
            done += block.steps
    assert totals is not None
    engine.objective.check_counted(totals)
    return engine.objective.host_logs(totals)


def rehearse(engine: Evaluator, state: ModelState, data: Source[Batch], thorough: bool) -> None:
    """Raise what a strict `score` would. It traces, and runs only on blocks that are not finite."""
    engine.trace(state, data.first_batch())
    if not (thorough and data.is_repeatable):
        return
    done = 0
    for block in data.blocks(Position()):
        engine.trace(state, block.batches(0)[0])
        if not _is_finite(block.host) and not _is_finite(_block_sums(engine, state, block, done)):
            _explain(engine, state, block, done, strict=True)
        done += block.steps

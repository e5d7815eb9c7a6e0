"""`nk.cond`: a region of two branches, of which one runs."""

from functools import partial

import jax
import jax.numpy as jnp

from nnkit.compiler.calls import forward, given
from nnkit.compiler.frames import Arguments, Frame, Results
from nnkit.compiler.planning import Region
from nnkit.compiler.regions.effects import (
    Effects,
    absorb,
    apart,
    gather,
    live_buffers,
    run_apart,
    skip,
)
from nnkit.graph.traits import Role


def run_cond(frame: Frame, region: Region, results: Results) -> None:
    end = region.control(Role.COND_END)
    predicate, if_true, if_false = end.arguments[0]
    if results[predicate] is None:
        return skip(frame, region, results)
    buffers = live_buffers(frame, region)
    branches = [unit for unit in region.body if isinstance(unit, Region)]

    def run_branch(outputs: object) -> tuple[object, Effects]:
        wanted = set(jax.tree.leaves(outputs))
        needed = [branch for branch in branches if wanted.intersection(branch.steps)]
        body = [unit for branch in needed for unit in branch.body]
        inner, effects = run_apart(apart(frame, buffers), body, results)
        return gather(outputs, inner), effects

    true_shapes, true_effects = jax.eval_shape(partial(run_branch, if_true))
    false_shapes, false_effects = jax.eval_shape(partial(run_branch, if_false))
    if true_shapes is None and false_shapes is None:
        return skip(frame, region, results)
    choice = forward(end, frame, Arguments((results[predicate], true_shapes, false_shapes), {}))
    no_losses = jax.tree.map(jnp.zeros_like, true_effects.losses | false_effects.losses)
    no_notes = jax.tree.map(jnp.zeros_like, true_effects.notes | false_effects.notes)

    def run_evenly(outputs: object) -> tuple[object, Effects]:
        """Both branches must give the same effects, so each has zeros for those of the other."""
        value, (buffers, losses, notes) = run_branch(outputs)
        return value, Effects(buffers, no_losses | losses, no_notes | notes)

    value, effects = jax.lax.cond(
        choice, partial(run_evenly, if_true), partial(run_evenly, if_false)
    )
    results[end] = given(frame, end, value)
    return absorb(frame, effects)

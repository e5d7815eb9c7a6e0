"""Running `nk.remat`, `nk.cond` and `nk.scan`, each as a region under one JAX transformation."""

from collections import ChainMap
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from nnkit import functional as F
from nnkit.compiler.chunks import where_rows
from nnkit.compiler.context import LayerContext, blamed, call_step, forward, given
from nnkit.compiler.frames import Arguments, Effects, Frame, Results
from nnkit.compiler.planning import Region
from nnkit.errors import BadValueError
from nnkit.functional.arrays import describe, leading_mask, safe_divide
from nnkit.graph.traits import Role

Buffers = dict[str, Array]


def _live_buffers(frame: Frame, region: Region) -> Buffers:
    """The present values of the buffers that a region may update."""
    if not frame.training:
        return {}
    owners = {frame.store.graph.owner_of(frame.prefix + step.owner) for step in region.steps}
    stored = frame.store.buffers_of(filter(None, owners))
    return {path: frame.buffers.get(path, value) for path, value in stored.items()}


def _skip(frame: Frame, region: Region, results: Results) -> None:
    """Switch off a region, one of whose inputs is absent."""
    frame.store.skipped.update(frame.prefix + step.owner for step in region.steps)
    results.update(dict.fromkeys(region.results))


def values_of(steps: object, results: Results) -> Any:
    """The values of a tree of steps."""
    return jax.tree.map(results.__getitem__, steps)


def run_remat(frame: Frame, region: Region, results: Results) -> None:
    def body(sources: tuple[object, ...], buffers: Buffers) -> tuple[list[object], Effects]:
        inner = frame.nested(buffers)
        values = inner.evaluate(region.body, dict(zip(region.sources, sources, strict=True)))
        return values_of(region.results, values), inner.effects

    sources = values_of(region.sources, results)
    values, effects = jax.checkpoint(body)(sources, _live_buffers(frame, region))
    results.update(zip(region.results, values, strict=True))
    frame.absorb(effects)


def run_cond(frame: Frame, region: Region, results: Results) -> None:
    frame = frame.without_chunk()
    end = region.control(Role.COND_END)
    predicate, if_true, if_false = end.arguments[0]
    if results[predicate] is None:
        return _skip(frame, region, results)
    buffers = _live_buffers(frame, region)
    branches = [unit for unit in region.body if isinstance(unit, Region)]

    def run_branch(outputs: object) -> tuple[object, Effects]:
        wanted = set(jax.tree.leaves(outputs))
        needed = [branch for branch in branches if wanted.intersection(branch.steps)]
        inner = frame.nested(buffers)
        values = inner.evaluate([unit for branch in needed for unit in branch.body], results)
        return values_of(outputs, values), inner.effects

    true_shapes, true_effects = jax.eval_shape(partial(run_branch, if_true))
    false_shapes, false_effects = jax.eval_shape(partial(run_branch, if_false))
    if true_shapes is None and false_shapes is None:
        return _skip(frame, region, results)
    choice = forward(end, frame, Arguments((results[predicate], true_shapes, false_shapes), {}))
    no_losses = jax.tree.map(jnp.zeros_like, true_effects.losses | false_effects.losses)
    no_notes = jax.tree.map(jnp.zeros_like, true_effects.notes | false_effects.notes)

    def run_evenly(outputs: object) -> tuple[object, Effects]:
        """Both branches must give the same effects, so each has zeros for those of the other."""
        value, own = run_branch(outputs)
        return value, own._replace(losses=no_losses | own.losses, notes=no_notes | own.notes)

    value, effects = jax.lax.cond(
        choice, partial(run_evenly, if_true), partial(run_evenly, if_false)
    )
    results[end] = given(frame, end, value)
    return frame.absorb(effects)


def _zeroed(keep: Array, tree: object) -> object:
    return where_rows(keep, tree, jax.tree.map(jnp.zeros_like, tree))


def run_scan(frame: Frame, region: Region, results: Results) -> None:
    item = region.control(Role.SCAN_ITEM)
    carry = region.control(Role.SCAN_CARRY)
    end = region.control(Role.SCAN_END)
    ctx, frame = LayerContext(frame, end), frame.without_chunk()  # the cell sees no time axis
    (_, _, next_carry, output), named = end.arguments
    sequences = Arguments.of(item, results)
    xs = call_step(replace(frame, observer=None), item, sequences)  # observers see each item
    start = call_step(frame, carry, Arguments.of(carry, results))
    if xs is None or start is None:
        return _skip(frame, region, results)
    first = jax.tree.leaves(xs)[0]
    length, batch = first.shape[:2]
    real = jnp.ones(batch, bool) if frame.example_mask is None else frame.example_mask

    def step(
        before: tuple[object, Buffers], now: tuple[Array, object, Array | None]
    ) -> tuple[tuple[object, Buffers], object]:
        state, buffers = before
        time, x, keep = now
        inner = replace(frame.nested(buffers), times=(*frame.times, time))
        if frame.key is not None:
            inner = replace(inner, key=jax.random.fold_in(frame.key, time))
        if keep is not None:
            inner = replace(inner, example_mask=real & keep)
            x = _zeroed(keep, x)
        known = ChainMap({item: given(inner, item, x), carry: state}, results)
        new, y = values_of((next_carry, output), inner.evaluate(region.body, known))
        if describe(jax.tree.map(jnp.shape, new)) != describe(jax.tree.map(jnp.shape, state)):
            raise BadValueError(
                f"The cell must keep its state's shape: {describe(state)} became {describe(new)}."
            )
        losses = inner.losses
        if keep is not None:
            new, y = where_rows(keep, new, state), _zeroed(keep, y)
            share = safe_divide((real & keep).sum(dtype=jnp.float32), real.sum(dtype=jnp.float32))
            losses = {name: loss * share.astype(loss.dtype) for name, loss in losses.items()}
        return (new, inner.buffers), (y, losses, inner.notes)

    with blamed(end, [sequences.args[0], start]):
        mask = values_of(named.get("mask"), results)
        if mask is not None:
            mask = leading_mask(mask, first.swapaxes(0, 1), 2).reshape(batch, length).T
        if ctx.time_mask is not None:
            mask = ctx.time_mask.T if mask is None else mask & ctx.time_mask.T
        items = (jnp.arange(length, dtype=jnp.uint32), xs, mask)
        before = ctx.cache("state", start), _live_buffers(frame, region)
        (final, buffers), (ys, losses, notes) = F.scan(step, before, items)
        if ctx.streaming:
            ctx.update("state", final)
    value = forward(end, frame, Arguments((xs, start, final, ys), {"mask": mask}))
    results[end] = given(frame, end, value)
    return frame.absorb(Effects(buffers, jax.tree.map(jnp.sum, losses), notes, {}))

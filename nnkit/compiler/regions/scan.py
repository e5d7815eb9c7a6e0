"""`nk.scan`: a region that runs once for each step of a sequence."""

from collections import ChainMap
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from nnkit import functional as F
from nnkit.compiler.calls import blamed, call_step, forward, given
from nnkit.compiler.frames import Arguments, Frame, Results
from nnkit.compiler.planning import Region
from nnkit.compiler.regions.effects import (
    Buffers,
    Effects,
    absorb,
    apart,
    gather,
    live_buffers,
    run_apart,
    skip,
)
from nnkit.errors import BadValueError
from nnkit.functional.arrays import describe, leading_mask, ratio
from nnkit.graph.traits import Role

Carry = tuple[object, Buffers]


def _where(keep: Array, new: object, old: object = None) -> object:
    """`new` in the rows to keep, and elsewhere `old` or zeros."""
    old = jax.tree.map(jnp.zeros_like, new) if old is None else old
    return jax.tree.map(
        lambda a, b: jnp.where(leading_mask(keep, a, 1), a, b.astype(a.dtype)), new, old
    )


def run_scan(frame: Frame, region: Region, results: Results) -> None:
    item = region.control(Role.SCAN_ITEM)
    carry = region.control(Role.SCAN_CARRY)
    end = region.control(Role.SCAN_END)
    (_, _, next_carry, output), named = end.arguments
    sequences = Arguments.of(item, results)
    xs = call_step(replace(frame, observer=None), item, sequences)  # observers see each item
    start = call_step(frame, carry, Arguments.of(carry, results))
    if xs is None or start is None:
        return skip(frame, region, results)
    first = jax.tree.leaves(xs)[0]
    length, batch = first.shape[:2]
    real = jnp.ones(batch, bool) if frame.example_mask is None else frame.example_mask

    def step(before: Carry, now: tuple[Array, object, Array | None]) -> tuple[Carry, object]:
        state, buffers = before
        time, x, keep = now
        inner = replace(apart(frame, buffers), times=(*frame.times, time))
        if frame.key is not None:
            inner = replace(inner, key=jax.random.fold_in(frame.key, time))
        if keep is not None:
            inner = replace(inner, example_mask=real & keep)
            x = _where(keep, x)
        known = ChainMap({item: given(inner, item, x), carry: state}, results)
        values, (buffers, losses, notes) = run_apart(inner, region.body, known)
        new, y = gather((next_carry, output), values)
        if describe(jax.tree.map(jnp.shape, new)) != describe(jax.tree.map(jnp.shape, state)):
            raise BadValueError(
                f"The cell must keep its state's shape: {describe(state)} became {describe(new)}."
            )
        if keep is not None:
            new = _where(keep, new, state)
            y = _where(keep, y)
            share = ratio((real & keep).sum(dtype=jnp.float32), real.sum(dtype=jnp.float32))
            losses = {name: loss * share.astype(loss.dtype) for name, loss in losses.items()}
        return (new, buffers), (y, losses, notes)

    with blamed(end, [sequences.args[0], start]):
        mask = gather(named.get("mask"), results)
        if mask is not None:
            mask = leading_mask(mask, first.swapaxes(0, 1), 2).reshape(batch, length).T
        items = (jnp.arange(length, dtype=jnp.uint32), xs, mask)
        last, (ys, losses, notes) = F.scan(step, (start, live_buffers(frame, region)), items)
    final, buffers = last
    value = forward(end, frame, Arguments((xs, start, final, ys), {"mask": mask}))
    results[end] = given(frame, end, value)
    return absorb(frame, Effects(buffers, jax.tree.map(jnp.sum, losses), notes))

"""Tracing a plan: calling each layer, and running loops, branches and remats around them."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from nnkit.compiler.frames import Call, Frame, LayerContext
from nnkit.compiler.planning import Plan, Region, plan
from nnkit.errors import BadIndexError, BadTypeError, BadValueError, NNKitError
from nnkit.functional import scan as loops
from nnkit.functional.arrays import describe, is_floating, leading_mask, ratio
from nnkit.graph.analysis import Graph, Step
from nnkit.graph.primitives import COND, CONTROL_KINDS, INPUT, SCAN, SCAN_CARRY, SCAN_ITEM

Values = MutableMapping[Step, Any]


class Effects(NamedTuple):
    """What a part of a trace wrote to its frame."""

    buffers: dict[str, Array]
    losses: dict[str, Array]
    notes: dict[str, Any]


@contextmanager
def blamed(step: Step, inputs: Any) -> Iterator[None]:
    """Say which layer an error came from, what it was given, and which line added it."""
    try:
        yield
    except Exception as error:
        if getattr(error, "located", False):
            raise
        where = f"Layer {step}, given {describe(inputs)[1:-1] or 'no input'}"
        kinds = {IndexError: BadIndexError, TypeError: BadTypeError, ValueError: BadValueError}
        kind = next((ours for theirs, ours in kinds.items() if isinstance(error, theirs)), None)
        if kind is None:
            error.add_note(where)
            raise
        located = kind(f"{where}: {error}")
        vars(located)["located"] = True
        raise located from (None if isinstance(error, NNKitError) else error)


def step_arguments(step: Step, values: Values) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args, named = jax.tree.unflatten(step.node.wiring, [values[s] for s in step.sources])
    return args, named


def _observed(
    frame: Frame, step: Step, args: tuple[Any, ...], named: dict[str, Any], call: Call
) -> Any:
    result = (
        frame.observer(frame, step, args, named, call)
        if frame.observer
        else call(frame, args, named)
    )
    if frame.watch:
        frame.watch(step, result)
    return result


def _given(frame: Frame, step: Step, value: Any) -> Any:
    """The value of an input, a loop or a branch, which no forward function made."""
    return (
        None if value is None else _observed(frame, step, (value,), {}, lambda _, args, __: args[0])
    )


def call_step(frame: Frame, step: Step, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    if step.kind != "nnkit.fallback" and any(arg is None for arg in args):
        frame.store.skipped.add(frame.prefix + step.owner)
        return None

    def call(frame: Frame, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        with blamed(step, [*args, *named.values()]):
            result = step.layer.forward(LayerContext(frame, step), *args, **named)
            if result is None and step.kind != "nnkit.fallback":
                raise BadTypeError("Its forward function returned None.")
        if step.kind == "nnkit.constant" and is_floating(result.dtype):
            return result.astype(frame.dtype)
        return result

    return _observed(frame, step, args, named, call)


def run_plan(frame: Frame, body: Plan, values: Values) -> None:
    """Add the value of each step to `values`. Control steps are left to their region."""
    for unit in body:
        if hasattr(unit, "run"):  # the work of a rewrite
            unit.run(frame, values)
        elif isinstance(unit, Region):
            _RUNNERS[unit.kind](frame, unit, values)
        elif unit.kind != INPUT and unit.kind not in CONTROL_KINDS:
            values[unit] = call_step(frame, unit, *step_arguments(unit, values))


def run_graph(
    frame: Frame, graph: Graph, inputs: Mapping[str, Any], body: Plan | None = None
) -> Any:
    """The outputs of a graph, from its inputs by name."""
    values: Values = {
        step: _given(frame, step, inputs.get(name)) for name, step in graph.inputs.items()
    }
    run_plan(frame, plan(graph) if body is None else body, values)
    return jax.tree.unflatten(graph.structure, [values[step] for step in graph.outputs])


def live_buffers(frame: Frame, region: Region) -> dict[str, Array]:
    """The present values of the buffers that a region may update."""
    if not frame.training:
        return {}
    layers = {frame.prefix + step.owner for step in region.steps}
    stored = frame.store.buffers_of({frame.store.graph.owner_of(layer) or "" for layer in layers})
    return {path: frame.buffers.get(path, value) for path, value in stored.items()}


def run_apart(
    frame: Frame, body: Plan, values: Values, buffers: Mapping[str, Array], **changes: Any
) -> tuple[Values, Effects]:
    """Run a plan inside a transformation, so that it returns what it would have written."""
    inner = replace(frame, buffers=dict(buffers), losses={}, notes={}, **changes)
    own: Values = ChainMap({}, values)
    run_plan(inner, body, own)
    return own, Effects(inner.buffers, inner.losses, inner.notes)


def absorb(frame: Frame, effects: Effects) -> None:
    frame.buffers.update(effects.buffers)
    frame.add_losses(effects.losses)
    frame.notes.update(effects.notes)


def _remat(frame: Frame, region: Region, values: Values) -> None:
    def body(sources: list[Any], buffers: dict[str, Array]) -> tuple[list[Any], Effects]:
        given = dict(zip(region.sources, sources, strict=True))
        own, effects = run_apart(frame, region.body, given, buffers)
        return [own[step] for step in region.results], effects

    sources = [values[source] for source in region.sources]
    results, effects = jax.checkpoint(body)(sources, live_buffers(frame, region))
    values.update(zip(region.results, results, strict=True))
    absorb(frame, effects)


def _skip(frame: Frame, region: Region, values: Values) -> None:
    frame.store.skipped.update(frame.prefix + step.owner for step in region.steps)
    values.update(dict.fromkeys(region.results))


def _gather(tree: Any, values: Values) -> Any:
    return jax.tree.map(values.__getitem__, tree)


def _cond(frame: Frame, region: Region, values: Values) -> None:
    end = region.control(COND)
    predicate, *results = end.arguments[0]
    if values[predicate] is None:
        return _skip(frame, region, values)
    buffers = live_buffers(frame, region)
    branches = [unit for unit in region.body if isinstance(unit, Region)]

    def side(result: Any) -> tuple[Any, Effects]:
        wanted = set(jax.tree.leaves(result))
        body: Plan = [
            unit for branch in branches if wanted & {*branch.steps} for unit in branch.body
        ]
        own, effects = run_apart(frame, body, values, buffers)
        return _gather(result, own), effects

    (first, these), (second, those) = (jax.eval_shape(lambda r=r: side(r)) for r in results)
    if first is None and second is None:
        return _skip(frame, region, values)
    with blamed(end, [values[predicate], first, second]):
        choice = end.layer.forward(LayerContext(frame, end), values[predicate], first, second)
    losses, notes = jax.tree.map(
        jnp.zeros_like, (these.losses | those.losses, these.notes | those.notes)
    )

    def padded(result: Any) -> tuple[Any, Effects]:
        output, own = side(result)
        return output, Effects(own.buffers, losses | own.losses, notes | own.notes)

    output, effects = jax.lax.cond(choice, lambda: padded(results[0]), lambda: padded(results[1]))
    values[end] = _given(frame, end, output)
    return absorb(frame, effects)


def _scan(frame: Frame, region: Region, values: Values) -> None:
    end, item, carry = (region.control(kind) for kind in (SCAN, SCAN_ITEM, SCAN_CARRY))
    (_, _, next_carry, output), named = end.arguments
    xs, start = (call_step(frame, step, *step_arguments(step, values)) for step in (item, carry))
    if xs is None or start is None:
        return _skip(frame, region, values)
    mask, first = _gather(named.get("mask"), values), jax.tree.leaves(xs)[0]
    rows = jnp.ones(first.shape[1], bool) if frame.example_mask is None else frame.example_mask

    def step(carried: Any, now: Any) -> tuple[Any, Any]:
        (state, buffers), (time, x, keep) = carried, now
        changes: dict[str, Any] = {"times": (*frame.times, time)}
        if frame.key is not None:
            changes["key"] = jax.random.fold_in(frame.key, time)
        if keep is not None:
            changes["example_mask"], x = rows & keep, _where(keep, x, None)
        if frame.watch:
            frame.watch(item, x)
        given = ChainMap({item: x, carry: state}, values)
        own, (buffers, losses, notes) = run_apart(frame, region.body, given, buffers, **changes)
        new, y = _gather((next_carry, output), own)
        if describe(jax.tree.map(jnp.shape, new)) != describe(jax.tree.map(jnp.shape, state)):
            raise BadValueError(
                f"The cell must keep its state's shape: {describe(state)} became {describe(new)}."
            )
        if keep is not None:
            new, y = _where(keep, new, state), _where(keep, y, None)
            share = ratio((rows & keep).sum(dtype=jnp.float32), rows.sum(dtype=jnp.float32))
            losses = {name: loss * share.astype(loss.dtype) for name, loss in losses.items()}
        return (new, buffers), (y, losses, notes)

    with blamed(end, [step_arguments(item, values)[0][0], start]):
        if mask is not None:
            mask = leading_mask(mask, first.swapaxes(0, 1), 2).reshape(first.shape[1::-1]).T
        steps = (jnp.arange(len(first), dtype=jnp.uint32), xs, mask)
        (final, buffers), (ys, losses, notes) = loops.scan(
            step, (start, live_buffers(frame, region)), steps
        )
        output = end.layer.forward(LayerContext(frame, end), xs, start, final, ys, mask=mask)
    values[end] = _given(frame, end, output)
    return absorb(frame, Effects(buffers, jax.tree.map(jnp.sum, losses), notes))


def _where(keep: Array, new: Any, old: Any) -> Any:
    """`new` in the rows to keep, and elsewhere `old` or zeros."""
    old = jax.tree.map(jnp.zeros_like, new) if old is None else old
    return jax.tree.map(
        lambda a, b: jnp.where(leading_mask(keep, a, 1), a, b.astype(a.dtype)), new, old
    )


_RUNNERS: dict[str, Callable[[Frame, Region, Values], None]] = {
    "remat": _remat,
    "cond": _cond,
    "scan": _scan,
}

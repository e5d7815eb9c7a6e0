"""Debug mode: the ranges of all that each layer takes and gives, forward and backward.

Forward ranges leave the trace as notes. Backward ones leave it as the gradient of probes: zeros
that each array is tapped with. So nothing calls back from inside, and `faults` judges on the host.
"""

import copy
from collections import ChainMap
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.caching import jit
from nnkit.compiler.debug import faults
from nnkit.compiler.debug.faults import GIVEN, MADE, MASKED, WEIGHT, Ranges
from nnkit.compiler.frames import Arguments, Call, Frame, Observer
from nnkit.compiler.state import ModelState
from nnkit.compiler.stores import Reader
from nnkit.functional.arrays import is_floating, wide_dtype
from nnkit.functional.derivatives import with_reverse_rule
from nnkit.graph.analysis import Graph, Step

T = TypeVar("T")


def _range(x: Array) -> Array:
    """The least value, the greatest, and how many are NaN."""
    x = jax.lax.stop_gradient(x).astype(wide_dtype(jnp.result_type(float)))
    known = ~jnp.isnan(x)
    ends = x.min(initial=jnp.inf, where=known), x.max(initial=-jnp.inf, where=known)
    return jnp.stack([*ends, (~known).sum(dtype=x.dtype)]) if x.size else jnp.zeros(3, x.dtype)


_tap = with_reverse_rule(
    lambda _, x, probe: x,
    lambda _, x, probe: (x, _range(x)),
    lambda _, ahead, cotangent: (cotangent, jnp.concatenate([ahead, _range(cotangent)])),
)


def _is_numeric(leaf: object) -> bool:
    return isinstance(leaf, Array) and not jnp.issubdtype(leaf.dtype, jax.dtypes.extended)


def _writes_mask(frame: Frame, arguments: Arguments, call: Call) -> bool:
    """Whether the layer's code spells out -inf, as that of a mask does and an overflow does not."""
    apart = replace(frame, buffers=dict(frame.buffers), losses={})
    traced = jax.make_jaxpr(lambda: call(apart, arguments))()
    constants = [
        np.asarray(a)
        for a in traced.consts
        if not isinstance(a, jax.core.Tracer) and is_floating(a.dtype)
    ]
    return "-inf" in str(traced) or any((a == -np.inf).any() for a in constants)


def observe(
    probes: Ranges | None, frame: Frame, step: Step, arguments: Arguments, call: Call
) -> object:
    """An `Observer`, once it has its probes. Without them it only notes the forward ranges."""
    store = frame.store
    note = frame.notes.setdefault(step.name, {})
    assert isinstance(store, Reader)

    def tapped(role: str, label: str, tree: T, trained: bool = True) -> T:
        def one(keys: jax.tree_util.KeyPath[object], leaf: Array) -> Array:
            if not _is_numeric(leaf):
                return leaf
            key = (role, label + jax.tree_util.keystr(keys))
            note[key] = _range(leaf)
            if probes is None or not trained or not is_floating(leaf.dtype):
                return leaf
            return _tap(None, leaf, probes[step.name][key][frame.times])

        return jax.tree.map_with_path(one, tree)

    role = MASKED if _writes_mask(frame, arguments, call) else MADE
    ties = store.graph.ties
    targets = [ties[view].target for view in ties if store.graph.owner_of(view) == step.owner]
    paths = [
        path for path in [*store.by_owner.get(step.owner, ()), *targets] if path in store.leaves
    ]
    tapping = copy.copy(store)  # which notes what was read in the same sets
    tapping.leaves = ChainMap({}, store.leaves)
    for path in paths:
        group, leaf = store.leaves[path]
        tapping.leaves[path] = group, tapped(WEIGHT, path, jnp.asarray(leaf), group == "params")
    args, named = arguments
    args = tuple(
        tapped(GIVEN, f"input {i + 1}" if args[1:] else "input", arg) for i, arg in enumerate(args)
    )
    named = {name: tapped(GIVEN, name, value) for name, value in named.items()}

    before = frame.losses | frame.buffers
    result = call(replace(frame, store=tapping), Arguments(args, named))
    for name, value in (frame.losses | frame.buffers).items():
        if value is not before.get(name):
            tapped(MADE, name, value, trained=False)
    return tapped(role, "output", result)


def probes_for(notes: Ranges) -> Ranges:
    return jax.tree.map(lambda a: jnp.zeros((*a.shape[:-1], 6), a.dtype), notes)


@jax.jit
def spoiled(tree: object) -> Array:
    """Whether any value is a NaN or +inf, and whether any is -inf."""
    leaves = [
        leaf for leaf in jax.tree.leaves(tree) if _is_numeric(leaf) and is_floating(leaf.dtype)
    ]
    flaws = [[~(leaf < jnp.inf).all(), (leaf == -jnp.inf).any()] for leaf in leaves]
    return jnp.array(flaws, bool).reshape(-1, 2).any(0)


def judged(judge: Callable[..., None], *evidence: object) -> None:
    """Call `judge` on the host: now if the values are known, or else from the compiled program."""
    evidence = jax.lax.stop_gradient(evidence)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(evidence)):
        jax.debug.callback(judge, *evidence)
    else:
        judge(*jax.device_get(evidence))


def _judge_gradient(graph: Graph, _: None, cotangents: tuple[T, Ranges]) -> tuple[T, None]:
    judged(partial(faults.check_backward, graph), cotangents[1], spoiled(cotangents[0]))
    return cotangents[0], None


# Its backward rule runs last, and only if the gradient with respect to `tree` is asked for.
_guard = with_reverse_rule(
    lambda _, tree, probes: (tree, probes),
    lambda _, tree, probes: ((tree, probes), None),
    _judge_gradient,
)


def debugged(
    graph: Graph, apply: Callable[[ModelState, object, object, Observer], tuple[T, Ranges]]
) -> Callable[..., T]:
    """A function of `(state, x, key)` that raises, from one that also takes an observer."""

    @jit
    def run(state: ModelState, x: object, key: object, probes: Ranges | None) -> tuple[T, Ranges]:
        return apply(state, x, key, partial(observe, probes))

    def checked(state: ModelState, x: object, key: object) -> T:
        probes = None
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((state, x))):
            zeros = probes_for(run.eval_shape(state, x, key, None)[1])
            state, first = _guard(graph, state, zeros)
            x, second = _guard(graph, x, zeros)
            probes = jax.tree.map(jnp.add, first, second)
        result, notes = run(state, x, key, probes)
        judged(partial(faults.check_forward, graph), notes, spoiled(result))
        return result

    return checked

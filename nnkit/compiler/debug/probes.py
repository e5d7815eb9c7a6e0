"""Debug mode: the ranges of all that each layer takes and gives, forward and backward.

Forward ranges leave the trace as notes. Backward ones leave it as the gradient of probes: zeros
that each array is tapped with. So nothing calls back from inside, and `faults` judges on the host.
"""

import copy
from collections import ChainMap
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nnkit.compiler.debug import faults
from nnkit.compiler.debug.faults import GIVEN, MADE, MASKED, WEIGHT, Ranges
from nnkit.compiler.frames import Call, Frame
from nnkit.compiler.state import ModelState
from nnkit.compiler.stores import Reader
from nnkit.functional.arrays import is_floating, wide_dtype
from nnkit.functional.derivatives import with_reverse_rule
from nnkit.graph.analysis import Graph, Step


def _range(x: Array) -> Array:
    """The least value, the greatest, and how many are NaN."""
    x = jax.lax.stop_gradient(x).astype(wide_dtype(jnp.result_type(float)))
    known = ~jnp.isnan(x)
    ends = x.min(initial=jnp.inf, where=known), x.max(initial=-jnp.inf, where=known)
    return jnp.stack([*ends, (~known).sum(dtype=x.dtype)]) if x.size else jnp.zeros(3, x.dtype)


_tap = with_reverse_rule(
    lambda _, x, probe: x,
    lambda _, x, probe: (x, _range(x)),
    lambda _, own, cotangent: (cotangent, jnp.concatenate([own, _range(cotangent)])),
)


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, Array) and not jnp.issubdtype(leaf.dtype, jax.dtypes.extended)


def _writes_mask(frame: Frame, args: Any, named: Any, call: Call) -> bool:
    """Whether the layer's code spells out -inf, as that of a mask does and an overflow does not."""
    apart = replace(frame, buffers=dict(frame.buffers), losses={})
    traced = jax.make_jaxpr(lambda: call(apart, args, named))()
    constants = [
        np.asarray(a)
        for a in traced.consts
        if not isinstance(a, jax.core.Tracer) and is_floating(a.dtype)
    ]
    return "-inf" in str(traced) or any((a == -np.inf).any() for a in constants)


def observe(
    probes: Ranges | None, frame: Frame, step: Step, args: Any, named: Any, call: Call
) -> Any:
    """An `Observer`, once it has its probes. Without them it only notes the forward ranges."""
    store, note = frame.store, frame.notes.setdefault(step.name, {})
    assert isinstance(store, Reader)

    def tapped(role: str, label: str, tree: Any, trained: bool = True) -> Any:
        def one(keys: Any, leaf: Any) -> Any:
            if not _is_numeric(leaf):
                return leaf
            key = (role, label + jax.tree_util.keystr(keys))
            note[key] = _range(leaf)
            if probes is None or not trained or not is_floating(leaf.dtype):
                return leaf
            return _tap(None, leaf, probes[step.name][key][frame.times])

        return jax.tree.map_with_path(one, tree)

    role = MASKED if _writes_mask(frame, args, named, call) else MADE
    ties = store.graph.ties
    targets = [ties[view].target for view in ties if store.graph.owner_of(view) == step.owner]
    paths = [
        path for path in [*store.by_owner.get(step.owner, ()), *targets] if path in store.leaves
    ]
    own = copy.copy(store)  # which notes what was read in the same sets
    own.leaves = ChainMap({}, store.leaves)
    for path in paths:
        group, leaf = store.leaves[path]
        own.leaves[path] = group, tapped(WEIGHT, path, jnp.asarray(leaf), group == "params")
    args = tuple(
        tapped(GIVEN, f"input {i + 1}" if args[1:] else "input", arg) for i, arg in enumerate(args)
    )
    named = {name: tapped(GIVEN, name, value) for name, value in named.items()}

    before = frame.losses | frame.buffers
    result = call(replace(frame, store=own), args, named)
    for name, value in (frame.losses | frame.buffers).items():
        if value is not before.get(name):
            tapped(MADE, name, value, trained=False)
    return tapped(role, "output", result)


def probes_for(notes: Ranges) -> Ranges:
    return jax.tree.map(lambda a: jnp.zeros((*a.shape[:-1], 6), a.dtype), notes)


@jax.jit
def spoiled(tree: Any) -> Array:
    """Whether any value is a NaN or +inf, and whether any is -inf."""
    leaves = [
        leaf for leaf in jax.tree.leaves(tree) if _is_numeric(leaf) and is_floating(leaf.dtype)
    ]
    found = [[~(leaf < jnp.inf).all(), (leaf == -jnp.inf).any()] for leaf in leaves]
    return jnp.array(found, bool).reshape(-1, 2).any(0)


def judged(judge: Callable[..., None], *evidence: Any) -> None:
    """Call `judge` on the host: now if the values are known, or else from the compiled program."""
    evidence = jax.lax.stop_gradient(evidence)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(evidence)):
        jax.debug.callback(judge, *evidence)
    else:
        judge(*jax.device_get(evidence))


def _judge_gradient(graph: Graph, _: None, cotangents: tuple[Any, Ranges]) -> tuple[Any, None]:
    judged(partial(faults.check_backward, graph), cotangents[1], spoiled(cotangents[0]))
    return cotangents[0], None


# Its backward rule runs last, and only if the gradient with respect to `tree` is asked for.
_guard = with_reverse_rule(
    lambda _, tree, probes: (tree, probes),
    lambda _, tree, probes: ((tree, probes), None),
    _judge_gradient,
)


def debugged(graph: Graph, apply: Callable[..., Any]) -> Callable[..., Any]:
    """A function of `(state, x, key)` that raises, from one that also takes an observer."""

    @jax.jit
    def run(state: ModelState, x: Any, key: Any, probes: Ranges | None) -> Any:
        return apply(state, x, key, partial(observe, probes))

    def checked(state: ModelState, x: Any, key: Any) -> Any:
        probes = None
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((state, x))):
            zeros = probes_for(run.eval_shape(state, x, key, None)[1])
            (state, first), (x, second) = (_guard(graph, tree, zeros) for tree in (state, x))
            probes = jax.tree.map(jnp.add, first, second)
        result, notes = run(state, x, key, probes)
        judged(partial(faults.check_forward, graph), notes, spoiled(result))
        return result

    return checked

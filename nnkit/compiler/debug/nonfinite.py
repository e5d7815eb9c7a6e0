"""`debug=True`: naming the layer that first makes a NaN or an infinity, forward or backward.

The observer `record_ranges` notes the range of every array that a layer takes or gives. Forward
ranges leave the trace as the frame's notes. Backward ones leave it as the gradient of *probes*:
zeros that are attached to each array, and whose derivative rule returns ranges. So no layer calls
back to the host; `check_forward` and `check_backward` read the ranges there afterwards.
"""

import copy
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from nnkit.compiler.caching import jit
from nnkit.compiler.frames import Arguments, Call, Frame, Observer
from nnkit.compiler.host import AnyArray
from nnkit.compiler.state import ModelState
from nnkit.compiler.stores import Reader
from nnkit.errors import BadIndexError, NonFiniteError
from nnkit.functional.arrays import is_floating, wide_dtype
from nnkit.functional.derivatives import with_reverse_rule
from nnkit.graph.graph import Graph, Step

T = TypeVar("T")

# By step, then by an array's role and label: its least value, its greatest and its count of NaNs.
# A probe has three more, for the array's gradient. Each scan around the step adds a first axis.
Ranges = dict[str, dict[tuple[str, str], AnyArray]]
# JAX sorts a dict's keys, so these sort in the order of a report. `_MASKED` is the output of a layer
# that writes -inf on purpose.
_ROLES = _INPUT, _WEIGHT, _OUTPUT, _MASKED = "1 input", "2 weight", "3 output", "4 masked output"


def _range(x: Array) -> Array:
    """The least value, the greatest, and how many are NaN."""
    x = jax.lax.stop_gradient(x).astype(wide_dtype(jnp.result_type(float)))
    known = ~jnp.isnan(x)
    ends = x.min(initial=jnp.inf, where=known), x.max(initial=-jnp.inf, where=known)
    return jnp.stack([*ends, (~known).sum(dtype=x.dtype)]) if x.size else jnp.zeros(3, x.dtype)


# The identity on `x`, which gives `probe` the ranges of `x` and of its gradient as a cotangent.
_attach_probe = with_reverse_rule(
    lambda _, x, probe: x,
    lambda _, x, probe: (x, _range(x)),
    lambda _, forward, cotangent: (cotangent, jnp.concatenate([forward, _range(cotangent)])),
)


def zero_probes(notes: Ranges) -> Ranges:
    """A probe for each array whose forward range is in `notes`."""
    return jax.tree.map(lambda a: jnp.zeros((*a.shape[:-1], 6), a.dtype), notes)


def _is_numeric(leaf: object) -> bool:
    return isinstance(leaf, Array) and not jnp.issubdtype(leaf.dtype, jax.dtypes.extended)


def _writes_mask(frame: Frame, arguments: Arguments, call: Call) -> bool:
    """Whether a layer's code holds the constant -inf, as a mask's does and an overflow's does not."""
    scratch = replace(frame, buffers=dict(frame.buffers), losses={})
    traced = jax.make_jaxpr(lambda: call(scratch, arguments))()
    known = [
        a for a in traced.consts if not isinstance(a, jax.core.Tracer) and is_floating(a.dtype)
    ]
    return "-inf" in str(traced) or any((np.asarray(a) == -np.inf).any() for a in known)


def record_ranges(
    probes: Ranges | None, frame: Frame, step: Step, arguments: Arguments, call: Call
) -> object:
    """An `Observer`, once it is given its probes. Without them it records the forward pass only."""
    store = frame.store
    note = frame.notes.setdefault(step.name, {})
    assert isinstance(store, Reader)

    def record(role: str, label: str, tree: T, has_gradient: bool = True) -> T:
        def one(keys: jax.tree_util.KeyPath[object], leaf: Array) -> Array:
            if not _is_numeric(leaf):
                return leaf
            key = (role, label + jax.tree_util.keystr(keys))
            note[key] = _range(leaf)
            if probes is None or not has_gradient or not is_floating(leaf.dtype):
                return leaf
            return _attach_probe(None, leaf, probes[step.name][key][frame.times])

        return jax.tree.map_with_path(one, tree)

    role = _MASKED if _writes_mask(frame, arguments, call) else _OUTPUT
    ties = store.graph.ties
    targets = [ties[view].target for view in ties if store.graph.owner_of(view) == step.owner]
    probed = copy.copy(store)  # a shallow copy, so the original learns which leaves were read
    probed.leaves = ChainMap({}, store.leaves)
    for path in [*store.by_owner.get(step.owner, ()), *targets]:
        if path in store.leaves:
            group, leaf = store.leaves[path]
            probed.leaves[path] = group, record(_WEIGHT, path, jnp.asarray(leaf), group == "params")
    args, named = arguments
    args = tuple(
        record(_INPUT, f"input {i + 1}" if args[1:] else "input", arg) for i, arg in enumerate(args)
    )
    named = {name: record(_INPUT, name, value) for name, value in named.items()}

    before = frame.losses | frame.buffers
    result = call(replace(frame, store=probed), Arguments(args, named))
    for name, value in (frame.losses | frame.buffers).items():
        if value is not before.get(name):
            record(_OUTPUT, name, value, has_gradient=False)
    return record(role, "output", result)


@jax.jit
def nonfinite_flags(tree: object) -> Array:
    """Two bools: whether any value is a NaN or +inf, and whether any is -inf."""
    leaves = [a for a in jax.tree.leaves(tree) if _is_numeric(a) and is_floating(a.dtype)]
    flags = [[~(leaf < jnp.inf).all(), (leaf == -jnp.inf).any()] for leaf in leaves]
    return jnp.array(flags, bool).reshape(-1, 2).any(0)


class _LayerCall(NamedTuple):
    """The ranges of one call of a layer, on the host."""

    step: Step
    time: tuple[int, ...]  # its index in each scan around it
    ranges: dict[tuple[str, str], np.ndarray]

    def nonfinite(self, *roles: str, gradient: bool = False) -> set[str]:
        """Which of "NaN", "inf" and "-inf" the arrays of these roles hold, or their gradients."""
        found = set()
        for (role, _), numbers in self.ranges.items():
            low, high, nans = numbers[3:] if gradient else numbers[:3]
            kinds = {"NaN": nans > 0, "inf": high == np.inf, "-inf": low == -np.inf}
            found |= {kind for kind, there in kinds.items() if there and role in roles}
        return found

    def report(self, *roles: str, gradient: bool = False) -> str:
        """A line for the range of each array of these roles, or for that of its gradient."""
        text = ""
        for (role, label), numbers in self.ranges.items():
            low, high, nans = numbers[3:] if gradient else numbers[:3]
            if role in roles and (len(numbers) == 3 or np.any(numbers)):  # an unused probe is 0
                parts = [f"from {low:.6g} to {high:.6g}"] if low <= high else []
                parts += [f"{nans:.0f} NaN"] if nans else []
                text += f"\n  {'gradient of ' if gradient else ''}{label}: {', '.join(parts)}"
        return text

    def __str__(self) -> str:
        where = f", at index {', '.join(map(str, self.time))} of its scan," if self.time else ""
        return f"Layer {self.step}{where}"


def _nonfinite_calls(graph: Graph, ranges: Ranges) -> Iterator[_LayerCall]:
    """The calls in which anything is not finite, in graph order."""
    for step in graph.steps:
        noted = {key: np.asarray(numbers) for key, numbers in ranges.get(step.name, {}).items()}
        bad = [~np.isfinite(a).all(-1) | a[..., 2::3].any(-1) for a in noted.values()]
        for time in map(tuple, np.argwhere(np.any(bad, axis=0)).tolist()):
            yield _LayerCall(step, time, {key: numbers[time] for key, numbers in noted.items()})


def _forward_error(call: _LayerCall, prefix: str) -> Exception:
    step = call.step
    made = " and ".join(sorted(call.nonfinite(_OUTPUT, _MASKED)))
    if step.is_input:
        return NonFiniteError(f"{prefix}The input {step.name!r} holds {made}:{call.report(_INPUT)}")
    if (rows := step.traits.ids) is not None:
        low, high, _ = call.ranges[_INPUT, "input"]
        if low < 0 or high >= rows:
            return BadIndexError(
                f"{prefix}{call} got the id {low if low < 0 else high:.0f}, which is out of range: "
                f"it must lie in [0, {rows})."
            )
    return NonFiniteError(f"{prefix}{call} made {made}:{call.report(*_ROLES)}")


def check_forward(graph: Graph, notes: Ranges, flags: ArrayLike, prefix: str = "") -> None:
    """Raise at the first layer that made a NaN or +inf. `flags` are the result's `nonfinite_flags`.

    A later layer may hide a -inf, or anything in an input, so these raise only if the result is not
    finite. The -inf of a mask never does.
    """
    inputs: list[_LayerCall] = []
    underflows: list[_LayerCall] = []  # the layers that made -inf of finite values
    for call in _nonfinite_calls(graph, notes):
        given, made = call.nonfinite(_INPUT), call.nonfinite(_OUTPUT, _MASKED)
        if call.step.is_input:
            inputs += [call] if given - {"-inf"} else []
        elif made - {"-inf"} and not given - {"-inf"}:
            raise _forward_error(underflows[0] if underflows and given else call, prefix)
        elif call.nonfinite(_OUTPUT) and not given:
            underflows.append(call)
    if inputs and np.asarray(flags)[0]:
        raise _forward_error(inputs[0], prefix)
    if underflows and np.any(flags):
        raise _forward_error(underflows[0], prefix)


def check_backward(graph: Graph, probes: Ranges, flags: ArrayLike, prefix: str = "") -> None:
    """If the gradient's `flags` show a fault, raise at the layer nearest the output that made one."""
    if not np.any(flags):
        return
    for call in reversed([*_nonfinite_calls(graph, probes)]):
        made = call.nonfinite(_INPUT, _WEIGHT, gradient=True)
        if made and not call.nonfinite(_OUTPUT, _MASKED, gradient=True):
            raise NonFiniteError(
                f"{prefix}{call} made {' and '.join(sorted(made))} in its gradient:"
                f"{call.report(*_ROLES)}{call.report(*_ROLES, gradient=True)}"
            )
    raise NonFiniteError(
        f"{prefix}The gradient is not finite, and no layer made it so: it comes from the loss."
    )


def call_on_host(check: Callable[..., None], *arrays: object) -> None:
    """Call `check` with NumPy arrays: now if their values are known, else from the compiled program."""
    arrays = jax.lax.stop_gradient(arrays)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arrays)):
        jax.debug.callback(check, *arrays)
    else:
        check(*jax.device_get(arrays))


def _check_cotangents(graph: Graph, _: None, cotangents: tuple[T, Ranges]) -> tuple[T, None]:
    gradient, probes = cotangents
    call_on_host(partial(check_backward, graph), probes, nonfinite_flags(gradient))
    return gradient, None


# The identity on `tree` and `probes`. Its backward rule, which calls `check_backward`, runs last,
# and only if the gradient with respect to `tree` is asked for.
_check_gradient = with_reverse_rule(
    lambda _, tree, probes: (tree, probes),
    lambda _, tree, probes: ((tree, probes), None),
    _check_cotangents,
)


def with_nonfinite_checks(
    graph: Graph, apply: Callable[[ModelState, object, object, Observer], tuple[T, Ranges]]
) -> Callable[..., T]:
    """Debug mode's function of `(state, x, key)`. `apply` also takes an observer, and gives its notes."""

    @jit
    def run(state: ModelState, x: object, key: object, probes: Ranges | None) -> tuple[T, Ranges]:
        return apply(state, x, key, partial(record_ranges, probes))

    def checked(state: ModelState, x: object, key: object) -> T:
        probes = None
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((state, x))):
            zeros = zero_probes(run.eval_shape(state, x, key, None)[1])
            state, first = _check_gradient(graph, state, zeros)
            x, second = _check_gradient(graph, x, zeros)
            probes = jax.tree.map(jnp.add, first, second)
        result, notes = run(state, x, key, probes)
        call_on_host(partial(check_forward, graph), notes, nonfinite_flags(result))
        return result

    return checked

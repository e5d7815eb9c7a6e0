"""Any optimizer of optax, with whatever it needs beyond `update(grads, state, params)`.

An optimizer is known by the types in its state, which wrappers such as `chain` leave visible.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax import contrib

from nnkit.compiler.state import Leaves
from nnkit.errors import BadTypeError, BadValueError, NNKitError
from nnkit.functional.arrays import lenient

T = TypeVar("T")
OptState: TypeAlias = optax.OptState
LossFunction = Callable[[Leaves], Array]


class SlowWeights(NamedTuple):
    """The state of `optax.lookahead`, with its slow weights. Checkpoints hold the fields' names."""

    slow: Leaves
    inner: OptState


# These keep a second copy of the parameters in that field, from which come those to evaluate.
_SECOND_COPY = {contrib.ScheduleFreeState: "z", SlowWeights: "slow"}
_CALLS_LOSS = (
    optax.ScaleByZoomLinesearchState,
    optax.ScaleByBacktrackingLinesearchState,
    contrib.SAMState,
    contrib.HutchinsonState,
    contrib.SophiaState,
)


class Optimizer:
    def __init__(self, given: optax.GradientTransformation) -> None:
        if not (hasattr(given, "init") and hasattr(given, "update")):
            raise BadTypeError(
                f"optimizer must be one of optax's, such as optax.adam(1e-3); got {given!r}."
            )
        if getattr(given.init, "__qualname__", "").startswith("lookahead."):
            given = _with_slow_weights(given)
        elif isinstance(given, optax.MultiSteps):  # it takes extra arguments, but does not say so
            given = optax.GradientTransformationExtraArgs(given.init, given.update)
        self._inner = optax.with_extra_args_support(given)

    def init(self, params: Leaves) -> OptState:
        with lenient():
            state = self._inner.init(params)
        if _find(state, contrib.DifferentiallyPrivateAggregateState):
            raise BadValueError(
                "nnkit cannot train with dpsgd or differentially_private_aggregate. They need the "
                "gradient of each example, and their guarantee needs batches drawn at random. "
                "Write a loop over nk.build, with jax.vmap(jax.grad(loss))."
            )
        if _find(state, optax.LookaheadState) and not isinstance(state, SlowWeights):
            raise BadValueError(
                "optax.lookahead must be outermost, since it alone takes two sets of parameters. "
                "Write optax.lookahead(optax.chain(...), ...)."
            )
        if not all(isinstance(part.z, dict) for part in _find(state, contrib.ScheduleFreeState)):
            raise BadValueError(
                "A schedule-free optimizer must see the parameters as they are, to give the "
                "weights to evaluate. Take it out of optax.flatten."
            )
        return state

    def updates(
        self, params: Leaves, state: OptState, grads: Leaves, value: Array, loss: LossFunction
    ) -> tuple[Leaves, OptState]:
        """optax's `update`, with the extra arguments that it takes. `value` is `loss(params)`."""
        # Line searches and SAM refuse any argument that they do not use.
        extras = {"value": value, "grad": grads, "value_fn": loss}
        if _find(state, contrib.SophiaState, contrib.HutchinsonState):
            extras["obj_fn"] = loss
        if _find(state, contrib.SAMState):
            extras = {"grad_fn": lambda params, _: jax.grad(loss)(params)}
        try:
            with lenient():
                return self._inner.update(grads, state, params, **extras)
        except TypeError as error:
            if isinstance(error, NNKitError):
                raise
            raise BadTypeError(
                f"The optimizer's update failed: {error}. Beside the gradient, its state and the "
                f"parameters, it was given {', '.join(extras)}. If it needs more, write a loop "
                "over nk.build."
            ) from error


@lenient()
def apply_updates(
    params: Leaves, updates: Leaves, old: OptState, new: OptState, lr_scale: Array
) -> tuple[Leaves, OptState]:
    """The parameters and the `new` state after a step that is `lr_scale` times as long."""
    scaled = jax.tree.map(lambda update: update * lr_scale, updates)
    for before, after in zip(_sam_states(old), _sam_states(new), strict=True):
        # SAM's way back from its ascent is no part of the step, so it is not scaled.
        returns = (before.steps_since_sync > 0) & (after.steps_since_sync == 0)
        rest = jnp.where(returns, 1 - lr_scale, 0)
        way_back = optax.tree.sub(_map_unmasked(lambda a, _: a, before.cache, params), params)
        scaled = optax.tree.add_scale(scaled, rest, way_back)

    def shortened(after: Array, before: Array) -> Array:
        return jnp.where(lr_scale == 1, after, before + lr_scale * (after - before))

    params = optax.apply_updates(params, scaled)
    if _find(old, *_SECOND_COPY):
        new = _map_second_copies(partial(jax.tree.map, shortened), new, old)
    return params, new


def calls_loss(state: OptState) -> bool:
    """Whether an update takes the loss at other parameters too, and so needs the batch again."""
    return bool(_find(state, *_CALLS_LOSS))


def deferring_parts(state: OptState) -> list[OptState]:
    """The parts of a state that hold some of a step back, to apply it in a later one."""
    return _find(state, optax.MultiStepsState, optax.ApplyEvery, contrib.SAMState, *_SECOND_COPY)


def learning_rate(state: OptState) -> Array:
    """The rate that `optax.inject_hyperparams` has put in the state."""

    def rates(state: OptState) -> list[Array]:
        parts = _find(state, optax.InjectStatefulHyperparamsState)
        own = [part.hyperparams.get("learning_rate") for part in parts]
        inner = [rate for part in parts for rate in rates(part.inner_state)]
        return [rate for rate in own if rate is not None] + inner

    if not (found := rates(state)):
        raise BadValueError(
            "To log learning_rate, the optimizer must keep it in its state: write "
            "optax.inject_hyperparams(optax.adam)(learning_rate=schedule)."
        )
    if len(found) > 1 or found[0].shape:
        raise BadValueError(
            "The optimizer has more than one learning_rate. Use optax.inject_hyperparams on the "
            "one to log."
        )
    return found[0]


def update_count(state: OptState, params: Leaves, step: Array) -> tuple[Array, Array | None]:
    """How many updates `step` steps have made and, unless each does, whether the last made one."""
    if _find(state, optax.ApplyEvery):
        raise BadValueError(
            "ema= moves once for each update, and optax.apply_every does not count its updates. "
            "Use accumulate= or optax.MultiSteps."
        )
    for part in _find(state, optax.MultiStepsState):
        if optax.tree.size(part.acc_grads) == optax.tree.size(params):
            return part.gradient_step, part.mini_step == 0
    return step, None


def has_eval_params(state: OptState) -> bool:
    """Whether the parameters to evaluate differ from those that are trained."""
    return bool(_find(state, *_SECOND_COPY) or _sam_states(state))


def eval_params(params: Leaves, state: OptState) -> Leaves:
    """The parameters to validate and to return."""
    if isinstance(state, SlowWeights):
        return state.slow
    for sam in _sam_states(state):
        params = _map_unmasked(partial(jnp.where, sam.steps_since_sync > 0), sam.cache, params)
    for part in _find(state, contrib.ScheduleFreeState):

        def averaged(z: Array, y: Array, part: contrib.ScheduleFreeState = part) -> Array:
            return contrib.schedule_free_eval_params(part._replace(z=z), y).astype(y.dtype)

        with lenient():
            params = _map_unmasked(averaged, part.z, params)
    return params


def with_eval_params(params: Leaves, state: OptState) -> OptState:
    """A state for which `eval_params(params, state)` is `params`."""

    def replaced(copy: Leaves) -> Leaves:
        def one(leaf: Array, old: Array) -> Array:
            return old if isinstance(old, optax.MaskedNode) else leaf.astype(old.dtype)

        return jax.tree.map(one, params, copy)

    def restarted(node: Any) -> object:
        return node.replace(cache=replaced(node.cache)) if _sam_states(node) else node

    state = jax.tree.map(restarted, state, is_leaf=lambda node: isinstance(node, contrib.SAMState))
    return _map_second_copies(replaced, state)


def _find(state: OptState, *kinds: type[T]) -> list[T]:
    """The outermost parts of a state that have one of these types."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]


def _sam_states(state: OptState) -> list[contrib.SAMState]:
    """Those of a SAM that steps uphill between two updates, and keeps in `cache` where it was."""
    return [part for part in _find(state, contrib.SAMState) if isinstance(part.cache, dict)]


def _map_unmasked(function: Callable[..., Any], copy: Leaves, params: Leaves) -> Leaves:
    """`params`, with `function(copy's leaf, leaf)` wherever `optax.partition` has not masked it."""

    def one(leaf: Array, copied: Array) -> Array:
        return leaf if isinstance(copied, optax.MaskedNode) else function(copied, leaf)

    return jax.tree.map(one, params, copy)


def _map_second_copies(function: Callable[..., Leaves], *states: OptState) -> OptState:
    """The first state, with each second copy replaced by `function` of that copy in all states."""

    def one(*nodes: Any) -> object:
        if (name := _SECOND_COPY.get(type(nodes[0]))) is None:
            return nodes[0]
        return nodes[0]._replace(**{name: function(*(getattr(node, name) for node in nodes))})

    return jax.tree.map(one, *states, is_leaf=lambda node: type(node) in _SECOND_COPY)


def _with_slow_weights(lookahead: optax.GradientTransformation) -> optax.GradientTransformation:
    """`optax.lookahead` on plain parameters: the slow ones move into its state."""

    def init(params: Leaves) -> SlowWeights:
        return SlowWeights(params, lookahead.init(optax.LookaheadParams.init_synced(params)))

    def update(grads: Leaves, state: SlowWeights, params: Leaves) -> tuple[Leaves, SlowWeights]:
        pair = optax.LookaheadParams(fast=params, slow=state.slow)
        updates, inner = lookahead.update(grads, state.inner, pair)
        return updates.fast, SlowWeights(optax.apply_updates(state.slow, updates.slow), inner)

    return optax.GradientTransformation(init, update)

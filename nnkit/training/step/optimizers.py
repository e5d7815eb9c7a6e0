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
    """The state of `optax.lookahead`, and the half of its parameters that the model lacks."""

    slow: Leaves
    inner: OptState


# These keep a second copy of the parameters in that field, and the model is judged by it.
_SECOND_COPY = {contrib.ScheduleFreeState: "z", SlowWeights: "slow"}
# These take the loss at other parameters too.
_REVISITING = (
    optax.ScaleByZoomLinesearchState,
    optax.ScaleByBacktrackingLinesearchState,
    contrib.SAMState,
    contrib.HutchinsonState,
    contrib.SophiaState,
)


def _parts(state: OptState, *kinds: type[T]) -> list[T]:
    """The outermost parts of a state that have one of these types."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kinds))
    return [node for node in nodes if isinstance(node, kinds)]


def _ascents(state: OptState) -> list[contrib.SAMState]:
    """The states of SAM, which steps uphill between two updates, and keeps in `cache` where it was."""
    return [part for part in _parts(state, contrib.SAMState) if isinstance(part.cache, dict)]


def _over_covered(
    function: Callable[[Array, Array], Array], copy: Leaves, params: Leaves
) -> Leaves:
    """`params`, with `function(copy's leaf, leaf)` wherever `partition` has not hidden the leaf."""

    def one(leaf: Array, copied: Array) -> Array:
        return leaf if isinstance(copied, optax.MaskedNode) else function(copied, leaf)

    return jax.tree.map(one, params, copy)


def _with_copies(function: Callable[..., Leaves], state: OptState, *others: OptState) -> OptState:
    """`state`, with `function` of each second copy and of its counterparts in `others`."""

    def one(node: Any, *counterparts: object) -> object:
        if (name := _SECOND_COPY.get(type(node))) is None:
            return node
        copies = [getattr(part, name) for part in (node, *counterparts)]
        return node._replace(**{name: function(*copies)})

    return jax.tree.map(one, state, *others, is_leaf=lambda node: type(node) in _SECOND_COPY)


def _with_slow_weights(lookahead: optax.GradientTransformation) -> optax.GradientTransformation:
    def init(params: Leaves) -> SlowWeights:
        return SlowWeights(params, lookahead.init(optax.LookaheadParams.init_synced(params)))

    def update(grads: Leaves, state: SlowWeights, params: Leaves) -> tuple[Leaves, SlowWeights]:
        pair = optax.LookaheadParams(fast=params, slow=state.slow)
        updates, inner = lookahead.update(grads, state.inner, pair)
        return updates.fast, SlowWeights(optax.apply_updates(state.slow, updates.slow), inner)

    return optax.GradientTransformation(init, update)


def _scaled_step(scale: Array, new: Leaves, old: Leaves) -> Leaves:
    def one(after: Array, before: Array) -> Array:
        return jnp.where(scale == 1, after, before + scale * (after - before))

    return jax.tree.map(one, new, old)


def _scaled(scale: Array, updates: Leaves, params: Leaves, old: OptState, new: OptState) -> Leaves:
    """Updates at a lower rate. SAM's way back from its ascent is no part of the step."""
    scaled = jax.tree.map(lambda update: update * scale, updates)
    pairs = zip(_parts(old, contrib.SAMState), _parts(new, contrib.SAMState), strict=True)
    for before, after in pairs:
        if isinstance(before.cache, dict):
            returns = (before.steps_since_sync > 0) & (after.steps_since_sync == 0)
            rest = jnp.where(returns, 1 - scale, 0)
            way_back = optax.tree.sub(_over_covered(lambda a, _: a, before.cache, params), params)
            scaled = optax.tree.add_scale(scaled, rest, way_back)
    return scaled


class Optimizer:
    def __init__(self, given: optax.GradientTransformation) -> None:
        if not (hasattr(given, "init") and hasattr(given, "update")):
            raise BadTypeError(
                f"optimizer must be one of optax's, such as optax.adam(1e-3); got {given!r}."
            )
        if getattr(given.init, "__qualname__", "").startswith("lookahead."):
            given = _with_slow_weights(given)
        elif isinstance(
            given, optax.MultiSteps
        ):  # it passes extra arguments on, but does not say so
            given = optax.GradientTransformationExtraArgs(given.init, given.update)
        self._inner = optax.with_extra_args_support(given)

    def init(self, params: Leaves) -> OptState:
        with lenient():
            state = self._inner.init(params)
        if _parts(state, contrib.DifferentiallyPrivateAggregateState):
            raise BadValueError(
                "nnkit cannot train with dpsgd or differentially_private_aggregate. They need the "
                "gradient of each example, and their guarantee needs batches drawn at random. "
                "Write a loop over nk.build, with jax.vmap(jax.grad(loss))."
            )
        if _parts(state, optax.LookaheadState) and not isinstance(state, SlowWeights):
            raise BadValueError(
                "optax.lookahead must be outermost, since it alone takes two sets of parameters. "
                "Write optax.lookahead(optax.chain(...), ...)."
            )
        for part in _parts(state, contrib.ScheduleFreeState):
            if not isinstance(part.z, dict):
                raise BadValueError(
                    "A schedule-free optimizer must see the parameters as they are, to give the "
                    "weights to evaluate. Take it out of optax.flatten."
                )
        return state

    @staticmethod
    def revisits(state: OptState) -> bool:
        """Whether an update needs the batch again."""
        return bool(_parts(state, *_REVISITING))

    @staticmethod
    def rates(state: OptState) -> list[Array]:
        """The learning rates that `optax.inject_hyperparams` has put in the state."""
        parts = _parts(state, optax.InjectStatefulHyperparamsState)
        rates = [part.hyperparams.get("learning_rate") for part in parts]
        inner = [rate for part in parts for rate in Optimizer.rates(part.inner_state)]
        return [rate for rate in rates if rate is not None] + inner

    def step(
        self,
        params: Leaves,
        state: OptState,
        grads: Leaves,
        value: Array,
        loss: LossFunction,
        scale: Array,
    ) -> tuple[Leaves, OptState]:
        """The next parameters and state. `value` is `loss(params)`, and `scale` is `lr_scale`."""
        # Line searches and SAM refuse any argument that they do not use.
        extras = {"value": value, "grad": grads, "value_fn": loss}
        if _parts(state, contrib.SophiaState, contrib.HutchinsonState):
            extras["obj_fn"] = loss
        if _parts(state, contrib.SAMState):
            extras = {"grad_fn": lambda params, _: jax.grad(loss)(params)}
        with lenient():
            try:
                updates, new = self._inner.update(grads, state, params, **extras)
            except TypeError as error:
                if isinstance(error, NNKitError):
                    raise
                raise BadTypeError(
                    f"The optimizer's update failed: {error}. Beside the gradient, its state and the "
                    f"parameters, it was given {', '.join(extras)}. If it needs more, write a loop "
                    "over nk.build."
                ) from error
            stepped = optax.apply_updates(params, _scaled(scale, updates, params, state, new))
            if self.averages(state):
                new = _with_copies(lambda *pair: _scaled_step(scale, *pair), new, state)
        return stepped, new

    @staticmethod
    def updates_made(state: OptState, params: Leaves, step: Array) -> tuple[Array, Array | None]:
        """How many updates `step` steps have made and, unless each does, whether the last made one."""
        if _parts(state, optax.ApplyEvery):
            raise BadValueError(
                "ema= moves once for each update, and optax.apply_every does not count its updates. "
                "Use accumulate= or optax.MultiSteps."
            )
        for part in _parts(state, optax.MultiStepsState):
            if optax.tree.size(part.acc_grads) == optax.tree.size(params):
                return part.gradient_step, part.mini_step == 0
        return step, None

    @staticmethod
    def averages(state: OptState) -> bool:
        """Whether the parameters to evaluate differ from those that are trained."""
        return bool(_parts(state, *_SECOND_COPY) or _ascents(state))

    @staticmethod
    def evaluated(params: Leaves, state: OptState) -> Leaves:
        """The parameters to validate and to return."""
        if isinstance(state, SlowWeights):
            return state.slow
        for ascent in _ascents(state):
            before: Any = partial(jnp.where, ascent.steps_since_sync > 0)
            params = _over_covered(before, ascent.cache, params)
        for part in _parts(state, contrib.ScheduleFreeState):

            def averaged(z: Array, y: Array, part: contrib.ScheduleFreeState = part) -> Array:
                return contrib.schedule_free_eval_params(part._replace(z=z), y).astype(y.dtype)

            with lenient():
                params = _over_covered(averaged, part.z, params)
        return params

    @staticmethod
    def restarted_at(params: Leaves, state: OptState) -> OptState:
        """A state for which `evaluated(params, state)` is `params`."""

        def replaced(copy: Leaves) -> Leaves:
            def one(old: Array, leaf: Array) -> Array:
                return old if isinstance(old, optax.MaskedNode) else leaf.astype(old.dtype)

            return jax.tree.map(
                one, copy, params, is_leaf=lambda node: isinstance(node, optax.MaskedNode)
            )

        def descended(node: Any) -> object:
            is_ascent = isinstance(node, contrib.SAMState) and isinstance(node.cache, dict)
            return node.replace(cache=replaced(node.cache)) if is_ascent else node

        state = jax.tree.map(descended, state, is_leaf=lambda n: isinstance(n, contrib.SAMState))
        return _with_copies(replaced, state)

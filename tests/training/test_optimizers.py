"""Each optimizer of optax gives the result of its documented loop, or an error that says why not."""

import inspect
from functools import cache

import jax
import numpy as np
import optax
import pytest
from optax import contrib

import nnkit as nk
from tests.support import close, normal, refused, same

MODEL = nk.input("x", (None, 3)) >> nk.dense(2)
X = normal(12, 3)
Y = normal(12, 2)
START = nk.ModelState({"dense_0": {"kernel": normal(3, 2), "bias": normal(2)}})
SGD = optax.sgd(0.1)
ASCENT = optax.chain(contrib.normalize(), optax.sgd(0.1))
RULES = {"dense_0": {"kernel": "a", "bias": "b"}}


def loss(params, x, y):
    layer = params["dense_0"]
    return ((x @ layer["kernel"] + layer["bias"][None] - y) ** 2).mean()


def with_value(value, grads, function):
    return {"value": value}


def with_line(value, grads, function):
    return {"value": value, "grad": grads, "value_fn": function}


def with_objective(value, grads, function):
    return {"obj_fn": function}


def with_gradient(value, grads, function):
    return {"grad_fn": jax.grad(lambda params, _: function(params))}


def stock(module):
    """The optimizers that need no more than a rate."""
    for name, make in inspect.getmembers(module, inspect.isfunction):
        signature = inspect.signature(make)
        needed = {p.name for p in signature.parameters.values() if p.default is p.empty}
        is_part = name.startswith(("scale_by", "hutchinson")) or name == "normalize"
        is_listed = module is contrib or make.__module__.endswith("alias")
        if is_listed and not is_part and needed <= {"learning_rate"}:
            options = {"learning_rate": 0.05} if "learning_rate" in signature.parameters else {}
            yield name, lambda make=make, options=options: make(**options)


OPTIMIZERS = dict([*stock(optax), *stock(contrib)]) | {
    "noisy_sgd": lambda: optax.noisy_sgd(0.05, key=0),
    "lbfgs": optax.lbfgs,
    "backtracking": lambda: optax.chain(SGD, optax.scale_by_backtracking_linesearch(5)),
    "reduce_on_plateau": lambda: optax.chain(SGD, contrib.reduce_on_plateau(patience=1)),
    "mechanize": lambda: contrib.mechanize(optax.adam(1.0)),
    "sam": lambda: contrib.sam(SGD, ASCENT),
    "opaque_sam": lambda: optax.chain(optax.clip(5), contrib.sam(SGD, ASCENT, opaque_mode=True)),
    "lookahead": lambda: optax.lookahead(SGD, 3, 0.5),
    "schedule_free": lambda: contrib.schedule_free(optax.adam(0.05, b1=0), 0.05),
    "MultiSteps": lambda: optax.MultiSteps(optax.polyak_sgd(), 2),
    "apply_if_finite": lambda: optax.apply_if_finite(SGD, 2),
    "split_real_and_imaginary": lambda: contrib.split_real_and_imaginary(SGD),
}
EXTRAS = {
    **dict.fromkeys("polyak_sgd momo momo_adam reduce_on_plateau MultiSteps".split(), with_value),
    "lbfgs": with_line,
    "backtracking": with_line,
    "sophia": with_objective,
    "opaque_sam": with_gradient,
}


@cache
def documented(name):
    """The parameters to evaluate after two epochs of two steps."""
    optimizer = OPTIMIZERS[name]()
    extras = EXTRAS.get(name, lambda *_: {})

    def step(carry, batch):
        params, state = carry
        value, grads = jax.value_and_grad(loss)(getattr(params, "fast", params), *batch)
        more = extras(value, grads, lambda params: loss(params, *batch))
        updates, state = optimizer.update(grads, state, params, **more)
        return (optax.apply_updates(params, updates), state), None

    @jax.jit
    def train(params):
        if name == "lookahead":
            params = optax.LookaheadParams.init_synced(params)
        batches = [np.tile(a, (2, 1)).reshape(4, 6, -1) for a in (X, Y)]
        (params, state), _ = jax.lax.scan(step, (params, optimizer.init(params)), batches)
        if name.startswith("schedule_free"):
            return contrib.schedule_free_eval_params(state, params)
        return getattr(params, "slow", params)

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return train(START.params)


WAYS = {
    "plain": {"batch_size": 6},
    "accumulated": {"batch_size": 3, "accumulate": 2},
    "streamed": {"data": list(zip(np.split(X, 4), np.split(Y, 4), strict=True)), "accumulate": 2},
}
QUICK = {
    *((name, "plain") for name in "noisy_sgd sam lookahead schedule_free_adamw MultiSteps".split()),
    ("sophia", "plain"),
    ("opaque_sam", "accumulated"),
    ("backtracking", "streamed"),
}


def fit(optimizer, data=(X, Y), **options):
    defaults = {"loss": "mse", "state": START, "shuffle": False, "epochs": 2, "batch_size": 6}
    return nk.fit(MODEL, data, optimizer=optimizer, progress=False, **defaults | options)


@pytest.mark.parametrize(
    ("name", "way"),
    [
        pytest.param(name, way, marks=[] if (name, way) in QUICK else pytest.mark.sweep)
        for name in OPTIMIZERS
        for way in WAYS
    ],
)
def test_an_optimizer_gives_the_result_of_its_documented_loop(tmp_path, name, way):
    optimizer = OPTIMIZERS[name]()
    options = WAYS[way] | {"validation": (X, Y), "checkpoint_dir": tmp_path, "resume": True}
    fit(optimizer, epochs=1, **options)
    run = fit(optimizer, **options)
    close(run.state.params, documented(name), 1e-4)
    close(run.history["val_loss"][-1], loss(jax.device_get(documented(name)), X, Y), 1e-4)
    same(nk.load_weights(max(tmp_path.glob("step-*")), MODEL), run.state)


def test_a_schedule_free_part_is_evaluated_and_can_be_assigned():
    parts = optax.partition({"a": contrib.schedule_free_sgd(0.1), "b": SGD}, RULES)
    run = fit(parts)
    trained = run.train_state.model_state.params["dense_0"]
    z = run.train_state.opt_state.inner_states["a"].inner_state.z["dense_0"]["kernel"]
    kernel = (np.asarray(trained["kernel"]) - 0.1 * np.asarray(z)) / 0.9
    close(run.state.params["dense_0"], {"kernel": kernel, "bias": trained["bias"]})
    reset = nk.callbacks.Callback(on_end=lambda event: setattr(event, "state", START))
    close(fit(parts, callbacks=[reset]).state, START)


HALT = nk.callbacks.Callback(on_step=lambda event: setattr(event, "lr_scale", 0.0))


def test_at_a_rate_of_zero_sam_still_returns_from_its_ascent():
    close(fit(OPTIMIZERS["sam"](), callbacks=[HALT]).state, START)


def test_at_a_rate_of_zero_a_schedule_free_average_stays():
    optimizer = OPTIMIZERS["schedule_free_adamw"]()
    states = []
    fit(optimizer, callbacks=[HALT, lambda event: states.append(event.state)])
    same(*states)


def needing_more():
    def update(updates, state, params, *, curvature, **_):
        return updates, state

    return optax.GradientTransformationExtraArgs(SGD.init, update)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: contrib.dpsgd(0.1, 1.0, 1.0, key=0), "dpsgd.*gradient of each example"),
        (lambda: optax.chain(optax.lookahead(SGD, 2, 0.5)), "lookahead must be outermost"),
        (needing_more, "'curvature'.*it was given value, grad, value_fn"),
    ],
)
def test_an_optimizer_that_cannot_be_served_is_refused(make, message):
    with refused(message, Exception):
        fit(make())

"""`objective=`: a loss that the user works out from `net` and a batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax.experimental.ode import odeint

import nnkit as nk
from nnkit.functional.arrays import lenient
from tests.support import KEY, close, differ, normal, random_state, refused, same
from tests.training.runs import Crash, assert_same_run, at_step, crash

X = nk.input("x", (None, 2))
LINE = X >> nk.dense(1)
NOISY = X >> nk.dense(8) >> nk.dropout() >> nk.dense(1)
NORMED = X >> nk.batch_norm(decay=0.5)
DATA = normal(11, 2), normal(11, 1)
STILL = optax.sgd(0.0)


@pytest.fixture(autouse=True)
def _as_a_user():
    with lenient():
        yield


def squares(net, batch, key):
    x, y = batch
    return (net(x) - y) ** 2


def fit(model=LINE, data=DATA, **options):
    defaults = {"objective": squares, "optimizer": optax.sgd(0.1), "batch_size": 4}
    return nk.fit(model, data, progress=False, **defaults | options)


def one_step(model, objective, batch=DATA[0], start=None, **options):
    init, step = nk.train_step(model, objective=objective, **{"optimizer": STILL} | options)
    return step(init(0, start=start), batch)


def traced_step(model, objective, **options):
    return jax.eval_shape(lambda: one_step(model, objective, **options))


@nk.layer
def sized(*, name=None):
    def forward(ctx, x):
        ctx.add_loss("size", x**2)
        return x

    return forward


@pytest.mark.parametrize(
    "options",
    [
        {"validation": DATA, "epochs": 2},
        pytest.param({"accumulate": 2}, marks=pytest.mark.slow),
        pytest.param({"sharding": "fsdp", "batch_size": 8}, marks=pytest.mark.slow),
        pytest.param({"precision": "float16"}, marks=pytest.mark.sweep),
        pytest.param({"precision": "bfloat16"}, marks=pytest.mark.sweep),
    ],
    ids=["validation", "accumulate", "sharding", "float16", "bfloat16"],
)
def test_an_objective_that_is_a_loss_trains_as_that_loss_does(options):
    ours, theirs = fit(**options), fit(objective=None, loss="mse", **options)
    tolerance = 1e-2 if "precision" in options else 1e-5
    close((ours.state, ours.history), (theirs.state, theirs.history), tolerance)


def test_arrays_weigh_by_their_rows_and_other_batches_equally():
    def size(net, batch, key):
        return 0 * net(batch["nodes"]), {"rows": len(batch["nodes"])}

    close(fit(data={"nodes": DATA[0]}, objective=size).history["rows"], [(16 + 16 + 9) / 11])
    graphs = [{"nodes": normal(n, 2), "edges": np.zeros((2, 3 * n), int), "id": n} for n in (1, 4)]
    run = fit(data=graphs, objective=size, validation={"nodes": DATA[0]})
    close((run.history["rows"], run.history["val_rows"]), ([2.5], [41 / 11]))


@pytest.mark.slow
@pytest.mark.parametrize("sharding", [None, "data"])
def test_accumulated_batches_of_an_iterable_weigh_equally(sharding):
    state = random_state(LINE)
    batches = [(normal(rows, 2), normal(rows, 1)) for rows in (3, 8)]
    run = fit(data=batches, accumulate=2, state=state, sharding=sharding)
    layer = state.params["dense_0"]
    slopes = [2 * (x @ layer["kernel"] + layer["bias"] - y).mean() for x, y in batches]
    close(run.state.params["dense_0"]["bias"], layer["bias"] - 0.1 * np.mean(slopes))


def test_each_call_has_a_new_key_unless_it_is_given_one():
    def objective(net, x, key):
        pairs = {
            "calls": (net(x), net(x)),
            "given": (net(x, key=key), net(x, key=key)),
            "inference": (net(x, training=False), net(x, training=False)),
            "mode": (net(x, training=False), net(x, key=key)),
        }
        return 0.0, {name: (a != b).any() for name, (a, b) in pairs.items()}

    _, logs = one_step(NOISY, objective)
    same(logs, {"loss": 0, "calls": 1, "given": 0, "inference": 0, "mode": 1})


def test_keys_change_with_each_batch_of_training_and_repeat_in_validation():
    def objective(net, x, key):
        draw = jax.random.uniform(key)
        return 0 * net(x), {"draw": draw, "square": draw**2, "step": net.step}

    x, steps = DATA[0][:8], []
    watch = nk.callbacks.Callback(on_step=lambda event: steps.append(event.logs))
    options = {"objective": objective, "seed": 3, "batch_size": 4}
    run = fit(NOISY, x, validation=x, epochs=2, accumulate=2, callbacks=[watch], **options)
    assert steps[0]["draw"] != steps[1]["draw"]
    assert all(logs["square"] > logs["draw"] ** 2 + 1e-6 for logs in steps)  # two unequal draws
    assert (run.history["step"], run.history["val_step"]) == ([0, 1], [1, 2])
    assert run.history["val_draw"] == [nk.evaluate(NOISY, run.state, x, **options)["draw"]] * 2
    assert (
        nk.evaluate(NOISY, run.state, x, **options | {"seed": 0})["draw"]
        != run.history["val_draw"][0]
    )


def test_statistics_update_in_the_order_of_the_calls():
    def objective(net, x, key):
        return net(x) + net(x + 8) + net(x - 99, training=False)

    mean = DATA[0].mean(0)
    state, _ = one_step(NORMED, objective)
    close(state.model_state.buffers["batch_norm_0"]["mean"], mean / 4 + (mean + 8) / 2)


@pytest.mark.slow
def test_batch_norm_gets_through_a_last_batch_of_one():
    run = fit(NORMED, DATA[0], objective=lambda net, x, key: net(x) ** 2, batch_size=5)
    assert np.isfinite(run.history["loss"][0])


def test_an_output_needs_only_its_own_inputs():
    shared = nk.shared(nk.dense(3))
    model = {
        "left": nk.input("a", (None, 2)) >> nk.dense(4) >> shared,
        "right": nk.input("b", (None, 4)) >> shared,
    }
    state, x = random_state(model), {"a": DATA[0], "b": normal(11, 4)}

    def objective(net, x, key):
        left, right = net(x["a"], output="left"), net(x, output="right")
        return left * right, {"gap": abs(net(x)["left"] - left).max()}

    outputs = nk.build(model)[1](state, x)
    expected = {"loss": (outputs["left"] * outputs["right"]).mean(), "gap": 0}
    close(nk.evaluate(model, state, x, objective=objective), expected)


def test_the_losses_of_layers_are_averaged_over_calls_and_weighed():
    def objective(net, x, key):
        return 0 * (net(x) + net(3 * x)) + 1

    _, logs = one_step(X >> sized() >> nk.dense(1), objective, loss_weights={"size": 0.5})
    size = (DATA[0] ** 2).mean() * (1 + 9) / 2
    close(logs, {"loss": 1 + 0.5 * size, "size": size})


TRANSFORMATIONS = {
    "grad": lambda f, x: jax.grad(lambda x: f(x).sum())(x),
    "vmap": lambda f, x: jax.vmap(f)(x[None]),
    "scan": lambda f, x: jax.lax.map(f, x[None]),
    "loop": lambda f, x: jax.lax.fori_loop(0, 2, lambda _, y: y + f(y), x),
    "cond": lambda f, x: jax.lax.cond(x[0, 0] > 0, f, f, x),
    "remat": lambda f, x: jax.checkpoint(f)(x),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_nothing_is_lost_in_silence_within_a_transformation(name):
    def within(**options):
        return lambda net, x, key: TRANSFORMATIONS[name](lambda x: net(x, **options), x)

    with refused("dropout_0.* draws random numbers.*key="):
        traced_step(NOISY, within())
    with refused("batch_norm_0.* updates its statistics.*training=False"):
        traced_step(NORMED, within(key=KEY))
    with refused("Layers add the loss 'size'.*loss_weights"):
        traced_step(LINE >> sized(), within())
    traced_step(NOISY, within(key=KEY))
    traced_step(NORMED >> sized(), within(training=False), loss_weights={"size": 0})


def test_frozen_statistics_are_no_obstacle():
    model = X >> nk.repeat(2, nk.remat(nk.batch_norm()))
    start = random_state(model).freeze("*/mean", "*/var")
    _, logs = traced_step(model, lambda net, x, key: jax.vmap(net)(x[None]), start=start)
    assert list(logs) == ["loss"]


def test_the_gradient_goes_through_a_derivative_of_net():
    def slope(net, x, key):
        return jax.vmap(jax.grad(lambda point: net(point[None])[0, 0]))(x) ** 2

    start = random_state(LINE)
    state, _ = one_step(LINE, slope, start=start, optimizer=optax.sgd(0.25))
    close(state.model_state.params["dense_0"]["kernel"], 0.75 * start.params["dense_0"]["kernel"])


def test_the_gradient_goes_through_odeint():
    def end(net, x, key):
        return odeint(lambda y, _: net(y), x, jnp.array([0.0, 1.0]), rtol=1e-6, atol=1e-6)[-1]

    # y' = k y takes 1 to exp(k), which is also its derivative by k.
    model = nk.input("y", (None, 1)) >> nk.dense(1, use_bias=False, kernel_init="ones")
    state, logs = one_step(model, end, np.ones((1, 1)), optimizer=optax.sgd(1.0))
    close(logs["loss"], np.e, 1e-4)
    close(state.model_state.params["dense_0"]["kernel"], [[1 - np.e]], 1e-4)


def test_odeint_takes_the_key_of_the_objective():
    def gap(net, x, key):
        end = odeint(lambda y, _: net(x, key=key), 0 * x[:, :1], jnp.array([0.0, 1.0]))[-1]
        return jnp.abs(end - net(x, key=key))

    close(one_step(NOISY, gap)[1]["loss"], 0, 1e-4)


@pytest.mark.slow
def test_lbfgs_solves_a_differential_equation():
    def residual(net, t, key):
        def u(t):
            return net(t[None, None])[0, 0]

        error = jax.vmap(jax.grad(jax.grad(u)))(t) + jax.vmap(u)(t)
        return (error**2).mean() + u(jnp.zeros(())) ** 2 + (jax.grad(u)(0.0) - 1) ** 2

    model = nk.input("t", (None, 1)) >> nk.dense(12) >> nk.tanh() >> nk.dense(1)
    t = np.linspace(0, 2, 16)
    run = fit(model, t, objective=residual, optimizer=optax.lbfgs(), epochs=150, batch_size=16)
    close(nk.build(model)[1](run.state, t[:, None])[:, 0], np.sin(t), 5e-3)


def test_the_shapes_of_weights_may_come_from_a_state():
    model = nk.input("x") >> nk.dense(1)
    with refused("no declared shape.*state="):
        fit(model)
    close(fit(model, state=random_state(LINE)).state, fit(state=random_state(LINE)).state)


@pytest.mark.slow
def test_a_broken_run_resumes_exactly(tmp_path):
    def objective(net, batch, key):
        x, y = batch
        return (net(x + jax.random.normal(key, x.shape)) - y) ** 2, {"step": net.step}

    def run(last, **options):
        model = NORMED >> nk.dropout() >> sized() >> nk.dense(1)
        defaults = {"objective": objective, "epochs": 2, "ema": 0.7, "validation": 0.3}
        weights = {"size": optax.linear_schedule(0, 1, 4)}
        return fit(model, callbacks=[last], loss_weights=weights, **defaults | options)

    folder = {"checkpoint_dir": tmp_path, "resume": True}
    nothing = nk.callbacks.Callback()
    with pytest.raises(Crash):
        run(at_step(3, crash), **folder)
    resumed = run(nothing, **folder)
    assert_same_run(resumed, run(nothing))
    assert differ(resumed.state, resumed.train_state.model_state)
    with refused("differs in its objective"):
        run(nothing, objective=lambda *args: (squares(*args), {"step": 0}), **folder)
    with refused(r"further logs=\['step'\], not None"):
        run(nothing, objective=squares, **folder)


@pytest.mark.slow
def test_debug_names_the_layer_in_any_call():
    model = X >> nk.scale() >> nk.fn(jnp.sqrt, name="root")
    ones = np.ones((3, 2), np.float32)
    with refused("'root'.* made NaN", FloatingPointError):
        one_step(model, lambda net, x, key: net(x) + net(-x), ones, debug=True)
    with refused("'root'.* made .*in its gradient", FloatingPointError):
        one_step(model, lambda net, x, key: net(0 * x) + net(x), ones, debug=True)


def test_frames_go_by_the_names_of_their_columns():
    model = nk.input("x", (None, 2), columns=["a", "b"])
    frame = pd.DataFrame({"b": [1.0], "a": [5.0]})
    options = {"objective": lambda net, x, key: net(x)[:, 0]}
    assert nk.evaluate(model, nk.ModelState(), frame, **options) == {"loss": 5}
    with refused("a frame of their own"):
        nk.evaluate(model, nk.ModelState(), frame.assign(c=0.0), **options)


def returning(value):
    return {"objective": lambda net, batch, key: value(net(batch[0]))}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "mse"}, "loss= or objective=, not both"),
        ({"objective": None}, "no loss: give loss= or objective="),
        ({"objective": None, "loss": "mse", "data": DATA[0]}, "unless there is an objective="),
        ({"objective": "mse"}, r"function of \(net, batch, key\)"),
        ({"objective": lambda predictions, targets: 0}, "cannot be called so"),
        ({"metrics": ["accuracy"]}, "the only metrics are"),
        ({"loss_weights": {"kl": 1}}, "nor a loss that a layer adds"),
        ({"objective": lambda net, batch, key: net(batch)}, "Unpack the batch"),
        ({"objective": lambda net, batch, key: net(batch[0], output="y")}, "has only one"),
        ({"objective": lambda net, batch, key: batch[1]}, "never calls net"),
        (returning(lambda y: None), "must return a floating loss"),
        (returning(lambda y: y > 0), "must return a floating loss"),
        (returning(lambda y: {"loss": y}), "must return a floating loss"),
        (returning(lambda y: (y, y)), "dict of scalars"),
        (returning(lambda y: (y, {"y": y})), "'y' of the objective must be a scalar"),
        (returning(lambda y: (y, {"loss": 1.0})), "name of the total"),
        ({"data": (DATA[0], np.full((11, 1), np.nan))}, r"batch\[1\] holds a NaN"),
    ],
)
def test_bad_input(options, message):
    with refused(message, Exception):
        fit(**options)


def test_the_step_of_an_objective_takes_one_batch():
    init, step = nk.train_step(LINE, objective=jax.jit(squares), optimizer=STILL)
    with refused("one batch", TypeError):
        step(init(0), *DATA)
    assert jax.eval_shape(step, init(0), DATA)[1]["loss"].shape == ()

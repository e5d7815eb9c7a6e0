"""Activations, their gradients, and hooks."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import nnkit as nk
from tests.support import KEY, close, normal, random_state, refused, run, same

MODEL = nk.input("x", (None, 3)) >> nk.block(nk.dense(4) >> nk.relu(), name="body") >> nk.dense(2)
STATE, X = random_state(MODEL), normal(5, 3)
FIRST, LAST = STATE.params["body/dense_0"], STATE.params["dense_0"]
HIDDEN = X @ FIRST["kernel"] + FIRST["bias"]
TO_RELU = np.ones((5, 2), np.float32) @ LAST["kernel"].T  # the gradient of the output's sum


def test_activations_by_name_glob_kind_and_block(call):
    def found(where):
        return call(lambda state, x: nk.activations(MODEL, state, x, where), STATE, X)

    active = np.maximum(HIDDEN, 0)
    close(found("body/*"), {"body/dense_0": HIDDEN, "body/relu_0": active})
    close(found([nk.relu, "x"]), {"body/relu_0": active, "x": X})
    close(found("body"), {"body": active})
    close(found("*")["dense_0"], active @ LAST["kernel"] + LAST["bias"])
    with refused("dense_1"):
        found("dense_1")


def test_gradients_follow_the_chain_rule(call):
    found = call(lambda x: nk.activation_gradients(MODEL, STATE, x, ["x", "body/*"], of=jnp.sum), X)
    to_hidden = TO_RELU * (HIDDEN > 0)
    expected = {
        "body/relu_0": TO_RELU,
        "body/dense_0": to_hidden,
        "x": to_hidden @ FIRST["kernel"].T,
    }
    close(found, expected)
    with refused("one floating number"):
        nk.activation_gradients(MODEL, STATE, X, of=lambda y: y)


def test_train_mode_draws_the_masks_of_predict():
    model = nk.input("x") >> nk.dropout(0.5)
    expected, _ = nk.build(model, mode="train")[1](nk.ModelState(), X, key=KEY)
    same(nk.activations(model, nk.ModelState(), X, mode="train", key=KEY)["dropout_0"], expected)


def test_a_layer_in_a_scan_gives_batch_then_time():
    model = nk.input("x") >> nk.scan(lambda h, x: nk.add(h, x >> nk.tanh()), state_size=2)
    x, arguments = normal(4, 3, 2), (model, nk.ModelState())
    close([*nk.activations(*arguments, x, nk.tanh).values()], [np.tanh(x)])
    later_outputs = np.broadcast_to(np.float32([3, 2, 1])[:, None], x.shape)
    close([*nk.activation_gradients(*arguments, x, nk.tanh, of=jnp.sum).values()], [later_outputs])


def test_what_did_not_run_or_is_not_floating_is_marked():
    model = nk.input("x") >> nk.cond(nk.constant(True), nk.tanh(), nk.relu())
    taken, other = nk.activations(model, nk.ModelState(), X, [nk.tanh, nk.relu]).values()
    close(taken, np.tanh(X))
    assert np.isnan(other).all()
    model = nk.input("ids", (None,)) >> nk.embedding(3, 2)
    found = nk.activation_gradients(model, random_state(model), [0, 1], ["ids", "*"], of=jnp.sum)
    close(found, {"ids": None, "embedding_0": np.ones((2, 2))})


def test_hooks_see_both_directions_under_jit_and_change_nothing():
    ahead, back = {}, {}
    model = nk.hook(MODEL, "body/*", forward=ahead.__setitem__, backward=back.__setitem__)

    def gradient(model):
        return jax.jit(jax.grad(lambda state: nk.build(model)[1](state, X).sum()))(STATE)

    close(gradient(model), gradient(MODEL))
    jax.effects_barrier()
    close(ahead, {"body/dense_0": HIDDEN, "body/relu_0": np.maximum(HIDDEN, 0)})
    close(back, {"body/dense_0": TO_RELU * (HIDDEN > 0), "body/relu_0": TO_RELU})


def test_hooks_run_once_a_step_in_fit_and_leave_the_logits_in_reach():
    model, y = MODEL >> nk.softmax(), np.zeros(5, int)
    options = {"loss": "cross_entropy", "optimizer": optax.sgd(0.1), "epochs": 3, "progress": False}
    plain = nk.fit(model, (X, y), **options)
    for _ in range(2):
        seen = []
        hooked = nk.hook(model, "*_0", forward=lambda name, _, seen=seen: seen.append(name))
        close(nk.fit(hooked, (X, y), **options).state, plain.state)
        jax.effects_barrier()
        assert {seen.count(name) for name in ("body/dense_0", "dense_0", "softmax_0")} == {3}


def test_hooks_in_a_long_repeat_know_their_iteration():
    seen = {}
    model = nk.input("x") >> nk.repeat(20, nk.negative())
    jax.block_until_ready(run(nk.hook(model, nk.negative, forward=seen.__setitem__), X))
    jax.effects_barrier()
    close(seen, {f"repeat_0/{i}/negative_0": X * (-1) ** (i + 1) for i in range(20)})


def test_a_hook_needs_a_function_and_is_not_saved(tmp_path):
    with refused("forward=", TypeError):
        nk.hook(MODEL, "body")
    with refused("hook", TypeError):
        nk.save(tmp_path / "model", nk.hook(MODEL, "body", forward=print), STATE)
